"""Lookups that are added up from parts of a table, beside those from the whole."""

import numpy as np
import pytest

from quickwood.features.lookup_choice import (
    FOLDS,
    derive_columns,
    statistic_classes,
    statistic_targets,
)
from quickwood.features.lookup_tallies import Tallier, merged, own_values


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_parts_give_the_lookups_and_out_of_fold_values_of_the_whole(n_outputs):
    rng = np.random.default_rng(0)
    codes, folds = rng.integers(14, size=(3000, 2)), rng.integers(FOLDS, size=3000)
    targets = rng.integers(3, size=(14, 14))[tuple(codes.T)] * (rng.random(3000) < 0.8) * 1.0
    matrix, weights = np.where(codes == 0, np.nan, codes), rng.random(3000) + 0.1
    classes = statistic_classes(targets, n_outputs)
    aims = statistic_targets(targets, classes)
    expected, expected_own = derive_columns(
        dict(enumerate(matrix.T)), [1], aims, weights, folds, lambda *_: True, 0, 1
    )
    sources, centres = [(1,), (0, 1)], np.average(aims, axis=1, weights=weights)
    tallier = Tallier(sources, classes, centres, 2.0, weights.max(), 3000)
    parts = np.split(np.arange(3000), [0, 5, 2000])
    tallies = [tallier.tally(matrix[r], targets[r], weights[r], folds[r]) for r in parts]
    learned = tallier.learn(merged(*tallies))
    found = [lookup for one in learned for lookup in one.lookups]
    found_own = own_values(learned, sources, matrix, folds, np.ones(3000, bool))
    for ours, own, theirs, their_own in zip(found, found_own, expected, expected_own, strict=True):
        np.testing.assert_array_equal(ours.keys, theirs.keys)
        scale = np.ptp(theirs.values) / np.ptp(ours.values)  # Trees see only the order.
        np.testing.assert_allclose(ours.values * scale, theirs.values, atol=1e-8)
        np.testing.assert_allclose(own * scale, their_own, atol=1e-8)
