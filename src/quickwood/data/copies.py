"""Finds the rows that are accidental copies of others, as a join or oversampling leaves them.

A model that is judged on a copy of a training row seems better than it is. But a table of a few
coarse columns repeats by nature: there a new row is likely to equal an old one too, and the repeats
are real evidence. The two are told apart by how the repeats fall.
"""

from collections.abc import Callable

import numpy as np

from quickwood.data.cells import Cells, cells_of, dense_value, is_sparse, stored_value
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints, Matrix
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.random import draw
from quickwood.runtime.vectors import reinterpret, where

_TILE = 256
_STUDIED_ROWS = 5_000
# Room is log2 of the rows that the columns' values could make, over the distinct rows there are.
_FULL_ROOM, _NARROW_ROOM = 2.0, 10.0
_MOST_COPIES = 20  # A table whose typical row has more is a list of cases and their frequencies.
_FEW_CASES = 100  # And so is a narrow table with fewer distinct rows than this.
_FEWEST_MULTIPLES = 8  # So many counts share a factor by design, not by chance.
_MERGED_SHARE = 0.1  # With fewer copies, merging them costs more than it saves.
_NATURAL_CONFLICT = 1 / 3


@inline
def _cell_hash(value: float, column: int) -> int:
    """0 for a zero, so that sparse and dense tables agree, and the same for every NaN."""
    bits = where(value == value, reinterpret(value, np.int64), -1)
    return where(value == 0, 0, draw(bits, column))


@kernel
def _hash_rows(cells: Cells, n_columns: int, step: int, hashes: Int64s) -> None:
    """Hash each row. Of a dense table only every `step`th column is read."""
    for start in range(0, len(hashes), _TILE):
        tile = hashes[start : min(start + _TILE, len(hashes))]
        if is_sparse(cells):
            for i in range(len(tile)):
                for place in range(cells.row_start[start + i], cells.row_start[start + i + 1]):
                    tile[i] ^= _cell_hash(stored_value(cells, place), cells.columns[place])
        else:
            for column in range(0, n_columns, step):
                for i in range(len(tile)):
                    tile[i] ^= _cell_hash(dense_value(cells, start + i, column), column)


@kernel
def _find_firsts(hashes: Int64s, slots: Int32s, firsts: Int64s) -> None:
    """Find the first row with each row's hash.

    `slots` is an empty hash table of row numbers plus 1, whose length is a power of two.
    """
    mask = len(slots) - 1
    for row in range(len(hashes)):
        slot = hashes[row] & mask
        while slots[slot] != 0 and hashes[slots[slot] - 1] != hashes[row]:
            slot = (slot + 1) & mask
        if slots[slot] == 0:
            slots[slot] = row + 1
        firsts[row] = slots[slot] - 1


def row_hashes(matrix: Matrix) -> Ints:
    """63 bits for each row, which are equal for equal rows whatever the table's type."""
    hashes = np.zeros(matrix.shape[0], np.int64)
    _hash_rows(cells_of(matrix), matrix.shape[1], 1, hashes)
    return hashes


