"""Criteria, losses, histograms, split search and the growers."""
