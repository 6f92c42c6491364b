"""Runs tasks on the matching partitions of X, y and the other arguments of `fit`."""

import contextlib
import copy
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.core import flatten
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Future

from quickwood.backends.dask.cluster import Cluster
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable
from quickwood.runtime.arrays import Floats, Ints


class Partition(NamedTuple):
    number: int
    X: Any
    y: Any
    weights: Any
    offset: Any
    groups: Any
    # If the table has copies: for each row, the number of its original, and its weight with that
    # of its copies, which is 0 for a copy.
    copies: tuple[Ints, Floats] | None

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Row numbers in errors count from the start of the partition."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Partition {self.number}: {error}") from None


def group_numbers(partition: Partition, table: TrainingTable) -> Ints | None:
    """For each row of its `table`, a number below 2**52 that all partitions give to its group."""
    if partition.groups is None:
        return None
    refuse_reordered(X=partition.X, groups=partition.groups)
    if (groups := np.asarray(partition.groups)).shape != (table.n_given_rows,):
        raise ValueError(f"groups must have one value for each of {table.n_given_rows} rows")
    # A gap makes floats of one partition's integers.
    groups = groups.astype(np.float64) if groups.dtype.kind in "biuf" else groups.astype(object)
    return (pd.util.hash_array(groups[table.given_rows]) >> np.uint64(12)).astype(np.int64)


def in_whole_rows(collection: Any, name: str) -> Any:
    """The Dask frame, or the Dask array with whole rows in each chunk."""
    if not (dask.is_dask_collection(collection) and hasattr(collection, "ndim")):
        raise TypeError(
            f"{name} must be a Dask frame or array, not a {type(collection).__name__}. "
            "For a table in memory, use the estimator in quickwood itself"
        )
    if isinstance(collection, da.Array) and max(collection.numblocks[1:], default=1) > 1:
        return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection


def partitioned_like(collection: Any, X: Any, name: str) -> Any:
    collection = in_whole_rows(collection, name)
    are_arrays = isinstance(X, da.Array) and isinstance(collection, da.Array)
    if are_arrays and X.shape[0] >= 0 and collection.shape[0] >= 0:  # An unknown length is NaN.
        if len(X) != len(collection):
            raise ValueError(f"X has {len(X):,} rows, but {name} has {len(collection):,}")
        return collection.rechunk({0: X.chunks[0]})
    if collection.npartitions != X.npartitions:
        raise ValueError(
            f"X has {X.npartitions} partitions, but {name} has {collection.npartitions}; "
            "take them from one frame, or partition them alike"
        )
    return collection


def _call(function: Callable[..., Any], context: Any, *fields: Any) -> Any:
    size = len(Partition._fields)
    return function(context, *(Partition(*fields[i:][:size]) for i in range(0, len(fields), size)))


class Partitions:
    """Each pass computes the partitions again, so only a few are in memory at once."""

    def __init__(
        self, cluster: Cluster, X: Any, y: Any, weights: Any, offset: Any = None, groups: Any = None
    ) -> None:
        X = in_whole_rows(X, "X")
        self.cluster, self.count = cluster, X.npartitions
        self.has_weights, self.has_groups = weights is not None, groups is not None
        # Optimised apart, X and y could come out in different partitions, and be read twice.
        self._graph: dict[Any, Any] = {}
        self._inputs: dict[str, list[Any]] = {}  # By argument and partition.
        self._copies: dict[int, Future] = {}
        given = {"X": X, "y": y, "sample_weight": weights, "offset": offset, "groups": groups}
        for name, value in given.items():
            if name != "y" and (value is None or (name == "offset" and np.isscalar(value))):
                self._inputs[name] = [value] * self.count
            else:
                collection = partitioned_like(value, X, name)
                self._graph.update(collection.__dask_graph__())
                self._inputs[name] = list(map(TaskRef, flatten(collection.__dask_keys__())))

    def with_copies(self, futures: dict[int, Future]) -> Self:
        """The same partitions, with these futures as each one's `Partition.copies`."""
        changed = copy.copy(self)
        changed._copies = futures
        return changed

    def submit(
        self, function: Callable[..., Any], context: Any, groups: Sequence[Sequence[int]]
    ) -> list[Any]:
        """A future of `function(context, *partitions)` for each group of partition numbers.

        The `context` may be a future.
        """
        name = f"quickwood-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        graph, keys = dict(self._graph), [(name, index) for index in range(len(groups))]

        def refer(future: Future) -> TaskRef:
            graph[future.key] = future
            return TaskRef(future.key)

        def fields(number: int) -> list[Any]:
            copies = refer(self._copies[number]) if number in self._copies else None
            return [number, *(own[number] for own in self._inputs.values()), copies]

        if isinstance(context, Future):
            shared = refer(context)
        else:
            shared = TaskRef(f"context-{name}")
            graph[shared.key] = DataNode(shared.key, context)
        for key, group in zip(keys, groups, strict=True):
            inputs = [field for number in group for field in fields(number)]
            graph[key] = Task(key, _call, function, shared, *inputs)
        return self.cluster.client.get(graph, keys, sync=False)
