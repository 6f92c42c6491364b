"""The fit of members on bags, for forests and bagging: warm starts and out-of-bag estimates.

A model's records get `bags_`, with `bag_originals_` and `bag_chances_` where the table has copies
or weights, from which each member's sample is drawn again; `kept_rows_`, if zero-weight rows were
dropped; `monotonic_signs_`, if constrained; and the out-of-bag results.
"""

import warnings
import zlib
from typing import Any

import numpy as np

from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.tree_parameters import count_of
from quickwood.grow.bags import Bags
from quickwood.grow.forest import as_ensemble, grow_forest
from quickwood.grow.out_of_bag import OutOfBag, out_of_bag
from quickwood.grow.quantile_forest import QuantileForest
from quickwood.model.ensemble import Combiner, Ensemble
from quickwood.model.fitted import FittedModel
from quickwood.model.outputs import class_labels, class_numbers, squeezed
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count


def row_bags(estimator: Any, table: TrainingTable) -> Bags:
    """The bags that the estimator's parameters ask for, with every column in each."""
    n_rows, n_columns, wanted = len(table.weights), table.schema.width, estimator.max_samples
    n_drawn = n_rows if wanted is None else count_of(wanted, n_rows)
    check_limit(n_drawn, MAX_ROWS, "rows in a bag")
    if estimator.oob_score and not estimator.bootstrap:
        raise ValueError("Out of bag estimation only available if bootstrap=True")
    if n_drawn > n_rows and not estimator.bootstrap:
        raise ValueError(f"max_samples must be at most the {n_rows} rows if bootstrap=False")
    return Bags(n_rows, n_drawn, bool(estimator.bootstrap), n_columns, n_columns)


def new_seeds(estimator: Any) -> list[int]:
    """A seed for each member that has yet to be fitted."""
    n_fitted = len(estimator) if estimator._earlier_model() else 0
    if estimator.n_estimators < n_fitted:
        raise ValueError(
            f"n_estimators={estimator.n_estimators} must be larger or equal to "
            f"len(estimators_)={n_fitted} when warm_start==True"
        )
    if estimator.n_estimators == n_fitted:
        message = "Warm-start fitting without increasing n_estimators does not fit new trees."
        warnings.warn(message, stacklevel=4)
    return draw_seeds(estimator.random_state, estimator.n_estimators)[n_fitted:]


def bag_records(estimator: Any, table: TrainingTable, bags: Bags) -> dict[str, Any]:
    """What the bags are drawn again from; nothing if a warm start has changed them."""
    checksum = zlib.crc32(table.targets[:: bags.n_rows // 4096 + 1].tobytes())
    described = {"sizes": bags.sizes, "target_checksum": checksum}
    arrays = {"bag_originals_": bags.originals, "bag_chances_": bags.chances}
    if (earlier := estimator._earlier_model()) and not (
        earlier.records.get("bags_") == described
        and all(
            np.array_equal(earlier.records.get(name, ()), () if new is None else new)
            for name, new in arrays.items()
        )
    ):
        if estimator.oob_score or estimator._parameter("quantiles"):
            raise ValueError(
                "A warm start with oob_score or quantiles needs the same rows, weights and "
                "sampling as the earlier fits"
            )
        return {}
    records = {"bags_": described, "kept_rows_": table.kept, **arrays}
    return {name: value for name, value in records.items() if value is not None}


def _constraint_records(signs: Ints | None, earlier: FittedModel | None) -> dict[str, Any]:
    if signs is None:
        return {}
    if earlier and (signs * (signs - earlier.records.get("monotonic_signs_", 0))).any():
        raise ValueError(
            "A warm start cannot add to monotonic_cst, as the earlier trees may not obey it"
        )
    return {"monotonic_signs_": signs}


def grow(
    estimator: Any, X: Any, y: Any, sample_weight: Any, combiner: Combiner, **options: Any
) -> tuple[TrainingTable, Ensemble, dict[str, Any]]:
    """The training table, the trees and the records. `options` go to `training_table`."""
    tree, seeds, n_jobs = estimator._tree(), new_seeds(estimator), estimator.n_jobs
    if earlier := estimator._earlier_model():
        options.update(schema=earlier.schema, classes=earlier.classes)
    # Text features would tie later fits to these very rows.
    reads_text = not estimator.warm_start
    table = tree._read_table(X, y, sample_weight, reads_text, n_jobs=n_jobs, **options)
    bags = estimator._bags(table).with_copies(table.matrix, table.targets)
    bags = bags.with_weights(table.weights)
    records = bag_records(estimator, table, bags)
    splitter = "cells" if tree.splitter == "best" else "random"
    rules = tree._rules(table, splitter, bags.n_drawn_columns)
    records |= _constraint_records(rules.monotonic, earlier)
    kind = rules.criterion, sum(table.output_sizes) or table.targets.shape[1]
    if earlier and (earlier.ensemble.criterion, earlier.ensemble.n_outputs) != kind:
        raise ValueError("A warm start cannot change the criterion or the number of targets")
    with progress_bar("Growing trees", len(seeds), estimator.verbose) as advance:
        trees = grow_forest(
            table,
            rules,
            bags,
            seeds,
            n_threads=thread_count(n_jobs),
            advance=advance,
            balanced=tree._parameter("class_weight") == "balanced_subsample",
            earlier=earlier.ensemble.trees if earlier else None,
        )
    ensemble = as_ensemble(trees, table, rules, combiner)
    if estimator.oob_score:
        found = out_of_bag(ensemble, table, bags, n_jobs)
        records |= out_of_bag_records(table, found, estimator.oob_score)
    if estimator._parameter("quantiles"):
        records |= QuantileForest(ensemble, table, rules, bags, n_jobs).state()
    return table, ensemble, records


def over_given_rows(table: TrainingTable, predicted: Floats) -> Floats:
    """The predictions, with NaN for the rows that the table dropped."""
    if table.kept is None:
        return predicted
    spread = np.full((table.n_given_rows, predicted.shape[1]), np.nan)
    spread[table.kept] = predicted
    return spread


def out_of_bag_records(table: TrainingTable, found: OutOfBag, metric: Any) -> dict[str, Any]:
    """The out-of-bag attributes, laid out as in scikit-learn over the rows given to `fit`."""
    predicted, score = found.predictions, found.scores[-1]
    if callable(metric) and not np.isnan(score):
        score = metric(*_scored_pair(table, predicted))
    predicted = over_given_rows(table, predicted)
    records = {"oob_score_": float(score), "oob_scores_": found.scores}
    if not table.classes:
        return records | {"oob_prediction_": squeezed(predicted)}
    sizes = np.array(table.output_sizes)
    if len(sizes) > 1:
        padded = np.zeros((len(predicted), len(sizes), sizes.max()))
        padded[:, np.arange(sizes.max()) < sizes[:, None]] = predicted
        predicted = padded.transpose(0, 2, 1)
    return records | {"oob_decision_function_": predicted, "oob_brier_scores_": found.brier_scores}


def _scored_pair(table: TrainingTable, predicted: Floats) -> tuple[Any, Any]:
    """The true and predicted targets of the rows that have a prediction, for a user's metric."""
    scored = ~np.isnan(predicted[:, 0])
    truth, predicted = table.targets[scored], predicted[scored]
    if not table.classes:
        return squeezed(truth), squeezed(predicted)
    chosen = class_numbers(predicted, table.output_sizes)
    return class_labels(truth, table.classes), class_labels(chosen, table.classes)
