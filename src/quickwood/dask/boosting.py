"""One fit of a booster on a cluster."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from quickwood.dask import binning
from quickwood.dask.binning import Recipe, Source, Study, Summary, joined
from quickwood.dask.booster import ClusterBooster
from quickwood.dask.partitions import Partitions
from quickwood.dask.survey import Reader, stack_rows
from quickwood.data.binning import choose_bins, sample_rows
from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.boosting_fit import SEARCH_SHARE
from quickwood.grow.boost import objective
from quickwood.grow.boost.extension import KINDS
from quickwood.grow.boost.objective import Loss
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.rounds import Run, Stopping, boost
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Floats
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count


def _choose(model: Any, reader: Reader, loss: Loss, has_validation: bool) -> dict[str, Any]:
    n_columns = len(reader.schema.columns)
    chosen = model._choose(reader.n_rows, n_columns, loss, has_validation)
    lacking = dict.fromkeys(("derived_columns", "has_trials", "slows_down", *KINDS), False)
    return chosen | lacking | {"n_folds": 1, "averaged_with": []}


class ClusterFit:
    """`tables` are the training rows and, if the user gave them, the validation rows."""

    def __init__(self, model: Any, tables: list[tuple[Partitions, Reader]]) -> None:
        (partitions, reader), outline = tables[0], tables[0][1].outline()
        self._model, self._cluster, self._reader = model, partitions.cluster, reader
        self._total_rows = sum(own.n_rows for _, own in tables)
        check_limit(self._total_rows, MAX_ROWS, "rows")
        loss = model._loss(outline)
        target_range = np.concatenate([own.target_range for _, own in tables])
        objective.check_domain(loss, target_range)
        self._chosen = chosen = _choose(model, reader, loss, len(tables) > 1)
        self._unit = objective.target_unit(loss, target_range)
        rules = model._rules(chosen, outline, loss.max_step)
        self._loss, self._rules = objective.in_units(loss, rules, self._unit)
        (self._seed,) = draw_seeds(model.random_state, 1)
        share = chosen["validation_fraction"] * (chosen["early_stopping"] and len(tables) == 1)
        shares = [share / reader.n_rows if share >= 1 else share, 1.0]
        self._sources = [
            (own, Source(its_reader, its_share, self._seed))
            for (own, its_reader), its_share in zip(tables, shares, strict=False)
        ]

    def _classes_held_out_whole(self, studies: list[Study]) -> tuple[int, ...]:
        if not self._reader.classes:
            return ()
        kept, held = np.sum([(one.training.weights, one.held_out.weights) for one in studies], 0)
        return tuple(np.flatnonzero((kept == 0) & (held > 0)).tolist())

    def _study(self) -> tuple[Recipe, list[Study]]:
        """The studies are those of the training table's partitions, without their samples."""
        reader, sampled = self._reader, sample_rows(self._reader.n_rows)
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
        weight_unit = objective.weight_unit(*joined([one.weights for one in studies]))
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
            np.full(len(n_levels), self._chosen["max_bins"]),
            thread_count(),
        )
        recipe = Recipe(
            bins, self._loss, self._chosen["subsample"], self._unit, weight_unit,
            objective.weight_format(weights.min(), weights.max(), mean_log, self._total_rows),
            self._total_rows, binning.block_rows(self._total_rows, len(n_levels), n_threads),
        )  # fmt: skip
        return recipe, [one._replace(sample=None) for one in studies]

    def _deliver(self, booster: ClusterBooster, recipe: Recipe) -> None:
        futures, sizes = [], []
        for partitions, source in self._sources:
            groups = list(binning.grouped(source.reader, recipe.block_rows))
            starts = source.reader.starts.tolist()
            futures += partitions.submit(binning.bin_rows, (source, recipe), groups)
            sizes += [starts[group[-1] + 1] - starts[group[0]] for group in groups]
        booster.deliver(futures, sizes)

    def _boost(
        self, booster: ClusterBooster, targets: list[Summary], stopping: Stopping
    ) -> tuple[Run, Floats, int]:
        values, weights = joined(targets)
        base = objective.first_scores(self._loss, values / self._unit, weights, None)
        validates = stopping.patience is not None
        booster.begin(base, validates)
        run = Run(booster, self._loss.n_outputs, self._seed)
        if validates:
            run.score = lambda own, held_out: -own.mean_loss(held_out)
        label = "Validating" if validates else "Boosting"
        with progress_bar(label, stopping.max_rounds, self._model.verbose) as advance:
            return run, base, boost([run], stopping, 1, advance)

    def run(self, started: float) -> dict[str, Any]:
        """The model's fitted attributes."""
        chosen, n_rows, (recipe, studies) = self._chosen, self._reader.n_rows, self._study()
        n_held = sum(one.n_held_out for one in studies)
        if chosen["early_stopping"] and len(self._sources) == 1 and not 0 < n_held < n_rows:
            raise ValueError(f"Early stopping cannot split {n_rows} sample(s) for validation")
        targets, max_rounds = [one.training for one in studies], chosen["n_estimators"]
        seconds = self._model.max_time or math.inf
        history = {"train_score_": np.zeros(0), "validation_score_": np.zeros(0)}
        with contextlib.closing(ClusterBooster(self._cluster, self._rules)) as booster:
            self._deliver(booster, recipe)
            if chosen["early_stopping"]:
                deadline = started + seconds * (SEARCH_SHARE if chosen["refit"] else 1)
                patience, tolerance = chosen["n_iter_no_change"], self._model.tol
                stopping = Stopping(max_rounds, patience, tolerance, deadline)
                run, base, n_rounds = self._boost(booster, targets, stopping)
                history["train_score_"] = np.array(run.train_scores)
                history["validation_score_"] = np.array(run.validation_scores)
                max_rounds = min(max_rounds, round(n_rounds / (1 - n_held / n_rows)))
            if chosen["refit"] or not chosen["early_stopping"]:
                targets += [one.held_out for one in studies]
                stopping = Stopping(max_rounds, deadline=started + seconds)
                run, base, n_rounds = self._boost(booster, targets, stopping)
        n_outputs, n_columns = self._loss.n_outputs, len(self._reader.schema.columns)
        trees = model_trees(
            run.notes[: n_rounds * n_outputs], recipe.binning, n_outputs, self._unit
        )
        ensemble = Ensemble(trees, n_columns, base * self._unit, link=self._loss.link)
        return {"ensemble_": ensemble, "params_": chosen | {"n_estimators": n_rounds}, **history}
