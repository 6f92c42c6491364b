"""The README's chart of speed, and the plot of the defaults' loss against their time."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.comparison import Record, rows_for
from benchmarks.targets import DENSE, Target

GREEN, GREY = "#2a7f62", "#8a8f98"
HEADLINES = [
    ("Forest fit", "forest", Target("fit")),
    ("Forest predict", "forest", Target("predict")),
    ("Single tree fit", "tree", Target("fit")),
    ("Boosting fit", "boosting", Target("fit", DENSE)),
    ("Boosting predict", "boosting", Target("predict", DENSE)),
    ("SHAP, 10,000 rows", "explain", Target("SHAP, 10,000 rows")),
]


def draw(records: list[Record], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, plot, base in [("speed.png", _speed, 2), ("defaults.png", _defaults, 10)]:
        axes = Figure(figsize=(7.5, 3.6), layout="constrained").subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xscale("log", base=base)
        axes.xaxis.set_major_formatter("{x:.3g}x")
        axes.xaxis.set_minor_formatter("")
        plot(axes, records)
        if axes.collections:
            axes.figure.savefig(folder / name, dpi=130)


def _speed(axes, records: list[Record]) -> None:
    for label, suite, target in HEADLINES:
        rows = rows_for(target, [record for record in records if record["suite"] == suite])
        if ratios := [row.ratio for row in rows]:
            mean = geometric_mean(ratios)
            name = f"{label}: {mean:.1f}x"
            axes.barh(name, mean - 1, left=1, height=0.6, color=GREEN, alpha=0.75)
            axes.scatter(ratios, [name] * len(ratios), s=14, color="black", alpha=0.6, zorder=3)
    axes.axvline(1, color=GREY)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the fastest peer (bar: geometric mean; dot: one table)")


def _defaults(axes, records: list[Record]) -> None:
    tables = [
        record["results"]
        for record in records
        if record["name"].endswith("default boosting")
        and "loss" in record["results"].get("CatBoost", {})
    ]
    for library, colour in [
        ("quickwood", GREEN),
        ("LightGBM", "#3b6fb6"),
        ("XGBoost", "#c9772b"),
        ("CatBoost", GREY),
    ]:
        points = [
            [table[library][figure] / table["CatBoost"][figure] for figure in ("fit", "loss")]
            for table in tables
            if "loss" in table.get(library, {})
        ]
        if points:
            times, losses = zip(*points, strict=True)
            axes.scatter(times, losses, s=14, color=colour, alpha=0.45, linewidths=0)
            means = geometric_mean(times), geometric_mean(losses)
            axes.scatter(*means, s=110, color=colour, edgecolors="white", label=library, zorder=3)
    if tables:
        axes.figure.legend(loc="outside right upper", frameon=False)
    axes.axhline(1, color=GREY, linewidth=0.6)
    axes.set_xlabel("Fit time over CatBoost's (large dot: geometric mean; small: one table)")
    axes.set_ylabel("Test loss over CatBoost's")
