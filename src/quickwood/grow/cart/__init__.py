"""The one grower of single trees, forests, bagging and AdaBoost."""
