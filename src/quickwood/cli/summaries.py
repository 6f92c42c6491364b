"""What a model says about itself, and the parts of a summary that `fit` and `show` share."""

from collections.abc import Mapping, Sequence
from typing import Any

from quickwood.cli.printing import Printer, aligned, listed
from quickwood.model.fitted import FittedModel
from quickwood.runtime.wording import counted

TOP_COLUMNS = 10


def classes_of(model: FittedModel) -> list[Any]:
    """Plain values; none for a regressor."""
    if model.n_targets > 1:
        raise ValueError("of models with several targets, the commands handle only boosters")
    return model.classes[0].tolist() if model.classes else []


def offset_roles(model: FittedModel) -> dict[str, str]:
    """By name, the model's columns that are an "exposure" or an "offset" rather than features."""
    sources = model.ensemble.offset_columns if model.has_trees else ()
    names = model.schema.names
    return {names[one.column]: "exposure" if one.is_exposure else "offset" for one in sources}


def fitted_kinds(model: FittedModel) -> dict[str, str]:
    words = {"category": "text"}
    return {
        name: "boolean" if levels and isinstance(levels[0], bool) else words.get(kind, kind)
        for name, kind, levels, *_ in model.schema.columns
    } | offset_roles(model)


def describe_columns(printer: Printer, kinds: Mapping[str, str]) -> None:
    by_kind: dict[str, list[str]] = {}
    for name, kind in kinds.items():
        by_kind.setdefault(kind, []).append(name)
    lines = [
        f"  {counted(len(names), f'{kind} column')}: {listed(names)}"
        for kind, names in by_kind.items()
    ]
    printer.add(lines, columns=kinds)


def describe_task(printer: Printer, task: str, target: Any, classes: Sequence[Any]) -> None:
    names = listed(target) if isinstance(target, list) else target
    line = f"Task: {task}" + (f" of {names}" if target else "")
    if classes:
        line += f", {counted(len(classes), 'class', 'classes')}: {listed(classes)}"
    printer.add([line], task=task, target=target, classes=classes or None)


def describe_top_columns(printer: Printer, shares: Mapping[str, float], held_out: bool) -> None:
    """The shares are of the rise in loss on held-out rows, or else of the gain in training."""
    ranked = sorted(shares.items(), key=lambda pair: -pair[1])
    top = [(name, f"{share:.1%}") for name, share in ranked[:TOP_COLUMNS] if share >= 0.0005]
    if held_out:
        heading = "Top columns, by share of the rise in held-out loss when each is shuffled:"
        lines = ["", heading if top else "No column clearly lowers the loss on held-out rows."]
    else:
        heading = "Top columns, by share of the splits' gain, which flatters those of many values:"
        lines = ["", heading] if top else []
    method = "held-out" if held_out else "gain"
    printer.add(lines + aligned(top), importances=dict(ranked), importances_by=method)
