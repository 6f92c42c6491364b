"""Seeded random tables and parameters, for the tests of invariants."""

import numpy as np
import pandas as pd


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_frame(rng, n_rows):
    def column():
        values = pick(
            rng,
            rng.normal(size=n_rows) * 10.0 ** rng.integers(-200, 200),
            rng.integers(0, pick(rng, 1, 2, 5, 300), n_rows),
            rng.choice([-np.inf, -0.0, 0.0, 1.0, np.inf], n_rows),
            rng.integers(0, pick(rng, 2, 6, 400), n_rows).astype(str),
        )
        return pd.Series(values).mask(rng.random(n_rows) < pick(rng, 0, 0, 0.2, 0.95))

    return pd.DataFrame({f"c{index}": column() for index in range(rng.integers(1, 6))})


def rising_column(frame):
    return dict.fromkeys(frame.select_dtypes("number").dropna(axis=1, how="all").columns[:1], 1)


def booster_options(rng, frame, n_classes):
    choices = {
        "n_estimators": [1, 6, 6, "auto"],
        "learning_rate": [0.5, 1.0],
        "max_leaf_nodes": ["auto", 2, None],
        "max_depth": [None, None, 2],
        "min_samples_leaf": ["auto", 1, 1, 4],
        "min_child_weight": [0, 1e-3, 2],
        "l1_regularization": [0, 0, 0.3],
        "l2_regularization": ["auto", 0, 50],
        "subsample": ["auto", 0.1, 0.8],
        "max_features": ["auto", 0.3],
        "colsample_bytree": [1, 0.5],
        "max_bins": ["auto", 2, 20],
        "derived_columns": ["auto", True],
        "min_category_rows": [1, 2],
        "early_stopping": ["auto", len(frame) > 60],
        "n_iter_no_change": [2],
        "interaction_cst": [None, None, "pairwise", [[0]]],
        "monotonic_cst": [None, rising_column(frame) if n_classes < 3 else None],
    }
    return {name: pick(rng, *values) for name, values in choices.items()}
