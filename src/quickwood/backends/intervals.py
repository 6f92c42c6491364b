"""Fits a booster's quantiles, on top of its prediction.

Trees hug their training rows, so the spread is learned from what copies of the model predict for
rows that they did not see. Each knot starts as a line in that prediction, and shared trees then
bend the lines. Last, rows that those trees did not see shift each level to its true coverage.
"""

import dataclasses
import math
import time
from typing import Any

import numpy as np

from quickwood.backends.local import LocalBackend
from quickwood.backends.part import Part
from quickwood.backends.sparse_columns import fit_on_splittable_columns
from quickwood.data.binning import sample_rows
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import join_trees
from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.quantile import Quantile
from quickwood.objectives.several import Levels, normal_scores
from quickwood.predict.intervals import between, knot_quantiles, with_column
from quickwood.predict.links import inverse_link
from quickwood.runtime.arrays import Floats, Ints, binary_scale
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.watcher import Watcher
from quickwood.selection.config import Choices, Config
from quickwood.selection.defaults import Request
from quickwood.selection.splits import Fold

# With `quantiles=True`, these are calibrated, and any other lies between two of them.
ANY_LEVEL = np.array([0.001, 0.005, 0.01, *np.arange(1, 40) / 40, 0.99, 0.995, 0.999])
_MOST_KNOTS, _OUTERMOST_KNOT = 7, 0.02
_FEWEST_ROWS, _FEW_ROWS, _ENOUGH_ROWS, _MOST_ROWS = 20, 5_000, 8_000, 40_000
_SLOPES, _SLOPE_ROWS = np.linspace(0, 2, 21), 5_000
_N_SPANS, _SPAN_SHARE = 4, 0.125
_DOUBT = 1.35  # What Student's t adds to the deviation of so few spans, for a 90% interval.
_COPY_RATE = 0.1  # A copy need not take smaller steps than this, as only its errors are used.
_SPREAD = Config(
    n_estimators=150, learning_rate=0.2, max_features=0.7, max_bins=63, shared_trees=True,
    early_stopping=True, n_iter_no_change=5,
)  # fmt: skip


