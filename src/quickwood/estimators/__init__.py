"""scikit-learn estimators: parameters and orchestration."""
