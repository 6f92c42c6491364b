"""SHAP values, and one prediction told in words."""
