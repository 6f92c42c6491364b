"""Small tables with every kind of column, for the tests of files, conversion and export."""

import numpy as np
import pandas as pd

import quickwood as qw


def mixed_table(n_rows=400, seed=0):
    """A frame with gaps, and a target of each task."""
    rng = np.random.default_rng(seed)
    town, size = rng.integers(0, 12, n_rows), rng.integers(0, 3, n_rows)
    X = pd.DataFrame(
        {
            "the length": rng.normal(size=n_rows).round(2),
            "town": pd.Categorical.from_codes(town, [*"abcdefghijk", "镇"]),
            "count": rng.integers(-2, 3, n_rows),
            "size": pd.Categorical.from_codes(size, [5, 7, 300]),
            "label": rng.random(n_rows) < 0.5,
            "time": 1_700_000_000 + rng.random(n_rows) * 1000,
        }
    )
    score = X["the length"] + (town % 3 == 0) + (size == 1) * X["label"] + X["count"] / 3
    score = score.to_numpy() + (X["time"] > 1_700_000_500).to_numpy() + rng.normal(size=n_rows) / 3
    for name in ("the length", "town"):
        X.loc[rng.random(n_rows) < 0.1, name] = np.nan
    return X, {
        "regression": np.exp(score / 2),
        "binary": (score > 1).astype(int),
        "multiclass": np.digitize(score, [0.3, 1.5]),
    }


def members(role):
    """Small members for voting and stacking."""
    return [
        ("forest", getattr(qw, f"RandomForest{role}")(3, max_depth=3)),
        ("none", "drop"),
        ("stumps", getattr(qw, f"AdaBoost{role}")(n_estimators=2)),
    ]


def as_codes(X):
    """The frame as a float array."""
    codes = {n: X[n].cat.codes.replace(-1, np.nan) for n in X.select_dtypes("category")}
    return X.assign(**codes).to_numpy(np.float64)


def on_thresholds(model, matrix, seed=0):
    """A copy with half its numbers on the model's thresholds or one step either side."""
    model = model if hasattr(model, "ensemble_") else model.estimators_[0]
    rng, trees, matrix = np.random.default_rng(seed), model.ensemble_.trees, matrix.copy()
    for index, column in enumerate(model.schema_.columns):
        thresholds = trees.threshold[(trees.column == index) & (np.abs(trees.threshold) < 1e38)]
        if column.kind == "number" and len(thresholds):
            near = [thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)]
            near = np.concatenate([*near, thresholds.astype(np.float32)])
            rows = rng.random(len(matrix)) < 0.5
            matrix[rows, index] = rng.choice(near, rows.sum())
    return matrix


def scores(model, X):
    return model.predict_proba(X) if hasattr(model, "predict_proba") else model.predict(X)


def onnx_outputs(graph, table):
    import onnxruntime

    def as_input(column, kind):
        if kind == "tensor(string)":
            return column.astype(object).fillna("").astype(str).to_numpy(object)[:, None]
        if column.dtype.kind == "M":
            column = (column - pd.Timestamp(0)) / pd.Timedelta(microseconds=1)
        return column.astype(float).to_numpy()[:, None]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    if isinstance(table, np.ndarray):
        return session.run(None, {"X": table})
    return session.run(
        None, {i.name: as_input(table[i.name], i.type) for i in session.get_inputs()}
    )
