"""Reads Arrow's columns, which pandas also keeps its text in."""

import contextlib
import graphlib
import itertools
from typing import Any

from quickwood.data.codes import LEVELS_A_ROW, Codes
from quickwood.data.values import Values, array_values, boolean_values, object_values
from quickwood.runtime.arrays import Array


def arrow_codes(column: Any, codes: Codes) -> Array | None:
    import pyarrow as pa
    import pyarrow.compute as pc

    is_short = len(column) * LEVELS_A_ROW < len(codes)
    if is_short or column.type not in (pa.string(), pa.large_string()):
        return None
    found = pc.index_in(column, codes.for_arrow.cast(column.type))
    return found.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)


def arrow_values(column: Any) -> Values:
    import pyarrow as pa

    kind, types = column.type, pa.types
    if kind in (pa.string(), pa.large_string()) or types.is_dictionary(kind):
        import pyarrow.compute as pc

        # Arrow's own pool would keep megabytes for each thread, which NumPy cannot reuse.
        pool = pa.system_memory_pool()
        coded = pc.dictionary_encode(column, memory_pool=pool)
        if isinstance(coded, pa.ChunkedArray):
            coded = coded.chunk(0) if coded.num_chunks == 1 else _joined_chunks(coded, pool)
        codes = coded.indices.cast(pa.int32())
        if codes.null_count:
            codes = pc.coalesce(
                codes, pa.scalar(-1, pa.int32(), memory_pool=pool), memory_pool=pool
            )
        levels = coded.dictionary.to_numpy(zero_copy_only=False)
        return Values("ordered" if coded.type.ordered else "category", codes.to_numpy(), levels)
    if types.is_boolean(kind):
        return boolean_values(column.cast(pa.int8()).fill_null(-1).to_numpy())
    if types.is_primitive(kind) and not types.is_null(kind):
        return array_values(column.to_numpy(zero_copy_only=False))
    return object_values(column.to_pylist())


def _joined_chunks(coded: Any, pool: Any) -> Any:
    """One dictionary array from chunks that may each have a dictionary of their own."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Together they may have more levels than one chunk's type of index can number.
    wide = pa.dictionary(pa.int32(), coded.type.value_type)
    joined = pa.concat_arrays([chunk.cast(wide) for chunk in coded.chunks], pool)
    if not coded.type.ordered:
        return joined
    orders = {tuple(chunk.dictionary.to_pylist()) for chunk in coded.chunks}
    levels = pa.array(_one_order(orders), coded.type.value_type)
    codes = pc.index_in(joined.dictionary, levels).take(joined.indices)
    return pa.DictionaryArray.from_arrays(codes, levels, ordered=True)


def _one_order(orders: set[tuple[Any, ...]]) -> list[Any]:
    """The only order of all the levels that agrees with each of these orders of some."""
    neighbours = {pair for order in orders for pair in itertools.pairwise(order)}
    sorter = graphlib.TopologicalSorter({level: [] for order in orders for level in order})
    for lower, higher in neighbours:
        sorter.add(higher, lower)
    with contextlib.suppress(graphlib.CycleError):
        levels = list(sorter.static_order())
        if neighbours.issuperset(itertools.pairwise(levels)):
            return levels
    raise ValueError(
        "it is ordered, but its chunks do not settle one order of their categories; "
        "give them all the same dictionary"
    )
