"""Time the isolation forest beside scikit-learn's, and compare their AUC."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.metrics import roc_auc_score

import quickwood as qw
from benchmarks.measure import measure


def labelled_tables(
    folder: Path | None, n_rows: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    X, is_anomaly = rng.standard_normal((n_rows, 20), np.float32), rng.random(n_rows) < 0.01
    X[is_anomaly] *= 1.5
    yield f"normal {n_rows:,} x 20", X, is_anomaly
    for entry in json.loads((folder / "tasks/catalog.json").read_text()) if folder else ():
        if entry["kind"] == "anomaly":
            frame = pd.read_parquet(folder / "tasks" / entry["file"])
            labels = frame.pop("target")
            yield (
                entry["name"],
                frame.to_numpy(np.float64),
                labels == labels.value_counts().idxmin(),
            )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.anomalies", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="has tasks/")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print(
        "| Table | Fit and score | scikit-learn | Ratio | AUC | scikit-learn |\n" + "|---" * 6 + "|"
    )
    for name, X, is_anomaly in labelled_tables(arguments.data, arguments.rows):
        seconds, aucs = [], []
        for kind in (qw.IsolationForest, ensemble.IsolationForest):
            runs = [
                measure(lambda: kind(random_state=seed, n_jobs=-1).fit(X).score_samples(X), 0)  # noqa: B023
                for seed in range(5 if len(X) < 100_000 else 1)
            ]
            seconds.append(np.median([run.seconds for run in runs]))
            aucs.append(np.mean([roc_auc_score(is_anomaly, -run.result) for run in runs]))
        cells = [*(f"{one:.3f} s" for one in seconds), f"{seconds[1] / seconds[0]:.1f}x"]
        print("|", name, "|", " | ".join([*cells, *(f"{auc:.3f}" for auc in aucs)]), "|")
    print("\nTarget: 10x on 1,000,000 rows, at level AUC.")


if __name__ == "__main__":
    main()
