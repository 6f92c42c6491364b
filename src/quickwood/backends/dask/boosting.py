"""One fit of a booster on a cluster."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from quickwood.backends.dask import binning
from quickwood.backends.dask.binning import Recipe, Source, Study, Summary, joined
from quickwood.backends.dask.booster import ClusterBooster
from quickwood.backends.dask.expansion import with_features
from quickwood.backends.dask.partitions import Partition, Partitions
from quickwood.backends.dask.survey import Reader, stack_rows
from quickwood.data.binning import choose_bins, sample_rows
from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.grow.boost.loss_rows import weight_format
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.rounds import Run
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees
from quickwood.objectives import averages
from quickwood.predict.scores import predict
from quickwood.runtime.threads import thread_count
from quickwood.selection.backend import Backend, Learner, TrainingSet
from quickwood.selection.config import Config, Request
from quickwood.selection.expansion import Wanted
from quickwood.selection.procedure import BoosterFit, fit_booster


def _totals(context: tuple[Reader, Ensemble], partition: Partition) -> tuple[float, float]:
    """Of a partition's targets and of their predictions, each as a share of the table's rows."""
    reader, ensemble = context
    table = reader.read(partition)
    shares = table.weights / reader.n_rows
    predictions = predict(ensemble, table.matrix, 1)
    return float(shares @ table.targets[:, 0]), float(shares @ predictions[:, 0])


class _ClusterSet:
    """A `TrainingSet`: the cluster's rows, with or without those that it holds out."""

    held_out = None

    def __init__(
        self, backend: "ClusterBackend", targets: list[Summary], share_seen: float, validates: bool
    ) -> None:
        self._backend, self.share_seen, self._validates = backend, share_seen, validates
        values, weights = joined(targets)
        self._base_score = backend.objective.best_constant(values / backend.unit, weights, None)

    def makes_a_difference(self, config: Config, changed: Config) -> bool:
        return config != changed

    def start(self, config: Config, seed: int, n_threads: int) -> Learner:
        backend, n_outputs = self._backend, self._backend.objective.n_outputs
        backend.booster.begin(self._base_score, self._validates)
        run = Run(backend.booster, n_outputs, seed)
        if self._validates:
            run.score = lambda booster, held_out: -booster.mean_loss(held_out)

        def trees(n_rounds: int, share: float) -> Trees:
            notes = run.notes[: n_rounds * n_outputs]
            return model_trees(notes, backend.recipe.binning, n_outputs, backend.unit * share)

        return Learner(run, trees)

    def ensemble(self, trees: Trees) -> Ensemble:
        backend, n_columns = self._backend, self._backend.request.n_columns
        return Ensemble(
            trees, n_columns, self._base_score * backend.unit, link=backend.objective.link
        )


