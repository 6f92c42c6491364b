"""The model file: its container, and how each part of a model is stored and checked."""
