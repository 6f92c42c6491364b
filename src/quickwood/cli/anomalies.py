"""What the commands do for an isolation forest, which needs no target."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import quickwood
from quickwood.cli.dataset import Roles, read_unlabelled
from quickwood.cli.model_input import ModelInput, open_for
from quickwood.cli.printing import Printer
from quickwood.cli.summaries import describe_columns
from quickwood.cli.tables.table import ReadOptions
from quickwood.model.fitted import FittedModel
from quickwood.predict.anomalies import anomaly_scores
from quickwood.runtime.wording import counted
from quickwood.selection.anomaly_metrics import anomaly_auc


def answer_columns(model: FittedModel, features: pl.DataFrame) -> dict[str, Any]:
    scores = anomaly_scores(model, features, model.n_jobs)
    is_unusual = scores > -model.records["offset_"]
    return {"prediction": np.where(is_unusual, -1, 1), "anomaly_score": scores}


def describe_scores(
    printer: Printer, model: FittedModel, features: pl.DataFrame, labels: pl.Series | None
) -> None:
    """How many rows are unusual and, if there are labels, how well the scores find them."""
    found = answer_columns(model, features)
    n_unusual = int((found["prediction"] < 0).sum())
    lines, scores = [f"Unusual: {n_unusual:,} of {counted(features.height, 'row')}"], {}
    if labels is not None:
        is_known = labels.is_not_null().to_numpy()
        known = labels.drop_nulls().to_numpy()
        scores["auc"] = anomaly_auc(known, found["anomaly_score"][is_known], np.ones(len(known)))
        lines.append(f"AUC for the rarer value of {labels.name}: {scores['auc']:.4f}")
    printer.add(lines, rows=features.height, unusual_rows=n_unusual, scores=scores)


def read_for(
    printer: Printer, model: FittedModel, file: str, options: ReadOptions, target: str | None
) -> tuple[pl.DataFrame, pl.Series | None]:
    """A file's features, and the labels in `target` or in the column that `fit` was given."""
    with open_for(model, file, options) as conventions:
        trained = model.metadata.get("target")
        target = (
            conventions.table.column(target)
            if target
            else trained and conventions.table.find(trained)
        )
        source, frames, labels = ModelInput(model, conventions, [target] if target else []), [], []
        for block in source.batches(1):
            frames.append(source.features(block))
            labels += [source.cells(block, target).text] if target else []
    printer.add_notes(source.notes)
    features = pl.concat(frames, how="vertical_relaxed")
    return features, pl.concat(labels).alias(target) if target else None


def fit(
    printer: Printer, file: str, options: ReadOptions, roles: Roles, settings: Sequence[str],
    seed: int, family: str | None, output: Path | None, **others: Any,
) -> None:  # fmt: skip
    from quickwood.cli.families import make_models, parse_settings
    from quickwood.cli.training import save_model

    unused = {
        **{
            role: getattr(roles, role)
            for role in ("group", "time", "exposure", "offset", "query", "event")
        },
        "model": family not in (None, "isolation"),
        "device": others["device"] != "cpu",
        "scheduler": others["scheduler"],
    }
    if name := next((name for name, value in unused.items() if value), None):
        raise ValueError(f"--{name} does not apply to --task anomaly")
    (model,) = make_models(["isolation"], "anomaly", parse_settings(settings), seed).values()
    data = read_unlabelled(file, options, roles)
    printer.add([f"Read {counted(data.features.height, 'row')} from {file}"])
    describe_columns(printer, data.kinds)
    printer.add_notes(data.notes)
    model.fit(data.features, sample_weight=data.weights)
    printer.add(
        ["Task: anomaly", "Model: isolation (IsolationForest)"], task="anomaly", model="isolation"
    )
    describe_scores(printer, model._model, data.features, data.labels if roles.target else None)
    save_model(printer, model, output, data.reading, file, data.features.height)


def report(printer: Printer, estimator: Any, output: Path, **source: Any) -> None:
    features, labels = read_for(printer, estimator._model, **source)
    quickwood.report(estimator, features, labels, output)
    wrote = f"Wrote a report on {counted(features.height, 'row')} to {output}"
    printer.add([wrote], rows=features.height, output=output)
