"""Judges models on rows that they have not seen, and chooses among them."""
