"""`fit` and `predict` with --scheduler, on Parquet files that every worker can read."""

import collections
import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import quickwood.dask
from quickwood.backends.dask.cluster import Cluster
from quickwood.cli.columns import MOST_WHOLE_CLASSES
from quickwood.cli.dataset import Roles
from quickwood.cli.decisions import decision_for, outputs, positive_remark, scorecard_for
from quickwood.cli.families import (
    default_family,
    make_models,
    parse_settings,
    set_known,
)
from quickwood.cli.printing import Printer, score_lines
from quickwood.cli.summaries import (
    classes_of,
    describe_columns,
    describe_task,
    describe_top_columns,
    fitted_kinds,
)
from quickwood.cli.tables.formats import open_table, parquet_files
from quickwood.cli.tables.table import ReadOptions
from quickwood.cli.top_columns import loss_rises, shares_of_rise
from quickwood.cli.training import (
    chosen_validation,
    describe_validation,
    offset_settings,
    save_model,
    with_offset_settings,
    with_task,
)
from quickwood.cli.validation import MOST_HELD_OUT, exposures_for
from quickwood.estimators.registry import ESTIMATORS
from quickwood.model.fitted import fitted_model
from quickwood.model.tasks import supervised_task
from quickwood.runtime.wording import counted

_FAMILIES = ("forest", "extra-trees", "boosting")
Reading = Callable[[str, ReadOptions, list[str]], Iterator[pl.DataFrame]]


@contextlib.contextmanager
def _connected(scheduler: str) -> Iterator[Cluster]:
    from distributed import Client

    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},  # Or it warns of a port in use.
        "silence_logs": logging.CRITICAL,
    }
    with Client(**local) if scheduler == "local" else Client(scheduler):
        try:
            yield Cluster(None)
        except quickwood.dask.ClusterError as error:
            raise OSError(str(error)) from None


def _files(source: str) -> list[Path]:
    if Path(source).is_dir():
        return parquet_files(Path(source))
    if source != "-":
        with open(source, "rb") as file:
            if file.read(4) == b"PAR1":
                return [Path(source).absolute()]
    raise ValueError("--scheduler takes a Parquet file or a folder of them")


def _read_file(read: Reading, folder: str, options: ReadOptions) -> tuple[Any, list[str]]:
    notes: list[str] = []
    try:
        return list(read(folder, options, notes)), notes
    except ValueError as error:
        raise ValueError(f"{options.part}: {error}") from None


def read_on_workers(
    scheduler: str, read: Reading, file: str, options: ReadOptions, notes: list[str]
) -> Generator[pl.DataFrame]:
    """`read` for each Parquet file, in order. Only a few results wait at a time."""
    files, source = _files(file), str(Path(file).absolute())
    with _connected(scheduler) as cluster:
        client, n_threads = cluster.client, sum(worker.n_threads for worker in cluster.workers())
        shared = client.submit(lambda: read, pure=False)  # It holds the model.
        waiting: collections.deque[Any] = collections.deque()
        for number, path in enumerate(files, 1):
            own = dataclasses.replace(options, part=path)
            waiting.append(client.submit(partial(_read_file, folder=source, options=own), shared))
            while len(waiting) > 2 * n_threads * (number < len(files)):
                frames, found = cluster.result(waiting.popleft())
                notes += [] if notes else found  # Every file would repeat them.
                yield from frames


def _profile(frame: Any, target: str) -> tuple[int, int, Any]:
    """The rows, those with a label, and enough of the labels to tell classes from numbers."""
    labels = frame[target].dropna()
    return len(frame), len(labels), labels.drop_duplicates().iloc[: MOST_WHOLE_CLASSES + 1]


def _is_classification(labels: Any) -> bool:
    if labels.dtype.kind in "mM":
        raise ValueError(
            f"the target {labels.name!r} holds dates; --task classification takes them as classes"
        )
    if labels.dtype.kind not in "fiu":
        return True
    return bool(labels.nunique() <= MOST_WHOLE_CLASSES and (labels % 1 == 0).all())


def _score(
    printer: Printer, model: Any, rows: Any, roles: Roles, label: str | None
) -> dict[str, Any]:
    """Print the scores and top columns on held-out rows. Gives what the model should remember."""
    model = fitted_model(model)
    classes, y = classes_of(model), rows[roles.target].to_numpy()
    decision = decision_for(classes, label, None)
    weights = rows[roles.weight].to_numpy(np.float64) if roles.weight else np.ones(len(y))
    if not weights.any():
        printer.add(["", "There are too few rows to score it on any that it did not see."])
        return {}
    found, rises = outputs(model, rows), loss_rises(model, rows, y, weights)
    if classes:
        numbers = {one: number for number, one in enumerate(classes)}
        y = np.array([numbers.get(one, len(classes)) for one in y])
    else:
        y = y.astype(np.float64)
    card = scorecard_for(model, classes, decision, y, weights)
    exposures = exposures_for(card, rows, roles.exposure, roles.offset)
    scores, baseline = card.scores(y, found, weights), card.baseline(y, weights, None, exposures)
    remark = positive_remark(classes, card)
    lines = ["", f"Held-out score on {counted(len(y), 'row')}{remark}:"]
    lines += score_lines({"model": scores, "baseline": baseline})
    printer.add(lines, scored_by="held-out", scores=scores, baseline=baseline, scored_rows=len(y))
    top = shares_of_rise(model.schema.names, [rises])
    describe_top_columns(printer, top, held_out=True)
    return {"top_columns": top}


