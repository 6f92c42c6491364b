"""Runs tasks on the matching partitions of X, y and the weights."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
from dask.core import flatten
from dask.task_spec import DataNode, Task, TaskRef

from quickwood.backends.dask.cluster import Cluster


class Partition(NamedTuple):
    number: int
    X: Any
    y: Any
    weights: Any

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Row numbers in errors count from the start of the partition."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"Partition {self.number}: {error}") from None


def by_rows(collection: Any, name: str) -> Any:
    """The Dask frame, or the Dask array with whole rows in each chunk."""
    if not (dask.is_dask_collection(collection) and hasattr(collection, "ndim")):
        raise TypeError(
            f"{name} must be a Dask frame or array, not a {type(collection).__name__}. "
            "For a table in memory, use the estimator in quickwood itself"
        )
    if isinstance(collection, da.Array) and max(collection.numblocks[1:], default=1) > 1:
        return collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return collection


def _like(collection: Any, X: Any, name: str) -> Any:
    collection = by_rows(collection, name)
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


def _call(function: Callable[..., Any], context: Any, numbers: Sequence[int], *data: Any) -> Any:
    return function(context, *(Partition(n, *data[3 * i :][:3]) for i, n in enumerate(numbers)))


class Partitions:
    """Each pass computes the partitions again, so only a few are in memory at once."""

    def __init__(self, cluster: Cluster, X: Any, y: Any, weights: Any) -> None:
        X = by_rows(X, "X")
        given = [X, _like(y, X, "y")]
        given += [] if weights is None else [_like(weights, X, "sample_weight")]
        self.cluster, self.count = cluster, X.npartitions
        self.has_weights = weights is not None
        # Optimised apart, X and y could come out in different partitions, and be read twice.
        self._graph = {key: task for one in given for key, task in one.__dask_graph__().items()}
        keys = [map(TaskRef, flatten(one.__dask_keys__())) for one in given]
        self._inputs = [(*own, None)[:3] for own in zip(*keys, strict=True)]

    def submit(
        self, function: Callable[..., Any], context: Any, groups: Sequence[Sequence[int]]
    ) -> list[Any]:
        """A future of `function(context, *partitions)` for each group of partition numbers."""
        name = f"quickwood-{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        shared, keys = f"context-{name}", [(name, index) for index in range(len(groups))]
        graph = {**self._graph, shared: DataNode(shared, context)}
        for key, group in zip(keys, groups, strict=True):
            inputs = [reference for number in group for reference in self._inputs[number]]
            graph[key] = Task(key, _call, function, TaskRef(shared), tuple(group), *inputs)
        return self.cluster.client.get(graph, keys, sync=False)
