"""The commands that train: fit, cv and compare."""

import dataclasses
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quickwood.cli.dataset import Dataset, Roles, read_dataset
from quickwood.cli.decisions import with_intervals
from quickwood.cli.families import (
    COMMITTEES,
    COMPARED,
    default_family,
    families_for,
    implied_task,
    make_models,
    parse_settings,
    set_known,
)
from quickwood.cli.printing import Printer, aligned, score_lines
from quickwood.cli.spelling import with_spellings
from quickwood.cli.summaries import describe_columns, describe_task, describe_top_columns
from quickwood.cli.tables.formats import fingerprint
from quickwood.cli.tables.table import ReadOptions
from quickwood.explain.subject import subject_of
from quickwood.explain.usage import feature_notes
from quickwood.model.fitted import fitted_model
from quickwood.runtime.imports import import_scikit_learn
from quickwood.runtime.wording import counted
from quickwood.selection.metrics import LABELS, SQUARED_ERROR, OrderMetric, leading_metric

if TYPE_CHECKING:
    from quickwood.cli.validation import Validator


@dataclasses.dataclass
class _Job:
    data: Dataset
    models: dict[str, Any]
    parameters: dict[str, Any]
    validator: "Validator"


def with_task(roles: Roles, parameters: dict[str, Any]) -> Roles:
    """The roles, with the task that --query, --event or a parameter implies if --task has none."""
    if "query_column" in parameters:
        roles = dataclasses.replace(roles, query=str(parameters.pop("query_column")))
    task = roles.task
    for option, implied in (("query", "ranking"), ("event", "survival")):
        if getattr(roles, option):
            if task not in (None, implied):
                raise ValueError(f"--{option} is for {implied}, not for {task}")
            task = implied
    return dataclasses.replace(roles, task=task or implied_task(parameters))


def with_offset_settings(
    roles: Roles, parameters: dict[str, Any], families: Sequence[str]
) -> Roles:
    """`--set exposure_column=NAME` means `--exposure NAME`, and likewise for one offset."""
    for role in ("exposure", "offset"):
        if isinstance(parameters.get(f"{role}_column"), str):
            roles = dataclasses.replace(roles, **{role: parameters.pop(f"{role}_column")})
    if (roles.exposure or roles.offset) and families and "boosting" not in families:
        raise ValueError("--exposure and --offset are for --model boosting")
    return roles


def offset_settings(
    exposure: str | None, offset: str | None, parameters: dict[str, Any]
) -> dict[str, Any]:
    """A booster's parameters for these two columns. An exposure implies counts, by default."""
    settings = {"exposure_column": exposure, "offset_column": offset}
    return settings | ({"loss": "poisson"} if exposure and "loss" not in parameters else {})


def chosen_validation(option: str, parameters: dict[str, Any], roles: Roles) -> str:
    """One choice for the command's score and for the model's own held-out rows."""
    asked = {option, str(parameters.get("validation", "auto")), "latest" if roles.time else "auto"}
    if len(asked := asked - {"auto"}) > 1:
        raise ValueError("--validation, --set validation and --time contradict each other")
    return asked.pop() if asked else "auto"


def describe_validation(printer: Printer, kind: str, description: str) -> None:
    printer.add([f"Validated on {description}"], validation=kind, validated_on=description)


