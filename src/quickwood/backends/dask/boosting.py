"""The `Backend` for a table on a cluster."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from quickwood.backends.dask.binning import Recency, Recipe, bin_rows, block_rows, grouped
from quickwood.backends.dask.booster import ClusterBooster
from quickwood.backends.dask.holder import Setup
from quickwood.backends.dask.rows import Piece, Rows
from quickwood.backends.dask.study import Study, study_tables
from quickwood.backends.dask.training_set import ClusterSet, study_sides
from quickwood.backends.local import LocalBackend
from quickwood.backends.part import Part
from quickwood.data.binning import Binning, sample_rows
from quickwood.grow.boost.extension import Extension
from quickwood.grow.boost.loss_rows import weight_format
from quickwood.grow.boost.problem import rules_with
from quickwood.grow.boost.record import Notes, model_trees, trees_from_notes
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees
from quickwood.objectives.objective import Objective
from quickwood.objectives.squared_error import SquaredError
from quickwood.objectives.summary import Summary, joined, summarise_targets
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.cached import cached_property
from quickwood.runtime.threads import thread_count
from quickwood.selection.backend import TrainingSet
from quickwood.selection.config import Config
from quickwood.selection.drift import Clock
from quickwood.selection.splits import Splitter, first_date_column

Result = TypeVar("Result")


def _on_part(function: Callable[[Part], Result], piece: Piece) -> Result:
    return function(piece.part)


def _left_over(objective: Objective, ensemble: Ensemble, part: Part) -> Summary:
    return summarise_targets(objective, part.targets, part.weights, part.raw_scores(ensemble, 1))


def _as_tuple(*members: Any) -> tuple[Any, ...]:
    return members


@dataclasses.dataclass(frozen=True, eq=False)
class ClusterBackend:
    """A `Backend` on Dask. `tables` are the training rows, and any given validation rows."""

    tables: list[Rows]
    study: Study
    given_objective: Objective
    given_rules: Rules  # Those that no trial changes.
    max_bins: int
    seed: int

    n_threads = 1  # Folds take turns, as each has all the workers.

    @property
    def n_rows(self) -> int:
        return self.tables[0].n_rows

    @property
    def n_levels(self) -> Ints:
        return self.tables[0].source.reader.schema.n_levels

    @cached_property
    def unit(self) -> float:
        return self.given_objective.unit_for(self.study.target_range)

    @cached_property
    def objective(self) -> Objective:
        return self.given_objective.in_units(self.unit)

    @cached_property
    def local(self) -> LocalBackend:
        """The back end of the study's sample."""
        return self._local(self.study.sample)

    def _local(self, sample: Piece) -> LocalBackend:
        rule, splitter = self.tables[0].source.rule, Splitter(sample.targets)
        if rule is not None and sample.places is not None:
            kinds = self.given_objective.essential_kinds(sample.targets)
            splitter = rule.splitter(sample.places, sample.targets, kinds)
        dates = first_date_column(self.tables[0].source.reader.schema)
        splitter = dataclasses.replace(splitter, date_column=dates)
        return LocalBackend(
            [sample.part], self.n_levels, self.given_objective, self.given_rules, splitter,
            self.max_bins, self.seed, thread_count(),
        ).in_units(self.unit)  # fmt: skip

    @property
    def is_ordered(self) -> bool:
        return self.local.is_ordered

    @property
    def clock(self) -> Clock | None:
        clock = self.local.clock
        return clock and Clock(clock.column, *self.study.time_range.tolist())

    @property
    def clocks(self) -> list[int]:
        return self.local.clocks

    @property
    def offset(self) -> Floats | None:
        return self.local.offset

    def sample(self, n_rows: int) -> LocalBackend:
        """The rows that one machine would take, so that its trials make the same choices."""
        return self._local(self.tables[0].take(sample_rows(self.n_rows, n_rows)))

    def all_rows(self, configs: list[Config], deadline: float) -> TrainingSet:
        return ClusterSet(self, None, configs, deadline)

    def folds(self, configs: list[Config], deadline: float) -> list[TrainingSet]:
        if self.tables[1:]:
            sides = study_sides(self, None, self.tables[1].n_rows)
            return [ClusterSet(self, sides, configs, deadline)]
        rule, places = self.tables[0].source.rule, self.study.sample.places
        assert rule is not None and places is not None
        share = configs[0].held_out_share(self.n_rows)
        rules = rule.folds(places, configs[0].n_folds, share)
        folds = [study_sides(self, fold, share * self.n_rows) for fold in rules]
        if not (folds := [sides for sides in folds if len(sides.held_out.targets)]):
            raise self.local.splitter.no_folds(self.n_rows)
        return [ClusterSet(self, sides, configs, deadline) for sides in folds]

    def gather(self, function: Callable[[Part], Result], validation: bool = False) -> list[Result]:
        tables = self.tables if validation else self.tables[:1]
        return [result for rows in tables for result in rows.gather(partial(_on_part, function))]

    def with_parts(self, change: Callable[[Part], Part]) -> Self:
        tables = [rows.reading(changes=(*rows.source.changes, change)) for rows in self.tables]
        study = study_tables(tables, self.given_objective)
        return dataclasses.replace(self, tables=tables, study=study)

    def shortfall(self, ensemble: Ensemble) -> float:
        summary = joined(self.gather(partial(_left_over, self.objective, ensemble)))
        return float(summary.best_constant(self.objective, self.unit)[0]) * self.unit

    def tree_on(self, change: Callable[[Part], Part], rules: Rules) -> Trees:
        alone = dataclasses.replace(self, tables=self.tables[:1], given_objective=SquaredError())
        backend, binning = alone.with_parts(change), self.local.problem.binning(Extension())
        booster = backend.booster(backend.recipe(binning, np.zeros(1)), rules)
        with booster.running():
            return model_trees(booster.add_round([self.seed]), binning, 1, backend.unit)

    def recipe(
        self, binning: Binning, base_score: Floats, shares_trees: bool = False,
        recency: Recency | None = None,
    ) -> Recipe:  # fmt: skip
        """What the workers need to bin every row for a model with no derived columns."""
        study, total_rows = self.study, sum(rows.n_rows for rows in self.tables)
        factors = np.ones(1) if recency is None else recency.factors
        low, high = study.weight_range / study.weight_unit * [factors.min(), factors.max()]
        mean_log = study.log_weights / total_rows - math.log2(study.weight_unit)
        formats = weight_format(low, high, mean_log + np.log2(factors).mean(), total_rows)
        n_threads = sum(worker.n_threads for worker in self.tables[0].partitions.cluster.workers())
        n_block_rows = block_rows(total_rows, len(binning.is_category), n_threads, shares_trees)
        return Recipe(
            binning, self.objective, base_score, shares_trees, self.unit, study.weight_unit,
            formats, total_rows, n_block_rows, recency,
        )  # fmt: skip

    def booster(
        self, recipe: Recipe, rules: Rules, learned: Any = (), measures: bool = False
    ) -> ClusterBooster:
        """Start a booster on the workers. If it `measures`, it also has the validation table.

        `learned` is as in `Lookups`.
        """
        cluster = self.tables[0].partitions.cluster
        n_trees = 1 if recipe.shares_trees else recipe.objective.n_outputs

        def binned(notes: list[Notes], keys: list[int]) -> list[Any]:
            trees = trees_from_notes(notes, recipe.binning, n_trees) if notes else None
            grown, futures = dataclasses.replace(recipe, trees=trees, keys=tuple(keys)), []
            for rows in self.tables if measures else self.tables[:1]:
                start = partial(_as_tuple, rows.source, grown)
                context = cluster.client.submit(start, learned, pure=False)
                groups = list(grouped(rows, recipe.block_rows))
                futures += rows.partitions.submit(bin_rows, context, groups)
            return futures

        rules = rules_with(rules, recipe.extension.columns, len(self.n_levels))
        weight = self.study.total_weight / self.study.weight_unit
        weight *= 1 if recipe.recency is None else recipe.recency.factors.max()
        return ClusterBooster(cluster, binned, Setup(recipe.objective, rules, weight), measures)
