"""Fast decision trees, forests and gradient boosting on raw tables."""