def _prepare(
    printer: Printer,
    families: Sequence[str],
    file: str,
    options: ReadOptions,
    roles: Roles,
    settings: Sequence[str],
    seed: int,
    positive_label: str | None,
    validation: str,
    device: str = "cpu",
) -> _Job:
    """Read the file, say what it holds, and set up the models: with no `families`, the default."""
    parameters = parse_settings(settings)
    roles = with_task(roles, parameters)
    roles = with_offset_settings(roles, parameters, families)
    validation = chosen_validation(validation, parameters, roles)
    first = families[0] if families else "boosting"
    if device != "cpu":
        if first != "boosting":
            raise ValueError(f"--device {device} trains only --model boosting")
        parameters["device"] = device
    data = read_dataset(file, options, roles)
    import_scikit_learn()
    from quickwood.cli.validation import Validator

    has_offsets = data.exposure or data.offset
    families = families or ["boosting" if has_offsets else default_family(data.task, parameters)]
    if roles.more_targets and list(families) != ["boosting"]:
        raise ValueError("only --model boosting takes several targets")
    if list(families) == COMPARED:
        families = families_for(data.task, families)
    models = make_models(families, data.task, parameters, seed)
    if has_offsets:
        models["boosting"].set_params(**offset_settings(data.exposure, data.offset, parameters))
        if len(models) > 1:
            data.notes.append(
                "only boosting has exposure and offsets; to the rest they are features"
            )
    for model in models.values():
        set_known(model, {"validation": validation})
    # All get the same scores: those of a loss that was set, if one of them has it.
    leader = next(
        (m for m in models.values() if leading_metric(m, []) is not SQUARED_ERROR),
        models[families[0]],
    )
    validator = Validator(data, leader, positive_label, validation, seed)
    if list(models) == ["boosting"]:
        validator.card = with_intervals(validator.card, leader)
    name = "standard input" if file == "-" else file
    lines = [f"Read {counted(len(data.labels), 'row')} from {name}"]
    if data.n_unlabelled:
        lines[0] += f", and skipped {data.n_unlabelled:,} with no label"
    printer.add(lines, rows=len(data.labels), skipped_rows=data.n_unlabelled)
    describe_columns(printer, data.kinds)
    printer.add_notes(data.notes)
    describe_task(printer, data.task, data.reading["target"], validator.classes)
    return _Job(data, models, parameters, validator)


def fit(
    printer: Printer, family: str | None, output: Path | None, score: bool, **given: Any
) -> None:
    job = _prepare(printer, [family] if family else [], **given)
    (family,) = job.models
    model, validator = job.models[family], job.validator
    parameters = model.get_params(deep=False)
    # scikit-learn's committees would print a line for each member to standard output.
    has_bar = sys.stderr.isatty() and family not in COMMITTEES
    out_of_bag = score and parameters.get("bootstrap", False) and validator.has_independent_rows
    defaults = {"verbose": int(has_bar), "oob_score": out_of_bag}
    set_known(model, {name: defaults[name] for name in defaults if name not in job.parameters})
    unseen = validator.fit_and_examine(model) if score else None
    if not score:
        validator.fit(model)
    printer.add([f"Model: {family} ({type(model).__name__})"], model=family)
    printer.add_notes(feature_notes(subject_of(model)))
    if unseen:
        describe_validation(printer, validator.splitter.kind, validator.splitter.describe())
        method, rows, baseline = unseen.method, unseen.rows, unseen.baseline
        scores = validator.scores(rows, unseen.predictions)
        facts = {"scored_by": method, "scores": scores, "baseline": baseline}
        heading = f"{method.capitalize()} score on {counted(len(rows), 'row')}{validator.remark}:"
        lines = score_lines({"model": scores, "baseline": baseline})
        printer.add(["", heading, *lines], **facts, scored_rows=len(rows))
    elif score:
        printer.add(["", "There are too few rows to score it on any that it did not see."])
    if validator.n_trained < len(job.data.labels):
        rest = f"{validator.n_trained:,} other rows; --no-score trains it on all"
        printer.add([f"  The model is trained on the {rest}."])
    notes = job.data.reading
    if unseen:
        describe_top_columns(printer, unseen.top_columns, held_out=True)
        notes = notes | {"top_columns": unseen.top_columns}
    save_model(printer, model, output, notes, given["file"], validator.n_trained)


