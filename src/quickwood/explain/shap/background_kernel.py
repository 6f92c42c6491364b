"""Interventional TreeSHAP: a column that is not known takes its value from a background row.

A row *fails* a column on a leaf's path if some split on that column sends it the other way. A mix
of a row and a background row reaches the leaf only if no column is failed by both, the `a` columns
that the background row fails are known, and the `b` that the row fails are not. Each of the first
then gains `beta(a, b + 1)` times the leaf's value, and each of the others loses `beta(b, a + 1)`.

So only the *pattern* of failed columns matters. Rows are grouped by it on the way down, and a leaf
pairs the few patterns of the two tables instead of their rows.
"""

from typing import NamedTuple

from quickwood.explain.shap.layout import (
    BRANCHES,
    COLUMN,
    LEFT_VALUE,
    N_HEADS,
    N_LINKS,
    N_NUMBERS,
    OUTPUT,
    SLOT,
    START,
    STOP,
    Part,
)
from quickwood.model.trees import goes_left
from quickwood.runtime.arrays import Floats, Int32s, Int64s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.vectors import Vector, splat, store, vector, where

WORD_BITS, PLACE_LANES = 32, 16


class Patterns(NamedTuple):
    """One table's rows, grouped at each level of the path. The root is at level 1."""

    cells: Floats  # (columns, rows)
    keys: Int32s  # (levels, rows): twice the row's pattern, plus 1 if it goes right. Level 0 is 0.
    key_rows: Int32s  # (levels, 2 * rows): how many rows have each key.
    n_patterns: Int64s  # (levels,). The root has one, which fails nothing.
    failed: Int64s  # (levels, rows, words): a pattern's bit for each place on the path.
    n_failed: Int32s  # (levels, rows)
    # Of the node that was reached last.
    pattern_of: Int32s  # By its parent's keys.
    pattern_rows: Int32s


class PathScratch(NamedTuple):
    """The distinct columns on the path have places 0, 1, ... in the order of their first split."""

    owner: Int64s  # By column: the one that it is known or unknown with, which gets its credit.
    weights: Floats  # (most_places + 1, most_places + 1): `beta(a, b + 1)`, and 0 where a is 0.
    most_places: int
    n_words: int
    place: Int64s  # By level: that of its split.
    n_places: Int64s  # By level, with its split.
    column_at: Int64s  # By place.
    partners: Int32s  # Background patterns.
    credit: Floats  # (patterns, places), and PLACE_LANES to spare.


@subroutine
def _follow(table: Patterns, level: int, side: int, place: int, n_words: int) -> None:
    """Find the patterns at one child of a level's split, whose column has this place."""
    n_rows, found = len(table.pattern_rows), 0
    failed, n_failed = table.failed[level * n_rows * n_words :], table.n_failed[level * n_rows :]
    now_failed, now_n_failed = failed[n_rows * n_words :], n_failed[n_rows:]
    key_rows = table.key_rows[level * 2 * n_rows :]
    word, bit = place // WORD_BITS, 1 << (place % WORD_BITS)
    for pattern in range(table.n_patterns[level]):
        had_failed = failed[pattern * n_words + word] & bit != 0
        for fails in range(2):
            key = 2 * pattern + (side ^ fails)
            count = key_rows[key] + had_failed * key_rows[key ^ 1]
            if count == 0:
                continue
            for index in range(n_words):
                now_failed[found * n_words + index] = failed[pattern * n_words + index]
            now_failed[found * n_words + word] |= bit * fails
            now_n_failed[found] = n_failed[pattern] + fails
            table.pattern_of[key], table.pattern_rows[found] = found, count
            found += 1
            if had_failed:  # Then the side makes no difference.
                table.pattern_of[key ^ 1] = found - 1
                break
    table.n_patterns[level + 1] = found


@subroutine
def _divide(part: Part, split: int, table: Patterns, level: int) -> None:
    """Give each row its key at a split that has just been reached."""
    n_rows = len(table.pattern_rows)
    cells = table.cells[part.links[split * N_LINKS + COLUMN] * n_rows :]
    above, keys = table.keys[(level - 1) * n_rows :], table.keys[level * n_rows :]
    key_rows = table.key_rows[level * 2 * n_rows :]
    if level == 1:
        table.pattern_of[0] = 0
    for key in range(2 * table.n_patterns[level]):
        key_rows[key] = 0
    for row in range(n_rows):
        key = 2 * table.pattern_of[above[row]] + 1 - goes_left(part, split, cells[row])  # type: ignore[arg-type]
        keys[row] = key
        key_rows[key] += 1