def _copy_folds(backend: LocalBackend, is_tuned: bool) -> list[Fold]:
    """The folds whose held-out rows the spread is learned from."""
    n_rows, splitter, seed = backend.n_rows, backend.splitter, backend.seed + 1
    if backend.is_ordered:
        return splitter.folds(_N_SPANS, seed, _SPAN_SHARE)
    n_folds = 8 if n_rows < _FEW_ROWS else 5
    wanted = _MOST_ROWS if is_tuned else int(np.clip(n_rows // 6, _ENOUGH_ROWS, _MOST_ROWS))
    size = min(n_rows / n_folds, wanted)
    return splitter.folds(min(n_folds, round(wanted / size)), seed, size / n_rows)


def _hurried(config: Config) -> Config:
    """The same path in steps of about `_COPY_RATE`, if its own are smaller."""
    path = config.n_estimators * config.learning_rate
    n_rounds = min(config.n_estimators, math.ceil(path / _COPY_RATE))
    return config.replace(n_estimators=n_rounds, learning_rate=path / n_rounds)


def _unseen_predictions(
    backend: LocalBackend, request: Request, choices: Choices, folds: list[Fold], n_whole: int
) -> Floats:
    """The folds' held-out rows in turn, as predicted by models that were fitted without them.

    The first `n_whole` folds get all the model's members, and so err as little as it does. To save
    time, the others get one each.
    """
    members = choices.for_fit({}).members
    members = list(map(_hurried, members)) if request.is_tuned else members
    at_once = min(len(folds), backend.n_threads)
    alone = dataclasses.replace(
        backend, parts=backend.parts[:1], n_cores=max(1, backend.n_cores // at_once)
    )

    def predict_fold(number: int, _: int) -> Floats:
        train, held_out = folds[number]
        configs = members if number < n_whole else [members[number % len(members)]]
        frozen = choices._replace(members=configs)
        own = dataclasses.replace(request, frozen=frozen, verbose=0, watcher=Watcher())
        blind = alone.holding_out(np.bincount(train, minlength=backend.n_rows) == 0)
        fit = fit_on_splittable_columns(blind.take(train), own, configs[0], time.monotonic())
        raw = blind.parts[0].take(held_out).raw_scores(fit.ensemble, alone.n_cores)
        return inverse_link(fit.ensemble.link, raw)[:, 0]

    return np.concatenate(run_tasks(predict_fold, len(folds), at_once))


def _study(
    backend: LocalBackend, request: Request, choices: Choices
) -> tuple[Ints, Floats, list[Fold]]:
    """Some rows, ascending, their unseen predictions, and folds of them for the spread's trees."""
    folds = _copy_folds(backend, request.is_tuned)
    rows = np.concatenate([np.zeros(0, np.intp), *(fold.held_out for fold in folds)])
    order, spread_folds, n_whole = np.argsort(rows), [], len(folds)
    if len(folds) >= 4 and len(rows) >= _ENOUGH_ROWS and not backend.is_ordered:
        is_first, n_whole = order < len(folds[0].held_out), 1
        spread_folds = [Fold(np.flatnonzero(~is_first), np.flatnonzero(is_first))]
    elif len(rows) >= _FEWEST_ROWS // 2:
        count = 3 if backend.is_ordered else int(np.clip(_ENOUGH_ROWS // len(rows) * 2, 1, 4))
        spread_folds = backend.splitter.take(rows[order]).folds(count, backend.seed, 0.25)
    if not spread_folds:
        raise ValueError("quantiles are calibrated on held-out rows, and too few can be held out")
    predictions = _unseen_predictions(backend, request, choices, folds, n_whole)
    return rows[order], predictions[order], spread_folds


def _knots(levels: Floats) -> Floats:
    """The levels that get an output of their own: these, or a few that span them."""
    if len(levels) <= _MOST_KNOTS:
        return levels
    scores = normal_scores(levels)
    low, high = scores[[0, -1]].clip(
        *normal_scores(np.array([_OUTERMOST_KNOT, 1 - _OUTERMOST_KNOT]))
    )
    return levels[
        np.unique(np.abs(np.linspace(low, high, _MOST_KNOTS)[:, None] - scores).argmin(1))
    ]


def _best_slopes(knots: Floats, targets: Floats, weights: Floats, predictions: Floats) -> Floats:
    """For each knot, the slope of the line in the prediction that has the least pinball loss.

    None is negative, so the lines keep the prediction's monotonic constraints.
    """
    rows = sample_rows(len(targets), _SLOPE_ROWS)
    unit, shares = binary_scale(np.abs(targets).max()), weights[rows] / weights[rows].sum()
    losses = []
    for slope in _SLOPES:
        residuals = targets[rows] / unit - slope * (predictions[rows] / unit)
        order = np.argsort(residuals)
        residuals, running = residuals[order], np.cumsum(shares[order])
        sums = np.cumsum(residuals * shares[order])
        at = np.searchsorted(running, knots).clip(max=len(rows) - 1)
        losses.append(knots * sums[-1] - sums[at] + residuals[at] * (running[at] - knots))
    # Of equally good slopes, the nearest to 1.
    return _SLOPES[np.argmin(losses * (1 + 1e-3 * np.abs(_SLOPES - 1))[:, None], axis=0)]


def _spread_rules(given: Rules, n_columns: int) -> Rules:
    """The rules of the quantiles' trees.

    Under monotonic constraints, those read neither the constrained columns nor the prediction.
    """
    rules = Rules(max_path_columns=given.max_path_columns)
    groups = given.groups()
    if len(given.direction):
        groups = [own[given.direction[own] == 0] for own in groups or [np.arange(n_columns)]]
    return rules.with_groups([own.tolist() for own in groups])


def _spread_trees(
    backend: LocalBackend, table: Part, rows: Ints, objective: Levels, fold: Fold
) -> Ensemble:
    """Trees for the knots, from a fold of the `table`, which has these `rows` of the back end."""
    n_rows, n_columns = len(fold.train), len(backend.n_levels)
    config = _SPREAD.replace(
        max_leaf_nodes=int(np.clip(n_rows**0.5 / 6, 4, 32)),
        min_samples_leaf=int(np.clip(n_rows // 20, 20, 100)),
    )
    spread = LocalBackend(
        [table.take(fold.train), table.take(fold.held_out)],
        np.pad(backend.n_levels, (0, 1)),
        objective,
        _spread_rules(backend.given_rules, n_columns),
        backend.splitter.take(rows[fold.train]),
        config.max_bins,
        backend.seed,
        backend.n_cores,
    )
    request = Request({}, objective, n_columns + 1, False, True, may_share_trees=True)
    return fit_on_splittable_columns(spread, request, config, time.monotonic()).ensemble


def _mean_of(ensembles: list[Ensemble]) -> Ensemble:
    trees = join_trees(one.trees for one in ensembles)
    trees = trees._replace(
        weight=trees.weight / len(ensembles), round=np.arange(len(trees.round), dtype=np.int32)
    )
    base_score = np.mean([one.base_score for one in ensembles], axis=0)
    return dataclasses.replace(ensembles[0], trees=trees, base_score=base_score)


def _new_levels(backend: LocalBackend, rows: Ints, errors: Floats, count: int) -> Floats:
    """So many amounts by which a later span of time may be off as a whole, beyond those seen.

    The rows of a span share its level, so all their `errors` are only a few draws of that.
    """
    ages = (1 - backend.splitter.progress()[rows]) / _SPAN_SHARE
    spans = np.minimum(np.ceil(ages), _N_SPANS)  # The first may start a little early.
    levels = np.array([np.median(errors[spans == span]) for span in np.unique(spans)])
    if len(levels) < 2:
        return np.zeros(count)
    unit, scores = binary_scale(np.abs(levels).max()), normal_scores(np.arange(0.5, 11) / 11)
    return np.resize(scores / scores.std(), count) * _DOUBT * np.std(levels / unit, ddof=1) * unit


def _target_range(backend: LocalBackend) -> Floats:
    """What quantiles are kept within. A later time or a new exposure may pass the known targets."""
    part, largest = backend.parts[0], np.finfo(np.float64).max
    if backend.is_ordered or part.offset is not None:
        is_signed = part.targets.min() < 0 or (
            part.offset is not None and backend.objective.link != "exp"
        )
        return np.array([-largest if is_signed else 0.0, largest])
    return np.array([part.targets.min(), part.targets.max()])


def fit_quantiles(
    backend: LocalBackend, request: Request, choices: Choices, asked: Floats | None
) -> dict[str, Any]:
    """The records that `predict/intervals.py` reads, for the `asked` levels or else for any.

    `choices` are those of the model that they belong to.
    """
    if backend.n_rows < _FEWEST_ROWS:
        raise ValueError(f"quantiles need at least {_FEWEST_ROWS} rows, not {backend.n_rows}")
    levels = ANY_LEVEL if asked is None else asked
    rows, predictions, folds = _study(backend, request, choices)
    known, knots = backend.parts[0].take(rows), _knots(levels)
    slopes = _best_slopes(knots, known.targets, known.weights, predictions)
    lines = predictions[:, None] * slopes
    table = Part(with_column(known.matrix, predictions), known.targets, known.weights, lines)
    objective = Levels(losses=tuple(map(Quantile, knots)), loss_weights=(1.0,) * len(knots))
    ensembles = [_spread_trees(backend, table, rows, objective, fold) for fold in folds]

    places = np.interp(normal_scores(levels), normal_scores(knots), np.arange(len(knots)))
    misses = []
    for trees, (_, held_out) in zip(ensembles, folds, strict=True):
        own = known.take(held_out)
        found = knot_quantiles(trees, slopes, own.matrix, predictions[held_out], backend.n_cores)
        misses.append(own.targets[:, None] - between(found, places))
    weights = np.concatenate([known.weights[fold.held_out] for fold in folds])
    errors = np.concatenate(misses)
    if backend.is_ordered:
        errors += _new_levels(backend, rows, known.targets - predictions, len(errors))[:, None]
    pairs = zip(errors.T, levels, strict=True)
    return {
        "quantile_trees_": _mean_of(ensembles),
        "quantile_slopes_": slopes,
        "quantile_levels_": levels,
        "quantile_places_": places,
        "quantile_shifts_": np.array([weighted_quantile(m, weights, level) for m, level in pairs]),
        "has_any_level_": asked is None,
        "target_range_": _target_range(backend),
    }
