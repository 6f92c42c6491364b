"""Prediction kernels, for batches and single rows."""