class ClusterBackend:
    """A `Backend`. `tables` are the training rows and, if the user gave them, validation rows."""

    is_ordered, n_threads, clock = False, 1, None

    def __init__(
        self, model: Any, tables: list[tuple[Partitions, Reader]], wanted: Wanted, seed: int
    ) -> None:
        (partitions, reader), outline = tables[0], tables[0][1].outline()
        self._cluster, self.n_rows = partitions.cluster, reader.n_rows
        self._total_rows = sum(own.n_rows for _, own in tables)
        check_limit(self._total_rows, MAX_ROWS, "rows")
        objective = model._objective(outline)
        target_range = np.concatenate([own.target_range for _, own in tables])
        objective.check_targets(target_range)
        self.unit = objective.unit_for(target_range)
        self.objective = objective.in_units(self.unit)
        self._seed = seed

        def request_for(n_columns: int) -> Request:
            request = model._request(objective, n_columns, len(tables) > 1)
            return dataclasses.replace(request, may_derive=False)

        config = request_for(reader.schema.width).config(reader.n_rows)
        share = config.validation_fraction * (config.early_stopping and len(tables) == 1)
        source = Source(reader, share / reader.n_rows if share >= 1 else share, self._seed)
        self.reader = reader = with_features(partitions, reader, wanted, source.held_out)
        self._sources = [(partitions, dataclasses.replace(source, reader=reader))]
        for own, its_reader in tables[1:]:
            its_reader = dataclasses.replace(its_reader, schema=reader.schema)
            self._sources.append((own, Source(its_reader, 1.0, self._seed)))
        self.request = request_for(reader.schema.width)
        self.config = config = self.request.config(reader.n_rows).replace(n_folds=1)
        self._fixed_rules = model._fixed_rules(reader.outline(), objective)
        self.recipe, self._studies = self._study()
        self.booster = ClusterBooster(self._cluster, self.rules(config))

    def rules(self, config: Config) -> Rules:
        return config.rules(self._fixed_rules, self.n_rows, self.objective.gradient_unit(self.unit))

    def _classes_held_out_whole(self, studies: list[Study]) -> tuple[int, ...]:
        if not self.reader.classes:
            return ()
        kept, held = np.sum([(one.training.weights, one.held_out.weights) for one in studies], 0)
        return tuple(np.flatnonzero((kept == 0) & (held > 0)).tolist())

    def _study(self) -> tuple[Recipe, list[Study]]:
        """The studies are those of the training table's partitions, without their samples."""
        reader, sampled = self.reader, sample_rows(self.reader.n_rows)
        futures = [
            partitions.submit(binning.study, (source, sampled), [[i] for i in source.reader.filled])
            for partitions, source in self._sources
        ]
        studies, *others = map(self._cluster.results, futures)
        if spared := self._classes_held_out_whole(studies):
            partitions, source = self._sources[0]
            self._sources[0] = partitions, dataclasses.replace(source, spared=spared)
            return self._study()
        every = studies + (others[0] if others else [])
        weight_unit = averages.weight_unit(*joined([one.weights for one in studies]))
        weights = joined([one.weights for one in every]).values / weight_unit
        mean_log = sum(one.log_weights for one in every) / self._total_rows - math.log2(weight_unit)
        n_levels, n_threads = (
            reader.schema.n_levels,
            sum(w.n_threads for w in self._cluster.workers),
        )
        bins = choose_bins(
            stack_rows([one.sample for one in studies]),
            np.concatenate([one.sample_weights for one in studies]) / weight_unit,
            n_levels,
            np.full(len(n_levels), self.config.max_bins),
            thread_count(),
        )
        recipe = Recipe(
            bins, self.objective, self.config.subsample, self.unit, weight_unit,
            weight_format(weights.min(), weights.max(), mean_log, self._total_rows),
            self._total_rows, binning.block_rows(self._total_rows, len(n_levels), n_threads),
        )  # fmt: skip
        return recipe, [one._replace(sample=None) for one in studies]

    def _deliver(self) -> None:
        futures, sizes, recipe = [], [], self.recipe
        for partitions, source in self._sources:
            groups = list(binning.grouped(source.reader, recipe.block_rows))
            starts = source.reader.starts.tolist()
            futures += partitions.submit(binning.bin_rows, (source, recipe), groups)
            sizes += [starts[group[-1] + 1] - starts[group[0]] for group in groups]
        self.booster.deliver(futures, sizes)

    def folds(self, configs: list[Config], deadline: float) -> list[TrainingSet]:
        n_held = sum(one.n_held_out for one in self._studies)
        if len(self._sources) == 1 and not 0 < n_held < self.n_rows:
            raise ValueError(f"Early stopping cannot split {self.n_rows} sample(s) for validation")
        targets = [one.training for one in self._studies]
        return [_ClusterSet(self, targets, 1 - n_held / self.n_rows, True)]

    def all_rows(self, configs: list[Config], deadline: float) -> TrainingSet:
        targets = [one.training for one in self._studies] + [one.held_out for one in self._studies]
        return _ClusterSet(self, targets, 1.0, False)

    def sample(self, n_rows: int) -> Backend:
        raise NotImplementedError("Only trials take a sample, and a cluster runs none")

    def shortfall(self, ensemble: Ensemble) -> float:
        (partitions, _), reader = self._sources[0], self.reader
        futures = partitions.submit(_totals, (reader, ensemble), [[i] for i in reader.filled])
        wanted, found = np.sum(self._cluster.results(futures), axis=0)
        if self.objective.link == "exp":
            return math.log(wanted / found)
        weight = sum(one.weights.values @ one.weights.weights for one in self._studies)
        return float((wanted - found) * self.n_rows / weight)

    def fit(self, started: float) -> BoosterFit:
        with contextlib.closing(self.booster):
            self._deliver()
            return fit_booster(self, self.request, self.config, self._seed, started)
