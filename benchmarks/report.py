"""Print saved results as Markdown tables, each with its target, and draw the charts."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.comparison import Record, Row, compare, is_bound, rows_for
from benchmarks.targets import TARGETS, TIMES, Target

SECONDS = {*TIMES.split("|"), "quantiles", "report", "converted", "--help", "fit penguins"}
SECONDS |= {"1 row", "10 rows", "100 rows", "1,000 rows", "1-row frame"}
BYTES = {"memory", "process memory", "size"}
LEVEL = 1.01  # A loss up to this many times the reference's is level.


def show(figure: str, value: float) -> str:
    if figure in BYTES:
        return f"{value / 1e6:,.{0 if value > 1e8 else 2 if value < 1e6 else 1}f} MB"
    if figure not in SECONDS:
        return f"{value:,.0f}" if value >= 1e4 else f"{value:.4g}"
    size, unit = (
        (1, "s") if value >= 0.9995 else (1e-3, "ms") if value >= 9.995e-4 else (1e-6, "µs")
    )
    return f"{value / size:.3g} {unit}"


def _means(rows: list[Row]) -> tuple[float, float, float | None]:
    """The ratios' geometric mean and their worst, and the mean ratio of any losses."""
    ratios, losses = [row.ratio for row in rows], [row.loss_ratio for row in rows if row.loss_ratio]
    return geometric_mean(ratios), min(ratios), geometric_mean(losses) if losses else None


def _times(figure: str, ratio: float) -> str:
    return f"{ratio:.{3 if figure == 'loss' else 2}f}x"


def verdicts(target: Target, rows: list[Row]) -> list[str]:
    def verdict(text: str, met: bool) -> str:
        return f"{text}: {'met' if met else '**missed**'}."

    figure, found = rows[0].figure, []
    if is_bound(target):
        ours = [row.values["quickwood"] for row in rows]
        if target.least is not None:
            text = f"Target at least {show(figure, target.least)}"
            found.append(verdict(text, min(ours) >= target.least))
        if target.most is not None:
            text = f"Target at most {show(figure, target.most)}"
            found.append(verdict(text, max(ours) <= target.most))
        return found
    mean, worst, loss = _means(rows)
    for name, ratio, goal in [("Geometric mean", mean, target.mean), ("Worst", worst, target.each)]:
        text = f"{name} {_times(figure, ratio)}"
        found.append(verdict(f"{text}, target {goal:.3g}x", ratio >= goal) if goal else f"{text}.")
    if target.share:
        share, floor = target.share
        above = sum(row.ratio > floor and not row.level for row in rows)
        level = f" ({n} more level)" if (n := sum(row.level for row in rows)) else ""
        text = f"{above} of {len(rows)} above {floor:g}x{level}, target {share:.0%}"
        found.append(verdict(text, above >= share * len(rows) - 1e-9))
    if loss:
        text = f"Loss {loss - 1:+.1%} in geometric mean, target level"
        found.append(verdict(text, loss <= LEVEL))
    return found


def summary(target: Target, rows: list[Row]) -> list[str]:
    """The figures of `verdicts`, with no word of the target."""
    if is_bound(target):
        return []
    figure, (mean, worst, loss) = rows[0].figure, _means(rows)
    found = [f"Geometric mean {_times(figure, mean)}, worst {_times(figure, worst)}."]
    return found + ([f"Loss {loss - 1:+.1%} in geometric mean."] if loss else [])


def _table(target: Target, rows: list[Row]) -> list[str]:
    if "|" in target.figures and target.share:
        rows = sorted(rows, key=lambda row: row.ratio)
    libraries = list(dict.fromkeys(library for row in rows for library in row.values))
    with_loss = any(row.loss_ratio for row in rows)
    header = ["Case", *libraries, *["Ratio"] * (not is_bound(target)), *["Our loss"] * with_loss]
    lines = [header, ["---", *["---:"] * (len(header) - 1)]]
    for row in rows:
        cells = [f"{row.name}: {row.figure}" if "|" in target.figures else row.name]
        cells += [show(row.figure, row.values[k]) if k in row.values else "" for k in libraries]
        if not is_bound(target):
            cells.append(f"{row.ratio:.{3 if row.figure == 'loss' else 1}f}x")
        if with_loss:
            flag = " (not level)" if (row.loss_ratio or 0) > LEVEL else ""
            cells.append(f"{row.loss_ratio - 1:+.1%}{flag}" if row.loss_ratio else "")
        lines.append(cells)
    return [f"| {' | '.join(cells)} |" for cells in lines]


def markdown(run: dict[str, Any], with_targets: bool = True) -> str:
    machine = run["machine"]
    versions = ", ".join(f"{name} {v}" for name, v in machine["versions"].items() if v)
    lines = [
        f"{machine['cpu']}, {machine['threads']} threads, Python {machine['python']}, {versions}.",
        "A ratio is the best peer's figure over Quickwood's. Our loss is beside the first peer's.",
    ]
    if (run["scale"], run["trees"]) != (1, 1):
        lines.append(f"Rows are multiplied by {run['scale']:g} and trees by {run['trees']:g}.")
    for suite, targets in TARGETS.items():
        records = [record for record in run["cases"] if record["suite"] == suite]
        if records:
            lines += ["", f"## {suite.capitalize()}"]
        shown: set[str] = set()
        for target in targets:
            if rows := rows_for(target, records):
                remarks = (verdicts if with_targets else summary)(target, rows)
                lines += ["", " ".join([f"**{target.title}.**", *remarks])]
                keys = {f"{row.name}: {row.figure}" for row in rows}
                if not keys <= shown:  # A second target on the same figures needs no second table.
                    lines += ["", *_table(target, rows)]
                shown |= keys
        lines += _remarks(records)
    return "\n".join(lines)


def _remarks(records: list[Record]) -> list[str]:
    entries = [(r["name"], *entry) for r in records for entry in r["results"].items()]
    lines = [
        f"- {library} failed on {name}: {figures['error']}"
        for name, library, figures in entries
        if "error" in figures
    ]
    if recorded := sum("recorded" in figures for _, _, figures in entries):
        lines.append(
            f"- {recorded} peer results were recorded on another machine, not in this run."
        )
    return ["", *lines] if lines else []


def progress(record: Record) -> str:
    """One line for a case that has just run."""
    parts = []
    for figure in record["results"]["quickwood"]:
        if figure not in ("error", "classes") and (row := compare(record, figure)):
            ratio = f" ({row.ratio:.3g}x)" if row.ratio else ""
            parts.append(f"{figure} {show(figure, row.values['quickwood'])}{ratio}")
    errors = [f"{k}: {v['error']}" for k, v in record["results"].items() if "error" in v]
    return f"{record['name']}: {'; '.join(parts + errors)}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="later results replace earlier ones")
    parser.add_argument("--charts", type=Path, metavar="DIR", help="for speed.png, defaults.png")
    parser.add_argument("--no-targets", action="store_true", help="as results.md has them")
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.files]
    records = {(case["suite"], case["name"]): case for run in runs for case in run["cases"]}
    print(markdown({**runs[-1], "cases": list(records.values())}, not arguments.no_targets))
    if arguments.charts:
        from benchmarks import charts

        charts.draw(list(records.values()), arguments.charts)


if __name__ == "__main__":
    main()
