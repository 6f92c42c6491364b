import numpy as np
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import kernel
from quickwood.runtime.sorting import sort_by_high_half
from quickwood.runtime.vectors import load, store


@kernel
def _exp_and_log(values, out):
    size = len(values)
    for i in range(size):
        out[i], out[size + i] = exp(values[i]), log(values[i])
    for i in range(0, size, 4):
        store(out, 2 * size + i, exp(load(values, i, 4)))
        store(out, 3 * size + i, log(load(values, i, 4)))


@kernel
def _sort(items, spare):
    sort_by_high_half(items, spare)


def exp_and_log(values):
    out = np.empty((4, len(values)))
    _exp_and_log(values, out)
    assert_array_equal(out[:2], out[2:])
    return out[:2]


def test_exp_is_within_a_few_ulp_and_saturates():
    values = np.append(np.linspace(-720, 720, 9996), [0, 1e-20, np.inf, -np.inf])
    assert_allclose(exp_and_log(values)[0], np.exp(values.clip(-700, 700)), rtol=1e-15)


def test_log_is_within_a_few_ulp_and_finite_at_zero():
    values = np.hstack([np.logspace(-300, 308, 4998), np.linspace(0.5, 2, 5000), 0, 1])
    assert_allclose(exp_and_log(values)[1], np.log(values.clip(1e-300)), rtol=1e-15)


@given(
    n_items=st.sampled_from([0, 1, 15, 16, 17, 50, 128, 129, 300, 5000]), n_bits=st.integers(0, 31)
)
def test_sorting_is_stable(n_items, n_bits):
    rng = np.random.default_rng(n_bits)
    items = rng.integers(2**n_bits, size=n_items) << 32 | rng.integers(2**32, size=n_items)
    expected = items[np.argsort(items >> 32, kind="stable")]
    _sort(items, np.empty_like(items))
    assert_array_equal(items, expected)
