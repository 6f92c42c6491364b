"""Batch prediction on the GPU for any ensemble, from tables on the host or on the device."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from quickwood.backends.cuda.device import (
    DeviceArray,
    DeviceSpan,
    Gpu,
    allocate,
    copy_to,
    current_gpu,
    download,
    for_each_row,
    gpu_holding,
    upload,
)
from quickwood.backends.cuda.walk import (
    DeviceModel,
    SortedLookups,
    StridedRows,
    read_rows,
    walk_rows,
)
from quickwood.data.schema import Schema
from quickwood.features.deriver import source_pairs
from quickwood.features.lookup import Lookup
from quickwood.features.weighted_sum import WeightedSum
from quickwood.model.ensemble import Ensemble
from quickwood.predict.derived import check_columns
from quickwood.predict.links import class_shares
from quickwood.predict.scores import Predictor
from quickwood.runtime.arrays import Array, Floats, Matrix
from quickwood.runtime.cached import cached_property

_BLOCK_CELLS = 1 << 25


class DeviceMatrix(NamedTuple):
    """A user's array on a GPU."""

    gpu: Gpu
    rows: StridedRows
    shape: tuple[int, int]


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


def _device_matrix(X: Any, codes: SortedLookups) -> DeviceMatrix:
    interface = X.__cuda_array_interface__
    shape, dtype, n_columns = (
        interface["shape"],
        np.dtype(interface["typestr"]),
        len(codes.defaults),
    )
    is_real = dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8
    if tuple(shape[1:]) != (n_columns,) or not is_real:
        raise ValueError(
            f"An array on the GPU must hold real numbers in {n_columns} columns, but "
            f"X has shape {shape} and type {dtype}"
        )
    address = interface["data"][0]
    gpu = gpu_holding(address) if shape[0] else current_gpu()
    with gpu.active():
        array = cuda.as_cuda_array(X)  # It waits for the stream that is writing X.
        if any(offset % dtype.itemsize for offset in (address, *array.strides)):
            raise ValueError("X's cells are not aligned on the GPU: pass a copy of it")
        steps = array.strides[0] // dtype.itemsize, array.strides[1] // dtype.itemsize
        reaches = np.multiply(steps, np.subtract(shape, 1))
        origin, size = -int(reaches[reaches < 0].sum()), int(abs(reaches).sum()) + 1
        decoded = np.zeros(0)
        if dtype == np.float16:
            decoded, dtype = np.arange(1 << 16, dtype=np.uint16).view(dtype), np.dtype(np.uint16)
        values: DeviceArray = DeviceSpan(address - origin * dtype.itemsize, size, dtype, array)
        rows = StridedRows(values, origin, *steps, decoded.astype(np.float64), codes)
        return DeviceMatrix(gpu, upload(rows), shape)


def _rows_from(matrix: Matrix, start: int, stop: int, buffer: DeviceArray) -> StridedRows:
    """These rows on the GPU. Rows from the host are put in `buffer`."""
    if isinstance(matrix, DeviceMatrix):
        return matrix.rows._replace(origin=matrix.rows.origin + start * matrix.rows.row_step)
    block = matrix[start:stop]
    block = block if isinstance(block, np.ndarray) else block.toarray()
    block = block.astype(np.promote_types(block.dtype, np.float32), copy=False)
    is_by_row = block.strides[0] >= block.strides[1]
    row_step, column_step = (block.shape[1], 1) if is_by_row else (1, len(block))
    values = copy_to(buffer, block if is_by_row else block.T)
    no_codes = allocate(0, np.int64), *[allocate(0, np.float64)] * 3
    return StridedRows(values, 0, row_step, column_step, no_codes[1], SortedLookups(*no_codes))


class _DevicePredictor(Predictor):
    """Keeps the trees on each GPU that it has used."""

    @cached_property
    def _models(self) -> dict[Gpu, DeviceModel]:
        return {}

    def _raw_scores(self, model: DeviceModel, matrix: Matrix) -> Floats:
        ensemble, (n_rows, n_columns) = self._ensemble, matrix.shape
        n_sums = 0 if self.combines_leaves else ensemble.n_outputs
        n_listed = ensemble.n_trees if self.combines_leaves else 0
        n_held = ensemble.n_outputs * (ensemble.n_trees if "median" in ensemble.combiner else 1)
        step = max(1, min(n_rows, _BLOCK_CELLS // (self._n_columns + n_held + n_listed)))
        buffer = allocate(0 if isinstance(matrix, DeviceMatrix) else step * n_columns, np.float64)
        cells = allocate(step * self._n_columns, np.float64)
        results = allocate(step * n_sums, np.float64), allocate(step * n_listed, np.int32)
        raw = np.empty((n_rows, ensemble.n_outputs))
        for start in range(0, n_rows, step):
            count = min(step, n_rows - start)
            rows = _rows_from(matrix, start, start + count, buffer)
            sums, value_rows = (one.part(0, one.size // step * count, one.dtype) for one in results)
            for_each_row(read_rows, count, rows, count, n_columns, cells)
            for_each_row(walk_rows, count, model, cells, count, sums, value_rows)
            if self.combines_leaves:
                found = self.combined(download(value_rows).reshape(-1, count).T)
            else:
                found = download(sums).reshape(-1, count).T / self.totals.divisor
            np.add(found, ensemble.base_score, out=raw[start : start + count])
        return raw

    def scores(self, matrix: Matrix, n_jobs: int | None, n_classes: int) -> Floats:
        check_columns(self._ensemble, matrix)
        matrix = matrix.tocsr() if hasattr(matrix, "tocsr") else matrix
        gpu = matrix.gpu if isinstance(matrix, DeviceMatrix) else current_gpu()
        with gpu.active():
            if gpu not in self._models:
                self._models[gpu] = _device_model(self._ensemble, self.values)
            raw = self._raw_scores(self._models[gpu], matrix)
        return class_shares(self._ensemble.link, raw) if n_classes else raw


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
        featured = {source for feature in self.features for source in feature.sources}
        for number, column in enumerate(self.columns):
            is_text = any(isinstance(level, str) for level in column.levels)
            if is_text or column.kind == "date" or number in featured:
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
        return _device_matrix(X, self._codes)
