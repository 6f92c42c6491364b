"""Compare each `effort` of the booster with the losses that `DIR/peer_anchors.json` records."""

import argparse
import json
import time
from pathlib import Path
from statistics import geometric_mean

import quickwood as qw
from benchmarks import tables
from benchmarks.cases import UNSEEN
from benchmarks.measure import loss

RECORDED = {"quickwood": "0.1", "autogluon": "AutoGluon", "chimeraboost_5": "ChimeraBoost"}
EFFORTS = ("normal", "best")


def fit(table: tables.Table, effort: str) -> tuple[float, float]:
    """The test loss, and the seconds to fit."""
    kind = qw.GradientBoostingClassifier if table.classes else qw.GradientBoostingRegressor
    start = time.perf_counter()
    model = kind(effort=effort, random_state=0).fit(table.X, table.y)
    seconds = time.perf_counter() - start
    predicted = (model.predict_proba if table.classes else model.predict)(table.X_test)
    return loss(table.y_test, predicted, table.classes, log_loss=True), seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.effort", description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="without it, the unseen tables run"
    )
    folder, anchors = parser.parse_args().data, {}
    if folder:
        anchors = json.loads((folder / "peer_anchors.json").read_text())["tables"]
    sources = [name for name, found in anchors.items() if "autogluon" in found] or UNSEEN
    columns = [*EFFORTS, *(RECORDED.values() if folder else ())]
    print("| Table |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    losses, times = [], []
    for source in sources:
        table = tables.load(source, folder, 1, True)[0]
        ours = [fit(table, effort) for effort in EFFORTS]
        recorded = [anchors[source][peer]["loss"] for peer in RECORDED] if folder else []
        losses.append([*(value for value, _ in ours), *recorded])
        times.append([seconds for _, seconds in ours])
        cells = [f"{value:.5g} in {seconds:.2f} s" for value, seconds in ours]
        print("|", source, "|", " | ".join([*cells, *(f"{one:.5g}" for one in recorded)]), "|")
    for own, effort in enumerate(EFFORTS):
        print(f"\n{effort}: {geometric_mean(row[own] for row in times):.2f} s in geometric mean.")
        for other, name in enumerate(columns):
            if ratios := [row[own] / row[other] for row in losses if other != own]:
                print(
                    f"- Loss over {name}'s: {geometric_mean(ratios):.3f}, at most "
                    f"{max(ratios):.3f}, lower on {sum(r < 1 for r in ratios)} of {len(ratios)}."
                )


if __name__ == "__main__":
    main()
