"""An ensemble as part of a model file, and the checks that make it safe to give to kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import numpy as np

from quickwood.features.feature import CellFeature
from quickwood.model.ensemble import (
    Combiner,
    Ensemble,
    Link,
    OffsetColumn,
)
from quickwood.model.entries import entries_of
from quickwood.model.files.arrays import pack_array, pack_shapes, unpack_array, unpack_shapes
from quickwood.model.files.container import require
from quickwood.model.files.features import check_sources, pack_feature, unpack_feature
from quickwood.model.trees import (
    CATEGORICAL,
    CHAINED,
    ENTRY_FIELDS,
    FIELD_TYPES,
    MISSING_LEFT,
    Trees,
)
from quickwood.runtime.arrays import Array, Ints
from quickwood.runtime.threads import run_tasks, thread_count

_CRITERIA = ("gini", "entropy", "squared_error", "absolute_error", "poisson", "loss")
_SETTINGS = ("n_columns", "combiner", "link", "criterion")
_LATER_SETTINGS = ("needs_offset", "offset_replaces_base", "margin_unit")  # From version 3.
_PLAIN_FIELDS = [
    name for name in FIELD_TYPES if name not in ("split_start", "children", "leaf_value")
]
_THREADED_SPLITS = 50_000
_LARGEST = float(np.finfo(np.float64).max)


def pack_ensemble(ensemble: Ensemble) -> dict[str, Any]:
    trees = ensemble.trees
    shares_values = not np.array_equal(trees.leaf_value, np.arange(trees.n_value_rows))
    return {
        **{name: getattr(ensemble, name) for name in _SETTINGS},
        "n_columns": int(ensemble.n_columns),
        "base_score": pack_array(ensemble.base_score),
        "output_sizes": [int(size) for size in ensemble.output_sizes],
        "derived": [pack_feature(feature) for feature in ensemble.derived],
        "offset_columns": [source._asdict() for source in ensemble.offset_columns],
        **{name: getattr(ensemble, name) for name in _LATER_SETTINGS},
        "shapes": pack_shapes(trees),
        "width": trees.values.shape[1],
        "leaf_value": pack_array(trees.leaf_value) if shares_values else None,
        **{name: pack_array(getattr(trees, name)) for name in _PLAIN_FIELDS},
    }


def unpack_ensemble(packed: dict[str, Any]) -> Ensemble:
    """The ensemble, which is not fit for use until it has passed `check_ensemble`."""
    packed = dict.fromkeys(ENTRY_FIELDS, np.zeros(0, np.uint8)) | packed  # New in version 3.
    n_trees = len(unpack_array(packed["weight"], np.float64))
    n_splits = len(unpack_array(packed["flags"], np.uint8))
    jobs: list[Callable[[], Any]] = [partial(unpack_shapes, packed["shapes"], n_trees, n_splits)]
    jobs += [partial(unpack_array, packed[name], FIELD_TYPES[name]) for name in _PLAIN_FIELDS]
    n_threads = thread_count() if n_splits > _THREADED_SPLITS else 1
    shapes, *arrays = run_tasks(lambda job, _: jobs[job](), len(jobs), n_threads)
    fields = dict(zip(_PLAIN_FIELDS, arrays, strict=True))
    fields["split_start"], fields["children"] = shapes
    fields["values"] = fields["values"].reshape(-1, packed["width"])
    if packed["leaf_value"] is None:
        fields["leaf_value"] = np.arange(n_splits + n_trees, dtype=np.int32)
    else:
        fields["leaf_value"] = unpack_array(packed["leaf_value"], np.int32)
    derived = [unpack_feature(one, CellFeature) for one in packed["derived"]]  # type: ignore[type-abstract]
    counts = [packed["n_columns"], *packed["output_sizes"]]
    require(all(type(count) is int for count in counts), "a count is not a whole number")
    return Ensemble(
        Trees(**fields),
        **{name: packed[name] for name in _SETTINGS},
        base_score=unpack_array(packed["base_score"], np.float64),
        output_sizes=tuple(packed["output_sizes"]),
        derived=tuple(derived),
        offset_columns=tuple(OffsetColumn(**one) for one in packed.get("offset_columns", [])),
        **{name: packed[name] for name in _LATER_SETTINGS if name in packed},
    )


def within(array: Array, lowest: float = -_LARGEST, highest: float = _LARGEST) -> bool:
    """Whether every value lies in the closed range, which NaN never does."""
    return array.size == 0 or bool(lowest <= array.min().item() and array.max().item() <= highest)


def _check_lengths(trees: Trees) -> None:
    n_trees, n_splits = len(trees.weight), len(trees.column)
    n_leaves = n_splits + n_trees
    lengths = {
        **dict.fromkeys(["output", "round", "seed"], (n_trees,)),
        **dict.fromkeys(["threshold", "flags"], (n_splits,)),
        **dict.fromkeys(["leaf_value", "leaf_weight", "leaf_rows"], (n_leaves,)),
        "gain": (0, n_splits),
        "leaf_impurity": (0, n_leaves),
    }
    for name, allowed in lengths.items():
        require(len(getattr(trees, name)) in allowed, f"the array {name} has the wrong length")


def _check_outputs(ensemble: Ensemble) -> None:
    trees, n_outputs, sizes = ensemble.trees, ensemble.n_outputs, ensemble.output_sizes
    width = trees.values.shape[1]
    require(ensemble.combiner in get_args(Combiner), "the combiner is unknown")
    require(ensemble.link in get_args(Link), "the link is unknown")
    require(ensemble.criterion in _CRITERIA, "the criterion is unknown")
    require(
        1 <= width <= n_outputs and within(trees.output, 0, n_outputs - width),
        "a tree's values lie outside the model's outputs",
    )
    require(
        sum(sizes) == n_outputs and min(sizes) > 0 if sizes else ensemble.combiner != "vote",
        "the numbers of classes do not match the outputs",
    )
    if ensemble.combiner != "sum":
        require(width == n_outputs, "only a sum may have trees narrower than the model")
        require(within(trees.weight, 0) and trees.weight.any(), "the trees have no weight")
    require(
        within(trees.round, 0) and (trees.round[1:] >= trees.round[:-1]).all(),
        "the rounds are out of order",
    )
    require(within(trees.leaf_value, 0, trees.n_value_rows - 1), "a leaf's value is out of range")
    require(
        within(trees.values) and within(trees.weight) and within(ensemble.base_score),
        "a value or a weight is not finite",
    )
    require(within(trees.leaf_weight, 0) and within(trees.leaf_rows, 0), "a cover is negative")


def _check_entries(ensemble: Ensemble) -> None:
    trees = ensemble.trees
    require(
        within(trees.entry_count, 0)
        and trees.entry_count.sum(dtype=np.int64)
        == len(trees.entry_output)
        == len(trees.entry_value),
        "the leaves' entries do not match their counts",
    )
    if not trees.is_sparse:
        return
    require(
        len(trees.values) == 0
        and ensemble.combiner in ("mean", "vote")
        and max(ensemble.output_sizes, default=0) > 2,
        "only the shares of many classes may be sparse",
    )
    places = entries_of(trees).row * ensemble.n_outputs + trees.entry_output
    require(
        within(trees.entry_output, 0, ensemble.n_outputs - 1)
        and (places[1:] > places[:-1]).all()
        and within(trees.entry_value, 0, 1),
        "a leaf's entry is out of range or out of order",
    )


def _check_category_splits(trees: Trees, n_levels: Ints) -> None:
    starts, codes = trees.set_start, trees.set_codes
    require(
        len(starts)
        and (starts[0], starts[-1]) == (0, len(codes))
        and (starts[1:] >= starts[:-1]).all(),
        "the category sets overlap",
    )
    descents = np.flatnonzero(codes[1:] <= codes[:-1]) + 1
    require(within(codes, 0) and np.isin(descents, starts).all(), "a category set is out of order")
    splits = np.flatnonzero(trees.flags > MISSING_LEFT)
    flags, sets, columns = trees.flags[splits], trees.threshold[splits], trees.column[splits]
    allowed = [CATEGORICAL, CATEGORICAL | MISSING_LEFT, CATEGORICAL | CHAINED]
    require(np.isin(flags, allowed).all(), "a split has unknown flags")
    require(
        within(sets, 0, len(starts) - 2) and (sets == np.floor(sets)).all(),
        "a split's category set does not exist",
    )
    low, high = starts[sets.astype(np.int64)], starts[sets.astype(np.int64) + 1]
    require((high - low).sum() <= len(codes), "splits share a category set")
    highest_code = np.where(high > low, np.pad(codes, (0, 1))[high - 1], 0)
    require((highest_code < n_levels[columns]).all(), "a split names a level that its column lacks")
    chained = splits[flags & CHAINED != 0]
    if len(chained):
        tree_start = trees.split_start[np.searchsorted(trees.split_start, splits, "right") - 1]
        right = np.where(flags & MISSING_LEFT, -1, trees.children[splits, 1])
        following = (tree_start + right)[right >= 0]
        following = following[trees.column[following] == columns[right >= 0]]
        require(np.isin(chained, following).all(), "a multiway split is broken")


def _check_offsets(ensemble: Ensemble, n_levels: Ints) -> None:
    require(
        type(ensemble.needs_offset) is type(ensemble.offset_replaces_base) is bool,
        "a setting of the offset is neither true nor false",
    )
    require(0 < abs(ensemble.margin_unit) <= _LARGEST, "the unit of the raw score is 0 or huge")
    require(not ensemble.has_offsets or ensemble.combiner == "sum", "only a sum has offsets")
    for source in ensemble.offset_columns:
        column, output, is_exposure, mean = source
        require(
            tuple(map(type, source)) == (int, int, bool, float)
            and 0 <= column < len(n_levels)
            and not n_levels[column]
            and 0 <= output < ensemble.n_outputs
            and abs(mean) <= _LARGEST,
            "an offset is not a number column added to one of the outputs",
        )
        require(ensemble.link == "exp" or not is_exposure, "an exposure needs the log link")


def check_ensemble(ensemble: Ensemble, n_levels: Ints) -> None:
    """Raise a ValueError unless every index is in range, given each column's number of levels."""
    trees = ensemble.trees
    require(ensemble.n_columns == len(n_levels) > 0, "the columns do not match the trees")
    _check_lengths(trees)
    _check_outputs(ensemble)
    _check_entries(ensemble)
    _check_offsets(ensemble, n_levels)
    for feature in ensemble.derived:
        check_sources(feature, len(n_levels))
        if problem := feature.problem(n_levels):
            raise ValueError(problem)
    n_levels = np.append(n_levels, np.zeros(len(ensemble.derived), np.int32))
    require(within(trees.column, 0, len(n_levels) - 1), "a split's column does not exist")
    require(within(trees.threshold, -np.inf, np.inf), "a threshold is not a number")
    _check_category_splits(trees, n_levels)
    if n_levels.any():
        is_set = trees.flags > MISSING_LEFT
        require(((n_levels > 0)[trees.column] == is_set).all(), "a category has a threshold")
