"""Finds the split of a node whose two sides differ most by the log-rank test.

A row's expected events are its weight times the node's cumulative hazard at its time, and its
excess is its observed events less those. A split's statistic is the sum over both sides of
excess² / expected (Peto and Pike, 1973). That needs only sums over rows, so a search takes the same
time however many distinct times there are.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.cells import count_below
from quickwood.data.ranks import RankTable, rank_at
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Record, UInt8s, record_type
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw_below
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.vectors import larger, reinterpret, smaller

GAP = 0  # The key of a missing value. A category's is its code plus 1, and a number's its rank.
_ROUNDING = 1e-12  # Of the node's expected events: any less counts as none.
CELLS_A_ROW = 3  # Keys that are spread more thinly than this are sorted instead of counted.

# The rows of a node that have one key, and one of them.
GROUP = record_type(
    excess=np.float64, expected=np.float64, n_rows=np.int32, key=np.int32, row=np.int32
)
# The node at hand, and its best split so far.
SEARCH = record_type(
    start=np.int64,  # Its range in `Work.rows`.
    stop=np.int64,
    n_constant=np.int64,  # How many columns at the front of `Work.columns` are constant here.
    weight=np.float64,
    expected=np.float64,
    noise=np.float64,  # The statistic's mean for a split that is made blindly.
    column=np.int64,  # Or -1.
    statistic=np.float64,
    score=np.float64,  # The statistic, less what ordering the categories gains by chance.
    low_row=np.int64,  # With the last number on the left.
    high_row=np.int64,  # With the first on the right, or -1 if only gaps go there.
    n_levels=np.int64,  # In `Work.levels`.
    n_left_levels=np.int64,
    has_gaps=np.bool_,
    gaps_go_left=np.bool_,
)


class Work(NamedTuple):
    """The table, the rules and one thread's scratch."""

    table: RankTable
    events: UInt8s
    moments: Int32s  # For each row, how many of the distinct event times it reached.
    later_share: Floats  # For each moment, the share of all events that came then or later.
    max_depth: int
    min_rows_to_split: int
    min_leaf_rows: int
    max_features: int
    search: Annotated[Array, SEARCH]
    weights: Floats  # Of each row in the bag.
    rows: Int32s  # Every node's are in order of time.
    columns: Int32s
    excess: Floats  # By position in the node, as is the next.
    expected: Floats
    items: Int64s  # Of the form `key << 32 | position`.
    spare: Int64s
    groups: Annotated[Array, GROUP]
    levels: Int32s  # The keys of the best split's categories, from left to right.
    is_left_level: UInt8s  # By key.


@inline
def key_of(table: RankTable, number: int, row: int) -> int:
    """The key of a row's value in the column of this number."""
    column = table.columns[number]
    if len(table.entry_start) == 0:
        rank = rank_at(table.by_column, column.offset + row * column.width) & column.mask
        return rank + 1 - column.bias
    start, stop = table.entry_start[number], table.entry_start[number + 1]
    place = start + count_below(table.entry_row[start:stop], row)
    is_stored = place < stop and table.entry_row[place] == row
    return table.entry_rank[place] if is_stored else column.zero_rank


@inline
def sum_at_risk(work: Work, rows: Int32s, at_risk: Floats) -> None:
    """The weight from each position on. Summing backwards keeps light late rows precise."""
    total = 0.0
    for back in range(len(rows)):
        position = len(rows) - 1 - back
        total += work.weights[rows[position]]
        at_risk[position] = total


@inline
def tied_events(work: Work, rows: Int32s, first: int) -> tuple[int, float]:
    """Where the moment of the row at `first` ends, and the weight of its events."""
    stop, weight, moment = first, 0.0, work.moments[rows[first]]
    while stop < len(rows) and work.moments[rows[stop]] == moment:
        weight += work.weights[rows[stop]] * work.events[rows[stop]]
        stop += 1
    return stop, weight


@subroutine
def _expect_events(work: Work, rows: Int32s) -> None:
    """Give each row its expected and excess events, by the node's Nelson-Aalen hazard."""
    search, excess, expected = work.search[0], work.excess, work.expected
    sum_at_risk(work, rows, expected)
    search.weight, first, hazard, total, squares = expected[0], 0, 0.0, 0.0, 0.0
    while first < len(rows):
        stop, events = tied_events(work, rows, first)
        hazard += events / expected[first]
        for position in range(first, stop):
            weight = work.weights[rows[position]]
            expected[position] = weight * hazard
            excess[position] = weight * (work.events[rows[position]] - hazard)
            total, squares = total + expected[position], squares + excess[position] ** 2
        first = stop
    search.expected, search.noise = total, squares / total if total > 0 else 0.0


@inline
def _empty(group: Record) -> None:
    group.excess, group.expected, group.n_rows = 0.0, 0.0, 0


@inline
def _copy(source: Record, target: Record) -> None:
    target.excess, target.expected, target.n_rows = source.excess, source.expected, source.n_rows
    target.key, target.row = source.key, source.row


@inline
def _add_row(work: Work, rows: Int32s, item: int, group: Record) -> None:
    position = item & LOW_HALF
    group.excess += work.excess[position]
    group.expected += work.expected[position]
    group.n_rows += 1
    group.key, group.row = item >> 32, rows[position]