def save_model(
    printer: Printer, model: Any, output: Path | None, notes: dict[str, Any], file: str, rows: int
) -> None:
    if output:
        set_known(model, {"verbose": 0})
        notes = dict(notes)
        model._hold(with_spellings(fitted_model(model), notes.pop("spellings", {})))
        model.metadata_ = {**notes, "fingerprint": fingerprint(file), "rows": rows}
        model.save(output)
    last = f"Saved the model as {output}" if output else "Add --output MODEL.qw to save the model."
    printer.add(["", last], trained_rows=rows, output=output)


def _mean_and_spread(folds: list[dict[str, float]]) -> tuple[dict[str, float], dict[str, float]]:
    """Over the folds that have each score."""
    found = {m: [fold[m] for fold in folds if not np.isnan(fold[m])] or [np.nan] for m in folds[0]}
    mean = {metric: float(np.mean(values)) for metric, values in found.items()}
    return mean, {metric: float(np.std(values)) for metric, values in found.items()}


def _split(printer: Printer, job: _Job, count: int) -> tuple[Any, dict[str, float], list[str]]:
    """The folds, the baseline on them, and a heading for their scores."""
    folds, splitter = job.validator.folds(count), job.validator.splitter
    style = "stratified" if job.data.classify else "shuffled"
    style = "in time order" if splitter.order else style if splitter.groups is None else "by group"
    style = "by query" if job.data.task == "ranking" and not splitter.order else style
    describe_validation(printer, splitter.kind, splitter.describe())
    baseline, _ = _mean_and_spread([job.validator.baseline(*fold) for fold in folds])
    printer.add([], split=style, baseline=baseline)
    return (
        folds,
        baseline,
        ["", f"Mean of {counted(len(folds), 'fold')}, {style}{job.validator.remark}:"],
    )


def _fold_scores(job: _Job, family: str, folds: Any) -> list[dict[str, float]]:
    found = job.validator.each_fold(job.models[family], folds, family, job.validator.predict)
    return [job.validator.scores(test, part) for (_, test), part in zip(folds, found, strict=True)]


def cross_validate(printer: Printer, family: str | None, folds: int, **given: Any) -> None:
    job = _prepare(printer, [family] if family else [], **given)
    (family,) = job.models
    splits, baseline, heading = _split(printer, job, folds)
    each = _fold_scores(job, family, splits)
    mean, spread = _mean_and_spread(each)
    lines = heading + score_lines({family: mean, "std. dev.": spread, "baseline": baseline})
    printer.add(lines, model=family, scores=mean, deviations=spread, folds=each)


def compare(printer: Printer, families: Sequence[str], folds: int, **given: Any) -> None:
    job = _prepare(printer, families, **given)
    splits, baseline, heading = _split(printer, job, folds)
    results: list[dict[str, Any]] = []
    failures = {}
    for family in job.models:
        start = time.perf_counter()
        try:
            mean, spread = _mean_and_spread(_fold_scores(job, family, splits))
        except ValueError as error:  # A setting or a table may not suit every family.
            failures[family] = str(error)
            continue
        seconds = time.perf_counter() - start
        results.append({"model": family, "scores": mean, "deviations": spread, "seconds": seconds})
    if not results:
        raise ValueError(failures[families[0]])
    # Log loss would rank calibration, and punishes a single tree for each sure mistake.
    leading = job.validator.card.leading
    metric = "auc" if job.data.classify else leading.name
    sign = -1 if job.data.classify or isinstance(leading, OrderMetric) else 1
    results.sort(key=lambda result: sign * result["scores"][metric])
    rows: list[list[Any]] = [["", *(LABELS[name] for name in baseline), "seconds"]]
    rows += [[r["model"], *r["scores"].values(), f"{r['seconds']:.1f}"] for r in results]
    lines = heading + aligned([*rows, ["baseline", *baseline.values(), ""]])
    lines += ["", f"Best by {LABELS[metric]}: {results[0]['model']}"]
    lines += [f"Could not fit {family}: {reason}" for family, reason in failures.items()]
    printer.add(lines, ranked_by=metric, models=results, failures=failures)
