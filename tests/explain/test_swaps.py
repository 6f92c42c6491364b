import numpy as np
import pytest
from handmade import model_of, random_ensemble, random_rows
from hypothesis import given, strategies as st

from quickwood.explain.importance.swaps import Rewalker
from quickwood.explain.subject import subject_of
from quickwood.predict.leaves import first_leaves
from quickwood.predict.scores import apply, predict

pytestmark = pytest.mark.kernels

KINDS = [
    {},
    {"n_outputs": 3, "link": "softmax"},
    {"combiner": "mean", "width": 3},
    {"combiner": "vote", "width": 3, "output_sizes": (3,)},
]
GROUPS = [np.array([0, 3]), np.array([1])]  # Column 2 is in none.


def rewalked(ensemble, rows, donors, seen=None):
    swapper = Rewalker(subject_of(model_of(ensemble)), rows, donors, GROUPS, seen)
    return map(np.concatenate, zip(*swapper.each_block(lambda _, *both: both), strict=True))


def check_against(predictor, rows, donors, own, swapped):
    np.testing.assert_allclose(own, predictor(rows), atol=1e-12)
    for group, columns in enumerate(GROUPS):
        for repeat, order in enumerate(donors):
            shuffled = rows.copy()
            shuffled[:, columns] = rows[np.ix_(order, columns)]
            np.testing.assert_allclose(swapped[:, group, repeat], predictor(shuffled), atol=1e-12)


@given(
    st.integers(0, 2**32),
    st.sampled_from(KINDS),
    st.sampled_from([1, 9]),
    st.sampled_from([5, 300]),
)
def test_rewalking_equals_predicting_anew(seed, kind, n_repeats, n_rows):
    rng = np.random.default_rng(seed)
    ensemble, rows = random_ensemble(rng, 4, **kind), random_rows(rng, n_rows, 4)
    donors = rng.integers(n_rows, size=(n_repeats, n_rows))
    check_against(lambda x: predict(ensemble, x), rows, donors, *rewalked(ensemble, rows, donors))


@given(st.integers(0, 2**32))
def test_a_tree_leaves_out_the_rows_that_it_saw(seed):
    rng = np.random.default_rng(seed)
    ensemble, rows = random_ensemble(rng, 4, "mean", 2), random_rows(rng, 300, 4)
    donors, seen = rng.integers(300, size=(2, 300)), rng.random((3, 300)) < 0.5
    seen[1] &= ~seen[0]
    trees = ensemble.trees

    def out_of_bag(x):
        values = trees.values[trees.leaf_value[apply(ensemble, x) + first_leaves(ensemble)[:-1]]]
        weights = (~seen.T * trees.weight)[..., None]
        return (values * weights).sum(axis=1) / weights.sum(axis=1)

    bits = np.packbits(seen, axis=1, bitorder="little")
    check_against(out_of_bag, rows, donors, *rewalked(ensemble, rows, donors, bits))
