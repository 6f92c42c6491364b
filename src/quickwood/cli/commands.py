"""The commands and their options. Each imports what it needs when it runs, so help is instant."""

import codecs
import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click import argument, option

from quickwood.cli.families import COMPARED
from quickwood.cli.printing import Printer
from quickwood.estimators.registry import FAMILIES

Function = TypeVar("Function", bound=Callable[..., Any])
Record = TypeVar("Record")
PATH = click.Path(path_type=Path, dir_okay=False)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def _take(record: type[Record], given: dict[str, Any]) -> Record:
    """The options that are fields of a dataclass, as one."""
    names = [field.name for field in dataclasses.fields(record)]  # type: ignore[arg-type]
    return record(**{name: given.pop(name) for name in names if name in given})


def _separator(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(mark.encode()) != 1 or mark in '"\r\n':
        raise ValueError("give one ASCII character, tab or space")
    return mark


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"no encoding is called {name!r}") from None
    return codecs.lookup(name).name


def _quantiles(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        quantiles = sorted(set(map(float, text.split(","))))
        if all(0 <= quantile <= 1 for quantile in quantiles):
            return quantiles
    raise ValueError("give numbers from 0 to 1, such as 0.05,0.95")


def _times(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        times = sorted(set(map(float, text.split(","))))
        if all(time >= 0 for time in times):
            return times
    raise ValueError("give numbers from 0 up, such as 30,365")


def _columns(flag: str, text: str) -> Callable[[Function], Function]:
    return option(flag, metavar="COLUMNS", multiple=True, help=text)


def _output(text: str, **settings: Any) -> Callable[[Function], Function]:
    return option("--output", "-o", type=PATH, help=text, **settings)


as_json = option("--json", "as_json", is_flag=True, help="Print JSON.")
scheduler = option(
    "--scheduler", metavar="ADDRESS", help="Work on this Dask cluster, or on a local one: local."
)
saved_model = argument("model", type=PATH)
keep = _columns("--keep", "Copy these columns, such as an id, to the output.")
weight = option("--weight", metavar="COLUMN", help="The weight of each row.")
known_target = option("--target", "-t", metavar="COLUMN", help="[default: as in training]")
context = _together(
    option(
        "--query", metavar="COLUMN", help="For ranking: each row's query. The target is a grade."
    ),
    option(
        "--event",
        metavar="COLUMN",
        help="For survival: 1 if the event was seen, 0 if not. The target is the duration.",
    ),
)
positive_label = option(
    "--positive-label",
    metavar="LABEL",
    help="[default: the second of two; in scores, the first if rare]",
)
decision = _together(
    option(
        "--threshold",
        type=click.FloatRange(0, 1),
        metavar="P",
        help="Predict the positive label from this probability up.",
    ),
    positive_label,
)
table_file = _together(
    argument("file"),
    option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    option("--na", metavar="TEXT", multiple=True, help="A cell that means missing. Repeatable."),
    option("--separator", type=_separator, metavar="CHAR", help="A character, tab or space."),
    option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    option("--dates", type=click.Choice(["day-first", "month-first"]), help="For 01/02/2024."),
    option("--encoding", type=_encoding, metavar="NAME", default="utf-8", help="[default: utf-8]"),
    option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    option("--skip-line", type=int, metavar="N", multiple=True, help="Leave it out. Repeatable."),
)
roles = _together(
    option(
        "--target",
        "-t",
        metavar="COLUMN",
        multiple=True,
        help="What to predict: a name, or a position from 1 (-1 is the last). Repeatable. "
        "Only --task anomaly needs none.",
    ),
    option(
        "--task",
        type=click.Choice(["classification", "regression", "ranking", "survival", "anomaly"]),
    ),
    context,
    _columns("--ignore", "Leave out these columns, separated by commas."),
    _columns("--categorical", "Read these columns as categories."),
    weight,
    option(
        "--exposure",
        metavar="COLUMN",
        help="Such as years insured: it multiplies the prediction. The loss is then poisson.",
    ),
    option("--offset", metavar="COLUMN", help="It is added to the booster's raw score."),
)
settings = _together(
    option(
        "--set",
        "settings",
        metavar="NAME=VALUE",
        multiple=True,
        help="A parameter of the model, such as max_depth=5. Repeatable.",
    ),
    option(
        "--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", default=0, help="[default: 0]"
    ),
)
family = option(
    "--model",
    "-m",
    "family",
    type=click.Choice(FAMILIES),
    help="[default: boosting; forest if --set names a parameter that only a forest has]",
)
device = option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True)
effort = option(
    "--effort",
    type=click.Choice(["normal", "best"]),
    help="With best, the booster tries and averages more models.  [default: normal]",
)
validation = option(
    "--validation",
    type=click.Choice(["auto", "random", "latest"]),
    default="auto",
    help="Score on random rows or on the latest.  [default: latest if the rows are in time order]",
)
splitting = _together(
    validation,
    option("--group", metavar="COLUMN", help="Keep rows with the same value in one fold."),
    option("--time", metavar="COLUMN", help="Score each fold with a model of earlier rows."),
)
folds = _together(
    option("--folds", type=click.IntRange(2), metavar="K", default=5, show_default=True), splitting
)


def _check_output(output: Path, inputs: list[Any]) -> None:
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: there is no folder {output.parent}")
    if not output.is_file():
        return
    for folder in [source for source in inputs if os.path.isdir(source)]:
        from quickwood.cli.tables.formats import parquet_files

        inputs = [*inputs, *parquet_files(Path(folder))]
    for source in inputs:
        with contextlib.suppress(OSError):
            status = os.fstat(sys.stdin.fileno()) if source == "-" else os.stat(source)
            if os.path.samestat(status, output.stat()):
                raise ValueError(f"--output {output} is also an input; choose another name")


def _call(action: Callable[..., None], given: dict[str, Any]) -> None:
    """Run an action on the options, some of them gathered into objects."""
    if given.get("scheduler") and given.get("device") == "cuda":
        raise ValueError("--device cuda cannot be combined with --scheduler")
    if chosen_effort := given.pop("effort", None):
        given["settings"] = (*given["settings"], f"effort={chosen_effort}")
    if given.get("output"):
        _check_output(given["output"], [given[name] for name in ("model", "file") if name in given])
    if "file" in given:
        from quickwood.cli.tables.table import ReadOptions

        if given["file"] == "-" and sys.stdin.isatty():
            raise ValueError("the file - is standard input, but nothing is piped in")
        given["options"] = _take(ReadOptions, given)
    if "task" in given:
        from quickwood.cli.dataset import Roles

        if given["task"] == "anomaly" and "output" not in given:
            raise ValueError("--task anomaly is only for fit, as there is no target to validate on")
        if given["task"] != "anomaly" and not given["target"]:
            raise click.MissingParameter(param_hint="'--target' / '-t'", param_type="option")
        given["target"], *given["more_targets"] = given["target"] or [None]
        if given["more_targets"] and (given.get("scheduler") or given["task"] == "anomaly"):
            raise ValueError("several targets are not for --scheduler or --task anomaly")
        given["roles"] = _take(Roles, given)
    if "keep" in given:  # These write rows, not a summary.
        action(**given)
    else:
        printer = Printer(given.pop("as_json", False))
        action(printer, **given)
        printer.finish()


class _InOrder(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_InOrder,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="quickwood")
def app() -> None:
    """Tree models for tables: CSV, TSV, Parquet, JSON Lines or xlsx, or - for standard input.

    \b
    quickwood fit penguins.csv --target species --output penguins.qw
    quickwood predict penguins.qw new.csv
    """


@app.command()
@_together(roles, family, settings, effort, device, _output("Save the model here."))
@option("--score/--no-score", default=True, help="Whether to score it on unseen rows.")
@_together(splitting, positive_label, scheduler, as_json, table_file)
def fit(scheduler: str | None, **given: Any) -> None:
    """Train a model, and score it on rows that it did not see."""
    if given["task"] == "anomaly":
        from quickwood.cli import anomalies

        _call(anomalies.fit, given | {"scheduler": scheduler})
    elif scheduler:
        from quickwood.cli import cluster

        _call(cluster.fit, given | {"scheduler": scheduler})
    else:
        from quickwood.cli import training

        _call(training.fit, given)


@app.command()
@_together(saved_model, _output("A .csv, .tsv, .jsonl or .parquet file."), keep, decision)
@option("--quantiles", type=_quantiles, metavar="LIST", help="Such as 0.05,0.95.")
@option("--times", type=_times, metavar="LIST", help="Give the chance of survival to each.")
@_together(device, scheduler, as_json, table_file)
def predict(**given: Any) -> None:
    """Write a prediction for each row of a file."""
    from quickwood.cli import predicting

    _call(predicting.predict, given)


@app.command()
@_together(saved_model, known_target, context, weight, decision, as_json, table_file)
def evaluate(**given: Any) -> None:
    """Score a saved model on a file with labels."""
    from quickwood.cli import predicting

    _call(predicting.evaluate, given)


@app.command()
@_together(roles, family, settings, effort, device, folds, positive_label, as_json, table_file)
def cv(**given: Any) -> None:
    """Cross-validate one model."""
    from quickwood.cli import training

    _call(training.cross_validate, given)


@app.command()
@roles
@option(
    "--model",
    "-m",
    "families",
    type=click.Choice(FAMILIES),
    multiple=True,
    default=COMPARED,
    help="Repeatable.  [default: all but voting and stacking]",
)
@_together(settings, folds, positive_label, as_json, table_file)
def compare(**given: Any) -> None:
    """Rank the kinds of model on the same folds."""
    from quickwood.cli import training

    _call(training.compare, given)


@app.command()
@saved_model
@option("--tree", type=click.IntRange(1), metavar="N", help="Show this tree, counted from 1.")
@option("--depth", type=click.IntRange(1), metavar="N", help="Show only this many levels of it.")
@_together(_output("Draw the tree in a .png, .svg, .pdf or .dot file."), as_json)
def show(**given: Any) -> None:
    """Describe a saved model, or print or draw one of its trees."""
    from quickwood.cli import model_description

    _call(model_description.show, given)


@app.command()
@_together(saved_model, _output("A .csv, .tsv, .jsonl or .parquet file."), keep)
@option("--label", metavar="LABEL", help="[default: the second of two, else the predicted class]")
@option("--target", "-t", metavar="COLUMN", help="Which of a model's several targets.")
@option("--row", type=click.IntRange(1), metavar="N", help="Explain this one row in words.")
@_together(as_json, table_file)
def explain(**given: Any) -> None:
    """Write each column's contribution to each row's prediction."""
    from quickwood.cli import explaining

    _call(explaining.explain, given)


@app.command()
@_together(saved_model, _output("", default="report.html", show_default=True), known_target)
@_together(context, validation, as_json, table_file)
def report(**given: Any) -> None:
    """Write an HTML report on a model and a file with labels."""
    from quickwood.cli import explaining

    _call(explaining.report, given)


@app.command()
@_together(saved_model, _output("The .onnx file to write.", required=True), as_json)
def export(**given: Any) -> None:
    """Write a saved model as ONNX."""
    from quickwood.cli import conversion

    _call(conversion.export, given)


@app.command()
@_together(saved_model, _output("The Quickwood model to write.", required=True), as_json)
def convert(**given: Any) -> None:
    """Turn an XGBoost, LightGBM or CatBoost model file into a Quickwood model."""
    from quickwood.cli import conversion

    _call(conversion.convert, given)


@app.command()
@as_json
def warmup(**given: Any) -> None:
    """Check that this install works, and say which build of the kernels it uses."""
    from quickwood.cli import warmup

    _call(warmup.warm_up, given)
