"""Importances that are read off the trees, with no data."""

import numpy as np

from quickwood.explain.subject import Subject, by_source, by_user_column
from quickwood.model.ensemble import Ensemble
from quickwood.model.nodes import split_gains
from quickwood.model.trees import CHAINED
from quickwood.runtime.arrays import Floats


def _by_column(ensemble: Ensemble, amounts: Floats) -> Floats:
    n_columns = ensemble.n_columns + len(ensemble.derived)
    totals = np.bincount(ensemble.trees.column, amounts, n_columns).astype(np.float64)
    return by_source(ensemble, totals)


def impurity_importances(ensemble: Ensemble) -> Floats:
    """Each column's share of the gain. They add up to 1, unless no tree has a split.

    As in scikit-learn, a booster's gains are added as they are, and other trees count by their
    weights however much they gain.
    """
    trees, gains = ensemble.trees, split_gains(ensemble)
    if ensemble.combiner != "sum":
        tree_of = np.repeat(np.arange(ensemble.n_trees), np.diff(trees.split_start))
        totals = np.bincount(tree_of, gains, ensemble.n_trees)
        gains = gains * (trees.weight / np.where(totals > 0, totals, 1))[tree_of]
    importances = _by_column(ensemble, gains)
    return importances / total if (total := importances.sum()) > 0 else importances


def split_counts(ensemble: Ensemble) -> Floats:
    """How many splits use each column. A multiway node counts once."""
    return _by_column(ensemble, (ensemble.trees.flags & CHAINED == 0).astype(np.float64))


def column_gains(subject: Subject) -> Floats:
    """`impurity_importances` for the user's own columns."""
    return by_user_column(subject.schema, subject.ensemble.layout(impurity_importances).copy())