def _named_roles(file: str, options: ReadOptions, roles: Roles) -> tuple[Roles, list[str]]:
    """The roles with the file's own names, and its columns."""
    for name, value in dataclasses.asdict(options).items():
        if value != getattr(ReadOptions, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to fit with --scheduler")
    with open_table(file, options) as table:
        target, weight = table.column(roles.target), roles.weight and table.column(roles.weight)
        ignore, categorical = table.columns(roles.ignore), table.columns(roles.categorical)
        exposure, offset = (name and table.column(name) for name in (roles.exposure, roles.offset))
    if target in (weight, exposure, offset, *ignore):
        raise ValueError(f"{target!r} is the target, so it can have no other role")
    task = roles.task or ("regression" if exposure else None)
    named = Roles(target, task, ignore, categorical, weight, exposure=exposure, offset=offset)
    return named, table.names


def fit(
    printer: Printer, scheduler: str, family: str | None, file: str, options: ReadOptions,
    roles: Roles, settings: Sequence[str], seed: int, output: Path | None, score: bool,
    positive_label: str | None, device: str, validation: str,
) -> None:  # fmt: skip
    import dask
    import dask.dataframe as dd
    import pandas as pd

    from quickwood.cli.cluster_rows import plan_hold_out

    if family and family not in _FAMILIES:
        raise ValueError(f"--scheduler trains {', '.join(_FAMILIES)}, but not {family}")
    if roles.group or roles.time:
        raise ValueError("--group and --time do not apply to fit with --scheduler")
    files, parameters = _files(file), parse_settings(settings)
    validation = chosen_validation(validation, parameters, roles)
    roles = with_task(roles, parameters)
    if roles.task not in (None, "classification", "regression"):
        raise ValueError(f"--scheduler cannot train a model for {roles.task}; fit on one machine")
    roles = with_offset_settings(roles, parameters, [family] if family else [])
    roles, names = _named_roles(file, options, roles)
    if roles.exposure or roles.offset:
        family = "boosting"
        parameters |= offset_settings(roles.exposure, roles.offset, parameters)
    target, used = roles.target, [name for name in names if name not in roles.ignore]
    features = [name for name in used if name not in (target, roles.weight)]
    read = partial(dd.read_parquet, list(map(str, files)), index=False)
    with _connected(scheduler):
        parts = read(columns=[target]).to_delayed()
        sizes, labelled, labels = zip(
            *dask.compute(*(dask.delayed(_profile)(part, target) for part in parts)), strict=True
        )
        if not (n_rows := sum(labelled)):
            raise ValueError(f"no row has a value in {target!r}")
        line, n_skipped = f"Read {counted(n_rows, 'row')} from {file}", sum(sizes) - n_rows
        line += f", and skipped {n_skipped:,} with no label" if n_skipped else ""
        printer.add([line], rows=n_rows, skipped_rows=n_skipped)
        classify = roles.task == "classification" or (
            not roles.task
            and (target in roles.categorical or _is_classification(pd.concat(labels)))
        )
        task = supervised_task(classify).name
        family = family or default_family(task, parameters)
        local = make_models([family], task, parameters, seed)[family]
        model = getattr(quickwood.dask, ESTIMATORS[family, task])(**local.get_params())
        defaults = {"verbose": int(sys.stderr.isatty()), "device": device, "validation": validation}
        categorical = [name for name in roles.categorical if name in features] or None
        set_known(model, {"categorical_features": categorical, **defaults, **parameters})

        def fit_on(rows: Any) -> Any:
            weights = rows[roles.weight] if roles.weight else None
            return model.fit(rows[features], rows[target], weights).to_local()

        frame, n_trained = read(columns=used).dropna(subset=[target]), n_rows
        if score:
            share = min(0.2, MOST_HELD_OUT / n_rows)
            rule = plan_hold_out(
                frame, labelled, features, target, classify, categorical, validation, share, seed
            )
            rows, held_out = (
                frame.map_partitions(rule.side, held, meta=frame._meta) for held in (False, True)
            )
            judged, held_out = fit_on(rows), held_out.compute()
        if score and rule.kind == "random":
            model, n_trained = judged, n_rows - len(held_out)
        else:  # The newest rows matter most, so the saved model is trained on them too.
            model = fit_on(frame)
    describe_columns(printer, fitted_kinds(fitted_model(model)))
    describe_task(printer, task, target, classes_of(fitted_model(model)))
    printer.add([f"Model: {family} ({type(model).__name__})"], model=family)
    scored = {}
    if score:
        describe_validation(printer, rule.kind, rule.description)
        scored = _score(printer, judged, held_out, roles, positive_label)
    if n_trained < n_rows:
        printer.add(["", "The model is trained on the other rows; --no-score trains it on all."])
    reading = {"target": target, "na": [], "dates": None, "columns": names, "header": True}
    save_model(printer, model, output, reading | scored, file, n_trained)
