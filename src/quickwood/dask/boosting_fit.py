"""Takes a booster's parameters and Dask collections to a fitted ensemble."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from quickwood.backends.dask.boosting import ClusterBackend
from quickwood.backends.dask.copies import search_for_copies
from quickwood.backends.dask.partitions import Partition, Partitions
from quickwood.backends.dask.rows import Rows, Source
from quickwood.backends.dask.study import plan_split_rule, study_tables
from quickwood.backends.dask.survey import Reader
from quickwood.backends.large_targets import fit_with_large_targets
from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.boosting_fit import fitted_state, needs_splits
from quickwood.estimators.boosting_offsets import (
    OffsetColumns,
    exposed_rows,
    find_offset_columns,
    with_means,
)
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Floats
from quickwood.selection.defaults import TRIAL_ROWS, Request


@dataclasses.dataclass(frozen=True)
class _Offsets:
    sources: OffsetColumns
    objective: Objective

    def split_off(self, table: TrainingTable, offset: Any) -> tuple[TrainingTable, Floats]:
        return exposed_rows(table, offset, self.sources, self.objective)[:2]

    def totals(self, reader: Reader, partition: Partition) -> Floats:
        """The rows that have exposure, their weight, and each source's weighted sum."""
        table = reader.read(partition)
        with partition.blamed():
            refuse_reordered(X=partition.X, offset=partition.offset)
            table, _, sums = exposed_rows(table, partition.offset, self.sources, self.objective)
        return np.array([len(table.weights), table.weights.sum(), *sums])

    def apply(self, rows: Rows, first_row: int) -> tuple[Rows, OffsetColumns]:
        """The rows with their offsets, and the sources with their means."""
        partitions, groups = rows.partitions, [[number] for number in rows.filled]
        futures = partitions.submit(self.totals, rows.source.reader, groups)
        totals = np.array(partitions.cluster.results(futures))
        sources = with_means(self.sources, totals[:, 2:].sum(axis=0), totals[:, 1].sum())
        rows = rows.with_sizes(totals[:, 0].astype(np.int64), first_row)
        return rows.reading(split_off=self.split_off), sources


def _objective(model: Any, reader: Reader, targets: Floats, weights: Floats) -> Objective:
    table = reader.outline()._replace(targets=targets[:, None], weights=weights)
    objective: Objective = model._objective(table)
    return objective


def _ready_to_split(model: Any, request: Request, rows: Rows, seed: int) -> tuple[Rows, int]:
    """The rows with their `SplitRule`, merged if that pays, and how many were copies."""
    copies = search_for_copies(rows)
    rows = copies.merged() if request.is_tuned and copies.are_worth_merging else copies.rows
    rule = plan_split_rule(rows, model.validation, seed)
    return rows.reading(rule=rule), int(copies.counts.sum())


def fit_on_cluster(
    model: Any, given: list[tuple[Partitions, Reader]], has_offset: bool, started: float
) -> dict[str, Any]:
    """The fitted attributes. `given` are the training table and any validation table."""
    (partitions, reader), (seed,) = given[0], draw_seeds(model.random_state, 1)
    check_limit(sum(own.n_rows for _, own in given), MAX_ROWS, "rows")
    tables = [
        Rows(own, Source(dataclasses.replace(its, schema=reader.schema), its.starts, None, i > 0))
        for i, (own, its) in enumerate(given)
    ]
    # Until there is a sample, a default that the loss takes from the targets is a stand-in.
    objective = _objective(model, reader, reader.target_range, np.ones(len(reader.target_range)))
    objective.check_targets(np.concatenate([own.target_range for _, own in given]))
    sources = find_offset_columns(
        model.exposure_column, model.offset_column, reader.schema, objective
    )
    if sources or has_offset:
        offsets = _Offsets(sources, objective)
        tables[0], sources = offsets.apply(tables[0], 0)
        tables[1:] = [offsets.apply(rows, tables[0].n_rows)[0] for rows in tables[1:]]

    request_for = partial(model._request, n_columns=reader.schema.width)
    request, n_copies = request_for(objective, has_validation_rows=len(given) > 1), 0
    if needs_splits(model, request, tables[0].n_rows, partitions.has_groups):
        tables[0], n_copies = _ready_to_split(model, request, tables[0], seed)
    study = study_tables(tables, objective)
    objective = _objective(model, reader, study.sample.targets, study.sample.weights)
    request, n_rows = dataclasses.replace(request, objective=objective), tables[0].n_rows
    rules = model._fixed_rules(reader.outline(), objective)
    backend = ClusterBackend(tables, study, objective, rules, request.config(n_rows).max_bins, seed)

    config, splitter = request.config(n_rows, backend.is_ordered), backend.local.splitter
    is_small = request.is_tuned and n_rows <= TRIAL_ROWS and not tables[1:]  # Once it is merged.
    fit = fit_with_large_targets(backend.local if is_small else backend, request, config, started)
    ensemble = dataclasses.replace(fit.ensemble, offset_columns=sources, needs_offset=has_offset)
    validation = splitter.kind, splitter.describe(n_copies)
    return fitted_state(fit._replace(ensemble=ensemble), request, config, validation)
