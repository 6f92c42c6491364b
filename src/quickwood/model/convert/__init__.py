"""Other libraries' models as ensembles.

XGBoost's JSON and LightGBM's text are read directly. Treelite drops their column names, category
levels and zero-as-missing rule, and refuses XGBoost models that were fitted on categorical frames.
"""