@subroutine
def _group_rows(work: Work, rows: Int32s, column: int) -> int:
    """Fill `work.groups` in the order of their keys, and count them."""
    items, groups, table = work.items[: len(rows)], work.groups, work.table
    low, high, n_groups = LOW_HALF, 0, 0
    for position in range(len(rows)):
        key = np.int64(key_of(table, column, rows[position]))
        items[position], low, high = key << 32 | position, smaller(low, key), larger(high, key)
    if low == high:
        return 1
    if high - low < CELLS_A_ROW * len(rows):
        for cell in range(high - low + 1):
            _empty(groups[cell])
        for position in range(len(rows)):
            _add_row(work, rows, items[position], groups[(items[position] >> 32) - low])
        for cell in range(high - low + 1):
            _copy(groups[cell], groups[n_groups])
            n_groups += groups[cell].n_rows > 0
        return n_groups
    sort_by_high_half(items, work.spare)
    previous = -1
    for position in range(len(rows)):
        _empty(groups[n_groups])
        n_groups, previous = n_groups + (items[position] >> 32 != previous), items[position] >> 32
        _add_row(work, rows, items[position], groups[n_groups - 1])
    return n_groups


@subroutine
def _best_cut(work: Work, groups: Array, n_aside: int) -> tuple[float, int]:
    """The highest statistic, and how many groups are then on the left; 0 if no cut is allowed.

    `n_aside` groups at the front stay on the right.
    """
    search, fewest = work.search[0], work.min_leaf_rows
    total, most = search.expected, search.stop - search.start - fewest
    excess, expected, n_rows, best, best_stop = 0.0, 0.0, 0, _ROUNDING, 0
    for index in range(n_aside, len(groups)):
        group = groups[index]
        excess, expected = excess + group.excess, expected + group.expected
        n_rows += group.n_rows
        # The two sides' excesses cancel, which makes one fraction of their two.
        share = expected / total
        spread = share * (1 - share)
        is_allowed = (n_rows >= fewest) & (n_rows <= most) & (spread > _ROUNDING)
        if is_allowed & ((excess / total) ** 2 > best * spread):
            best, best_stop = (excess / total) ** 2 / spread, index + 1
    return best * total, best_stop


@inline
def _search_numbers(work: Work, column: int, groups: Array) -> None:
    search, has_gaps = work.search[0], groups[0].key == GAP
    for n_aside in range(1 + has_gaps):
        statistic, stop = _best_cut(work, groups, n_aside)
        if stop == 0 or statistic <= search.score:
            continue
        search.column, search.statistic, search.score = column, statistic, statistic
        search.has_gaps, search.gaps_go_left = has_gaps, n_aside == 0
        if has_gaps and stop == 1:  # A threshold can only part the gaps off to the right.
            stop, search.gaps_go_left = len(groups), False
        search.low_row = groups[stop - 1].row
        search.high_row = groups[stop].row if stop < len(groups) else -1


@inline
def _search_categories(work: Work, column: int, groups: Array) -> None:
    """Cut the categories in the order of observed over expected events."""
    search, order, ordered = work.search[0], work.items[: len(groups)], work.groups[len(groups) :]
    prior = search.weight / (search.stop - search.start)  # One event draws rare levels towards 1.
    for index in range(len(groups)):
        ratio = larger(1 + groups[index].excess / (groups[index].expected + prior), 1e-300)
        order[index] = reinterpret(ratio, np.int64) & ~LOW_HALF | index
    sort_by_high_half(order, work.spare)
    for index in range(len(groups)):
        _copy(groups[order[index] & LOW_HALF], ordered[index])
    statistic, stop = _best_cut(work, ordered[: len(groups)], 0)
    score = statistic - search.noise * (len(groups) - 2)
    if stop == 0 or score <= search.score:
        return
    search.column, search.statistic, search.score = column, statistic, score
    search.n_levels, search.n_left_levels = len(groups), stop
    search.has_gaps, search.gaps_go_left = groups[0].key == GAP, False
    for index in range(len(groups)):
        work.levels[index] = ordered[index].key
        search.gaps_go_left |= (ordered[index].key == GAP) & (index < stop)


@subroutine
def find_split(work: Work, key: int) -> None:
    """Search the node of `work.search`, in columns that vary there and are drawn by `key`."""
    search, columns = work.search[0], work.columns
    rows = work.rows[search.start : search.stop]
    _expect_events(work, rows)
    search.score, n_searched = -np.inf, 0
    for place in range(search.n_constant, len(columns) if search.noise > 0 else 0):
        drawn = place + draw_below(key, place, len(columns) - place)
        column = columns[drawn]
        columns[drawn], columns[place] = columns[place], column
        groups = work.groups[: _group_rows(work, rows, column)]
        if len(groups) == 1:
            columns[place], columns[search.n_constant] = columns[search.n_constant], column
            search.n_constant += 1
            continue
        if work.table.columns[column].n_levels > 0:
            _search_categories(work, column, groups)
        else:
            _search_numbers(work, column, groups)
        n_searched += 1
        if n_searched >= work.max_features and search.column >= 0:
            return
