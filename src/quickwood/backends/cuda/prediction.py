"""Batch prediction on the GPU for any ensemble, from tables on the host or on the device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from quickwood.backends.cuda.device import (
    DeviceArray,
    DeviceKernel,
    allocate,
    blocks_for,
    download,
    upload,
)
from quickwood.backends.cuda.walk import DeviceModel, SortedLookups, look_up, walk_row
from quickwood.data.schema import Schema
from quickwood.features.deriver import source_pairs
from quickwood.features.lookup import Lookup
from quickwood.features.weighted_sum import WeightedSum
from quickwood.model.ensemble import Ensemble
from quickwood.predict.derived import check_columns
from quickwood.predict.links import class_shares
from quickwood.predict.scores import Predictor
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix
from quickwood.runtime.cached import cached_property

_BLOCK_CELLS = 1 << 25


class DeviceMatrix(NamedTuple):
    """A user's array on the device, with each column's codes: none for a column of numbers."""

    array: DeviceArray
    codes: SortedLookups

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape


@DeviceKernel
def read_rows(
    array: DeviceArray, first: int, n_rows: int, codes: SortedLookups, cells: Floats
) -> None:
    row = cuda.grid(1)
    if row < n_rows:
        for column in range(array.shape[1]):
            value: Any = np.float64(array[first + row, column])
            if len(codes.defaults) > 0 and codes.defaults[column] != 0:
                value = look_up(codes, column, value)
            cells[column * n_rows + row] = value


@DeviceKernel
def walk_rows(
    model: DeviceModel, cells: Floats, n_rows: int, sums: Floats, value_rows: Ints
) -> None:
    if cuda.grid(1) < n_rows:
        walk_row(model, cells, n_rows, cuda.grid(1), sums, value_rows)


def _lookups(tables: Sequence[tuple[Any, Any, float]], dtype: type) -> SortedLookups:
    """From each one's ascending keys, values and default."""
    keys, values, defaults = zip(*tables, strict=True) if tables else ((), (), ())
    return SortedLookups(
        np.cumsum([0, *map(len, keys)], dtype=np.int64),
        np.concatenate([np.zeros(0, dtype), *keys], dtype=dtype),
        np.concatenate([np.zeros(0), *values]),
        np.array(defaults, np.float64),
    )


def _device_model(ensemble: Ensemble, values: Floats) -> DeviceModel:
    derived = ensemble.derived
    if others := [one.kind for one in derived if not isinstance(one, Lookup | WeightedSum)]:
        raise ValueError(f"The GPU cannot compute derived columns of the kind {others[0]!r}")
    is_sum = np.array([isinstance(one, WeightedSum) for one in derived], np.uint8)
    factors = np.array([one.factor if isinstance(one, WeightedSum) else 0.0 for one in derived])
    no_table = np.zeros(0, np.int64), np.zeros(0), 0.0
    tables = [(d.keys, d.values, d.default) if isinstance(d, Lookup) else no_table for d in derived]
    none: Array = np.zeros(0)
    trees = ensemble.trees._replace(
        values=values, gain=none, leaf_weight=none, leaf_rows=none, leaf_impurity=none
    )
    features = source_pairs(derived), is_sum, factors, _lookups(tables, np.int64)
    width = ensemble.trees.values.shape[1]
    return upload(DeviceModel(trees, width, values.shape[1], ensemble.n_columns, *features))


def _on_device(matrix: Matrix, start: int, stop: int) -> tuple[DeviceMatrix, int]:
    """A table that has these rows, and where they start in it."""
    if isinstance(matrix, DeviceMatrix):
        return matrix, start
    block = matrix[start:stop]
    block = block if isinstance(block, np.ndarray) else block.toarray()
    block = np.ascontiguousarray(block, np.promote_types(block.dtype, np.float32))
    array = allocate(block.shape, block.dtype)
    array.copy_to_device(block)
    return DeviceMatrix(array, upload(_lookups([], np.float64))), 0


class _DevicePredictor(Predictor):
    """Keeps the trees on the GPU between calls."""

    @cached_property
    def _model(self) -> DeviceModel:
        return _device_model(self._ensemble, self.values)

    def _block_sums(self, matrix: Matrix, start: int, stop: int) -> Array:
        ensemble, n_rows = self._ensemble, stop - start
        lists_leaves = self.combines_leaves
        (array, codes), first = _on_device(matrix, start, stop)
        cells = allocate(n_rows * self._n_columns, np.float64)
        sums = allocate(0 if lists_leaves else n_rows * ensemble.n_outputs, np.float64)
        value_rows = allocate(n_rows * ensemble.n_trees * lists_leaves, np.int32)
        read_rows(blocks_for(n_rows), array, first, n_rows, codes, cells)
        walk_rows(blocks_for(n_rows), self._model, cells, n_rows, sums, value_rows)
        if lists_leaves:
            return self.combined(download(value_rows).reshape(-1, n_rows).T)
        return download(sums).reshape(-1, n_rows).T / self.totals.divisor

    def scores(self, matrix: Matrix, n_jobs: int | None, n_classes: int) -> Floats:
        ensemble, n_rows = self._ensemble, matrix.shape[0]
        check_columns(ensemble, matrix)
        matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
        n_held = ensemble.n_trees if ensemble.combiner.endswith("median") else 1
        n_listed = ensemble.n_trees if ensemble.trees.is_sparse else 0
        step = max(1, _BLOCK_CELLS // (self._n_columns + ensemble.n_outputs * n_held + n_listed))
        raw = np.empty((n_rows, ensemble.n_outputs))
        for start in range(0, n_rows, step):
            stop = min(start + step, n_rows)
            raw[start:stop] = self._block_sums(matrix, start, stop) + ensemble.base_score
        return class_shares(ensemble.link, raw) if n_classes else raw


class DeviceEnsemble(Ensemble):
    """An ensemble that predicts on the GPU."""

    @classmethod
    def of(cls, ensemble: Ensemble) -> "DeviceEnsemble":
        fields = [field.name for field in dataclasses.fields(ensemble) if field.init]
        return cls(**{name: getattr(ensemble, name) for name in fields})

    def layout(self, build: Callable[[Ensemble], Any]) -> Any:
        return super().layout(_DevicePredictor if build is Predictor else build)


class DeviceSchema(Schema):
    """A schema that also takes arrays that are on the GPU."""

    @cached_property
    def _codes(self) -> SortedLookups:
        """A default of NaN marks a column of levels, and 0 one of numbers."""
        for column in self.columns:
            if column.kind == "date" or any(isinstance(level, str) for level in column.levels):
                raise ValueError(
                    f"Column {column.name!r} was fitted on text or dates, which an array on the "
                    "GPU cannot hold: pass the table from the host"
                )
        levels = [np.array(column.levels, np.float64) for column in self.columns]
        tables = [
            (np.sort(own), np.argsort(own), np.nan if column.is_coded else 0.0)
            for own, column in zip(levels, self.columns, strict=True)
        ]
        return _lookups(tables, np.float64)

    def encode(self, X: Any, n_jobs: int | None = None) -> Matrix:
        if not hasattr(X, "__cuda_array_interface__"):
            return super().encode(X, n_jobs)
        array = cuda.as_cuda_array(X)
        if array.shape[1:] != (len(self.columns),) or array.dtype.kind not in "biuf":
            raise ValueError(
                f"An array on the GPU must hold real numbers in {len(self.columns)} columns, but "
                f"X has shape {array.shape} and type {array.dtype}"
            )
        return DeviceMatrix(array, upload(self._codes))
