"""Training on the workers of a Dask cluster. `quickwood.dask` has the estimators."""
