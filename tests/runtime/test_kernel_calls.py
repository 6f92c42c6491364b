"""What a kernel takes and returns, and how it refuses anything else."""

import pickle
import sys
import threading
from typing import Annotated, NamedTuple

import numpy as np
import pytest

from quickwood.data.cells import cells_of, read_columns
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints, UInt8s, UInt16s, record_type
from quickwood.runtime.builds import CHECKS_BOUNDS
from quickwood.runtime.jit import kernel
from quickwood.runtime.machine import atomic_add, atomic_load
from quickwood.runtime.signatures import declared_signatures

PAIR = record_type(count=np.int32, weight=np.float64)


class Inner(NamedTuple):
    pairs: Annotated[Array, PAIR]
    codes: UInt8s | UInt16s


class Outer(NamedTuple):
    is_on: bool
    inner: Inner
    absent: None
    scale: float


@kernel
def _report(outer: Outer, codes: UInt8s | UInt16s, number: int) -> tuple[int, float, bool]:
    inner = outer.inner
    total = number + len(codes) + inner.codes[1] + inner.pairs[1].count
    return total, outer.scale * inner.pairs[1].weight, not outer.is_on


def outer_of(dtype, is_on=True, scale=2.0):
    pairs = np.array([(0, 0), (100, 0.25)], PAIR)
    return Outer(is_on, Inner(pairs, np.array([0, np.iinfo(dtype).max], dtype)), None, scale)


def test_each_declared_signature_reads_its_own_types():
    assert len(declared_signatures(_report.function)) == 2
    for dtype in [np.uint8, np.uint16] * 2:
        result = _report(outer_of(dtype), np.zeros((2, 3), dtype), -1)
        assert result == (105 + np.iinfo(dtype).max, 0.5, False)
        assert list(map(type, result)) == [int, float, bool]
    with pytest.raises(TypeError, match="_report takes a C-contiguous array of uint"):
        _report(outer_of(np.uint8), np.zeros(1, np.uint16), 0)


def test_numpy_scalars_and_unpickled_arrays_are_the_same_types():
    outer = pickle.loads(pickle.dumps(outer_of(np.uint8, np.False_, np.float32(-1))))
    assert _report(outer, np.zeros(0, np.uint8), np.int16(1)) == (356, -0.25, True)


CELLS, OUT = cells_of(np.arange(6.0).reshape(3, 2)), np.zeros(6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CELLS, 0, 3), "4 arguments, not 3"),
        ((CELLS, 0, 3, OUT.astype(np.float32)), "float64 as `values`, not an array of float32"),
        ((CELLS, 0, 3, OUT.astype(">f8")), "float64 as `values`, not an array of >f8"),
        ((CELLS, 0, 3, np.zeros(12)[::2]), "`values`, not a strided array"),
        ((CELLS, 0, 3, [0.0] * 6), "`values`, not list"),
        ((CELLS, 0.0, 3, OUT), "int as `first_column`, not float 0.0"),
        ((CELLS, 2**63, 3, OUT), "int as `first_column`, not int 9223372036854775808"),
        ((tuple(CELLS), 0, 3, OUT), "Cells as `cells`, not tuple"),
        ((CELLS._replace(is_byte=1), 0, 3, OUT), "bool as `cells.is_byte`, not int"),
        ((CELLS._replace(columns=None), 0, 3, OUT), "`cells.columns`, not NoneType"),
    ],
)
def test_other_types_are_refused_by_name(arguments, message):
    values = np.zeros(6)
    read_columns(CELLS, 0, 3, values)
    assert values.tolist() == [0, 2, 4, 1, 3, 5]
    with pytest.raises(TypeError, match=f"read_columns takes .*{message}"):
        read_columns(*arguments)
    assert not OUT.any()


def test_calls_keep_no_references():
    values = np.zeros(6)
    read_columns(CELLS, 0, 3, values)
    before = [sys.getrefcount(held) for held in (values, CELLS, CELLS.data)]
    for _ in range(100):
        read_columns(CELLS, 0, 3, values)
    assert [sys.getrefcount(held) for held in (values, CELLS, CELLS.data)] == before


def test_a_loose_annotation_is_refused_by_name():
    def loose(values: Floats, places: Ints) -> None: ...

    with pytest.raises(TypeError, match=r"`places` of .*loose reaches a kernel"):
        declared_signatures(loose)


@kernel
def _meet(arrived: Int64s, n_threads: int) -> int:
    atomic_add(arrived, 0, 1)
    for _ in range(10**11):
        if atomic_load(arrived, 0) == n_threads:
            break
    return arrived[0]


def test_a_kernel_releases_the_gil():
    _meet(np.zeros(1, np.int64), 1)
    arrived, seen = np.zeros(1, np.int64), []
    other = threading.Thread(target=lambda: seen.append(_meet(arrived, 2)))
    other.start()
    seen.append(_meet(arrived, 2))
    other.join()
    assert seen == [2, 2]


@pytest.mark.skipif(not CHECKS_BOUNDS, reason="needs QUICKWOOD_CHECK_BOUNDS=1")
def test_an_access_out_of_bounds_names_its_function():
    with pytest.raises(IndexError, match="out of bounds in _read_every"):
        read_columns(CELLS, 0, 30, np.zeros(60))