def _differ_in_few_columns(matrix: Matrix) -> bool:
    """Whether a sample of the columns already tells all rows apart, as measurements mostly do."""
    n_rows, n_columns = matrix.shape
    step = min(n_columns // 3, 8)
    if step < 2 or not isinstance(matrix, np.ndarray):
        return False
    cells = cells_of(matrix)
    for n_tried in min(n_rows, _STUDIED_ROWS), n_rows:
        hashes = np.zeros(n_tried, np.int64)
        _hash_rows(cells, n_columns, step, hashes)
        if (first_equal_rows(hashes) != np.arange(n_tried)).any():
            return False
    return True


def first_equal_rows(hashes: Ints) -> Ints:
    """For each row, the number of the first row with the same hash."""
    firsts = np.empty(len(hashes), np.int64)
    _find_firsts(hashes, np.zeros(1 << (3 * len(hashes) // 2).bit_length(), np.int32), firsts)
    return firsts


def room_of(matrix: Matrix, distinct: Ints, n_rows: int) -> float:
    """How thinly `n_rows` like these distinct ones fill the grid of their values, in bits."""
    if not isinstance(matrix, np.ndarray):
        stored = float(np.diff(matrix.tocsr().indptr)[distinct].mean())
        choice = np.log2(max(matrix.shape[1] / max(stored, 1), 2))
        return float(stored * choice - np.log2(n_rows))
    sample, bits = distinct[:: 1 + len(distinct) // _STUDIED_ROWS], -np.log2(n_rows)
    for column in matrix.T:
        values, counts = np.unique(column[sample], return_counts=True)
        # The chance that two rows agree here. Values that never repeat could be any of very many.
        chance = max(int(counts @ (counts - 1)), 1) / max(len(sample) * (len(sample) - 1), 1)
        whole = values[np.isfinite(values)].astype(np.float64)
        if len(whole) and (whole == np.rint(whole)).all():  # Such as codes, of which there are few.
            chance = max(chance, 0.5 / (whole[-1] / 2 - whole[0] / 2 + 0.5))
        bits -= np.log2(chance)
        if bits > _NARROW_ROOM:
            break
    return float(bits)


def _targets_conflict(same_inputs: Ints, labels: Ints) -> bool:
    """Whether rows with equal inputs often differ in their targets, as copies never do."""
    repeats = np.flatnonzero(same_inputs != np.arange(len(labels)))
    earlier = labels[same_inputs[repeats]]
    by_chance = 1 - np.bincount(labels)[earlier].mean() / len(labels)
    return bool(np.mean(labels[repeats] != earlier) > _NATURAL_CONFLICT * by_chance)


def _in_runs(firsts: Ints, run_lengths: Ints) -> Ints:
    """Cut each set of equal rows into runs of its length. Only a run's rows are copies."""
    order = np.argsort(firsts, kind="stable")
    places = np.arange(len(firsts))
    rank = places - np.searchsorted(firsts[order], firsts[order])
    runs = np.empty_like(firsts)
    runs[order] = order[places - rank % run_lengths[order]]
    return runs


def find_copies(matrix: Matrix, targets: Floats) -> Ints | None:
    """For each row, the number of the first row that it is an accidental copy of, or its own.

    None if no row is such a copy. A copy has the same cells and the same `targets`, of shape
    (rows,) or (rows, targets). Time and memory are linear in the table.
    """
    if _differ_in_few_columns(matrix):
        return None
    labels = row_hashes(targets.reshape(matrix.shape[0], -1))
    return copies_by_hash(row_hashes(matrix), labels, lambda rows: room_of(matrix, rows, len(rows)))


def copies_by_hash(inputs: Ints, labels: Ints, room_for: Callable[[Ints], float]) -> Ints | None:
    """`find_copies`, from the `row_hashes` of both, and the `room_of` the given distinct rows."""
    n_rows = len(inputs)
    own, same_inputs = np.arange(n_rows), first_equal_rows(inputs)
    if (same_inputs == own).all():
        return None
    labels = first_equal_rows(labels)
    firsts = first_equal_rows(row_hashes(np.array([same_inputs, labels], np.float64).T))
    distinct = np.flatnonzero(firsts == own)
    if len(distinct) == n_rows:
        return None
    counts = np.bincount(firsts)[distinct]
    room = room_for(np.flatnonzero(same_inputs == own))
    target_bits = -np.log2(np.bincount(labels[distinct])[labels[distinct]].mean() / len(distinct))
    if room + target_bits < _FULL_ROOM or np.median(counts) > _MOST_COPIES:
        return None
    if room < _NARROW_ROOM and len(distinct) < _FEW_CASES:
        return None

    # Oversampling treats each class in its own way. Rarer target values are judged together.
    is_common = np.bincount(labels[distinct], minlength=n_rows) >= max(
        _FEWEST_MULTIPLES, len(distinct) / 1000
    )
    kinds = np.where(is_common[labels], labels, n_rows)
    factors = np.zeros(n_rows + 1, np.int64)
    np.gcd.at(factors, kinds[distinct], counts)
    factors[np.bincount(kinds[distinct], minlength=n_rows + 1) < _FEWEST_MULTIPLES] = 1
    if np.mean(factors[kinds] > 1) > 0.1:
        return _in_runs(firsts, factors[kinds])

    # Chance leaves more single rows than pairs or triples, until the grid is full.
    singles, pairs, triples = (
        np.bincount(kinds[distinct[counts == size]], minlength=n_rows + 1) for size in (1, 2, 3)
    )
    sizes = np.bincount(kinds[distinct], minlength=n_rows + 1)
    lacks_singles = np.mean((singles < np.maximum(pairs + triples, sizes / 5))[kinds]) > 0.1
    if room < (_FULL_ROOM if lacks_singles else _NARROW_ROOM):
        return None
    return None if _targets_conflict(same_inputs, labels) else firsts


def are_worth_merging(firsts: Ints) -> bool:
    """Whether to train on each row once with its copies' weight, given what `find_copies` found."""
    n_copies = np.sort(np.bincount(firsts) - 1)
    n_copies = n_copies[n_copies > 0]
    # Where a few common rows have most of the copies, their huge weights would slow every round.
    is_uneven = 2 * n_copies[len(n_copies) - len(n_copies) // 100 :].sum() > n_copies.sum()
    return not is_uneven and n_copies.sum() >= _MERGED_SHARE * len(firsts)
