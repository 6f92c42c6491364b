"""Columns that a model derives from those of the table: one class for each kind."""