@inline
def _failed_lanes(failed: Int64s, first: int) -> Vector:
    """Whether a pattern fails each of PLACE_LANES places."""
    bits = splat(failed[first // WORD_BITS] >> (first % WORD_BITS), PLACE_LANES)
    lanes = vector(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
    return bits & lanes > 0


@inline
def _find_partners(failed: Int64s, others: Int64s, n_others: int, path: PathScratch) -> int:
    """List the background patterns that share no failed column with this one, and count them."""
    partners, n_words, n_found, bits = path.partners, path.n_words, 0, failed[0]
    for other in range(n_others):  # With no branch, as none could be predicted.
        partners[n_found] = other
        n_found += others[other * n_words] & bits == 0
    for word in range(1, n_words):
        n_before, n_found = n_found, 0
        for index in range(n_before):
            other = partners[n_found] = partners[index]
            n_found += others[other * n_words + word] & failed[word] == 0
    return n_found


@subroutine
def _pair_patterns(
    table: Patterns, background: Patterns, level: int, value: float, path: PathScratch
) -> None:
    """Fill `path.credit` for a leaf at this level."""
    n_words, n_places, stride = path.n_words, path.n_places[level - 1], path.most_places + 1
    start, other_start = level * len(table.pattern_rows), level * len(background.pattern_rows)
    others = background.failed[other_start * n_words :]
    for pattern in range(table.n_patterns[level]):
        failed, b = table.failed[(start + pattern) * n_words :], table.n_failed[start + pattern]
        n_partners = _find_partners(failed, others, background.n_patterns[level], path)
        for first in range(0, n_places, PLACE_LANES):
            gained, lost = splat(0.0, PLACE_LANES), 0.0
            for index in range(n_partners):
                other = path.partners[index]
                a, count = background.n_failed[other_start + other], background.pattern_rows[other]
                is_failed = _failed_lanes(others[other * n_words :], first)
                gained += where(
                    is_failed, splat(count * path.weights[a * stride + b], PLACE_LANES), 0.0
                )
                lost += count * path.weights[b * stride + a]
            # Spare lanes spill into the next pattern's, which are written later.
            credit = where(_failed_lanes(failed, first), -lost, gained) * value
            store(path.credit, pattern * n_places + first, credit)


@inline
def _take_place(path: PathScratch, level: int, column: int) -> None:
    place, n_places = 0, path.n_places[level - 1]
    while place < n_places and path.column_at[place] != column:
        place += 1
    path.column_at[place], path.place[level] = column, place
    path.n_places[level] = max(n_places, place + 1)


@kernel
def explain_against(
    part: Part, table: Patterns, background: Patterns, path: PathScratch, out: Floats
) -> None:
    """Add to `out` (rows, outputs, columns) the sum of the values against each background row."""
    n_rows, n_words = len(table.pattern_rows), path.n_words
    row_size = len(out) // n_rows
    for tree in range(len(part.rule_size)):
        head = part.heads[tree * N_HEADS :]
        for split in range(head[START], head[STOP]):
            links = part.links[split * N_LINKS :]
            level = (links[SLOT] >> 1) + 1
            if level > 1:
                _follow(table, level - 1, links[SLOT] & 1, path.place[level - 1], n_words)
                _follow(background, level - 1, links[SLOT] & 1, path.place[level - 1], n_words)
            _take_place(path, level, path.owner[links[COLUMN]])
            _divide(part, split, table, level)
            _divide(part, split, background, level)
            keys, n_places = table.keys[level * n_rows :], path.n_places[level]
            for side in range(2):
                if links[BRANCHES] >> side & 1:
                    continue
                _follow(table, level, side, path.place[level], n_words)
                _follow(background, level, side, path.place[level], n_words)
                value = part.numbers[split * N_NUMBERS + LEFT_VALUE + side]
                _pair_patterns(table, background, level + 1, value, path)
                for row in range(n_rows):
                    credit = path.credit[table.pattern_of[keys[row]] * n_places :]
                    totals = out[row * row_size + head[OUTPUT] * len(path.owner) :]
                    for place in range(n_places):
                        totals[path.column_at[place]] += credit[place]
