"""Grows survival forests: trees that are split by the log-rank test."""
