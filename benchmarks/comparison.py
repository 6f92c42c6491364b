"""Sets our figure in each saved case against the peers'."""

import re
from typing import Any, NamedTuple

from benchmarks.targets import Target

LEVEL_LOG_LOSS = 0.002
Record = dict[str, Any]


class Row(NamedTuple):
    name: str
    figure: str
    values: dict[str, float]  # By library.
    ratio: float | None
    loss_ratio: float | None  # Ours over the first peer's.
    level: bool  # Neither better nor worse, for a comparison of log losses.


def compare(record: Record, figure: str, against: tuple[str, ...] | None = None) -> Row | None:
    results = record["results"]
    values = {library: figures[figure] for library, figures in results.items() if figure in figures}
    if "quickwood" not in values:
        return None
    ours = max(values["quickwood"], 1e-12)
    rivals = [v for k, v in values.items() if k != "quickwood" and k in (against or values)]
    losses = [figures["loss"] for figures in results.values() if "loss" in figures]
    # Where losses are the subject, they are not also the condition.
    conditional = figure == "fit" and len(losses) > 1 and record["suite"] != "defaults"
    gap = abs(min(rivals, default=0) - ours)
    level = figure == "loss" and results["quickwood"].get("classes") and gap < LEVEL_LOG_LOSS
    ratio = max(min(rivals), 1e-12) / ours if rivals else None
    loss_ratio = max(losses[0], 1e-12) / max(losses[1], 1e-12) if conditional else None
    return Row(record["name"], figure, values, ratio, loss_ratio, bool(level))


def is_bound(target: Target) -> bool:
    return target.least is not None or target.most is not None


def rows_for(target: Target, records: list[Record]) -> list[Row]:
    rows = [
        compare(record, figure, target.against)
        for record in records
        for figure in target.figures.split("|")
        if re.search(target.cases, record["name"])
    ]
    return [row for row in rows if row and (is_bound(target) or row.ratio)]
