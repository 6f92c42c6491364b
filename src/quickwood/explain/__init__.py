"""SHAP values, importances, dependence, text, plots and the report."""
