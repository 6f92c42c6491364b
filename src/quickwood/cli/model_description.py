"""The command that describes a saved model, and reads no table: show."""

from pathlib import Path
from typing import Any

import quickwood
from quickwood.cli.printing import Printer, listed
from quickwood.cli.summaries import (
    classes_of,
    describe_columns,
    describe_task,
    describe_top_columns,
    fitted_kinds,
)
from quickwood.model.files.models import read_model
from quickwood.model.fitted import FittedModel, fitted_model
from quickwood.runtime.files import atomic_write
from quickwood.runtime.wording import counted

_PICTURES = (".png", ".svg", ".pdf")


def _summarise(printer: Printer, estimator: Any) -> None:
    model = fitted_model(estimator)
    line, facts = model.recipe.name, {}
    if model.has_trees:
        ensemble = model.ensemble
        facts = {"trees": ensemble.n_trees, "leaves": len(ensemble.trees.leaf_value)}
        leaves = counted(facts["leaves"], "leaf", "leaves")
        line += f": {counted(ensemble.n_trees, 'tree')}, {leaves}"
    if rows := model.metadata.get("rows"):
        line += f", trained on {counted(rows, 'row')}"
    printer.add([line], estimator=model.recipe.name, trained_rows=rows, **facts)
    describe_columns(printer, fitted_kinds(model))
    describe_task(
        printer,
        model.task.name,
        model.metadata.get("target"),
        [] if model.n_targets > 1 else classes_of(model),
    )
    parameters, defaults = model.recipe.parameters, type(estimator)().get_params(deep=False)
    changed = [f"{n}={v!r}" for n, v in parameters.items() if repr(v) != repr(defaults[n])]
    printer.add([f"Parameters: {listed(changed, 50)}"] if changed else [], parameters=parameters)
    if held_out := model.metadata.get("top_columns"):
        describe_top_columns(printer, held_out, held_out=True)
    elif (gains := getattr(estimator, "feature_importances_", None)) is not None:
        shares = dict(zip(model.schema.names, gains, strict=True))
        describe_top_columns(printer, shares, held_out=False)


def _draw(model: FittedModel, tree: int, limit: dict[str, Any], output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix not in (*_PICTURES, ".dot"):
        raise ValueError(f"--output must end in {', '.join(_PICTURES)} or .dot")
    with atomic_write(output) as file:
        if suffix == ".dot":
            file.write(quickwood.export_graphviz(model, tree=tree, **limit).encode())
        else:
            import matplotlib

            matplotlib.use("Agg")
            figure: Any = quickwood.plot_tree(model, tree=tree, **limit).figure
            figure.savefig(file, format=suffix[1:], bbox_inches="tight")


def show(
    printer: Printer, model: Path, tree: int | None, depth: int | None, output: Path | None
) -> None:
    if tree is None and depth is None and output is None:
        _summarise(printer, quickwood.load(model))  # Only the estimator knows its defaults.
        return
    fitted = read_model(model)
    if not fitted.has_trees:
        raise ValueError(f"a {fitted.recipe.name} has no trees of its own to show")
    if (index := (tree or 1) - 1) >= fitted.ensemble.n_trees:
        raise ValueError(f"no tree {tree}: the model has {fitted.ensemble.n_trees:,}")
    limit: dict[str, Any] = {} if depth is None else {"max_depth": depth}
    if output:
        _draw(fitted, index, limit, output)
        printer.add([f"Drew tree {index + 1} in {output}"], tree=index + 1, output=output)
    else:
        text = quickwood.export_text(fitted, index, **limit).rstrip("\n")
        printer.add([text], tree=index + 1, text=text)
