"""Path-dependent TreeSHAP by quadrature.

Let each column be known with probability t. A column's Shapley value is the integral over t of the
expected prediction's slope in that column's probability, a polynomial that a few Gauss points
integrate exactly. At a given t the expectation is a random walk down the tree, which goes left with

    chance = share + known * pull,    known = t / (t + prior * (1 - t)).

`known` is the probability that the split's column is known, given the walk so far. `pull` is
`1 - share` if the row goes left and `-share` if it goes right, but 0 once the walk has left the
row at an earlier split on that column (it is no longer `agreed`). The split adds to its column

    pull * integral of (d known / dt) * reach * (left child's mean - right child's mean).

An interaction is the integral of a second derivative. So the split adds the same integrand to its
pair with each column above it, times that column's slope of the logarithm of the reach:

    (agreed / (t + prior * (1 - t)) - 1) / (1 - t),    as they are below its last split.

Reaches and means are products and averages of probabilities, so no error grows with depth.
"""

from collections.abc import Callable
from typing import NamedTuple

from quickwood.explain.shap.layout import (
    BRANCHES,
    COLUMN,
    EARLIER,
    LEFT_VALUE,
    N_HEADS,
    N_LINKS,
    N_NUMBERS,
    OUTPUT,
    POINT_LANES,
    PRIOR,
    RIGHT_VALUE,
    SHARE,
    SLOT,
    START,
    STOP,
    Part,
    child_slot,
)
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, goes_left
from quickwood.runtime.arrays import Floats, Int64s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.vectors import (
    Vector,
    load,
    multiply_add,
    shuffle,
    splat,
    store,
    vector,
    where,
)

ROW_LANES = 16
MOST_POINT_LANES = 12
# Comparing every lane with each code beats a binary search for each row up to about this size.
_SCANNED_CODES = 64


class BlockScratch(NamedTuple):
    agreed: Floats  # (slots, rows)
    reach: Floats  # (slots, points, rows), in groups of ROW_LANES rows.
    mean: Floats
    pull: Floats  # (depths, rows)
    known: Floats  # (depths, points)
    slope: Floats
    path: Int64s  # (depths,)


class PairScratch(NamedTuple):
    """What interactions need. With no players, none are computed."""

    player: Int64s  # By column: its number among the players. Several columns may be one player.
    n_players: int
    inverse: Floats  # (depths, points): 1 / (t + prior * (1 - t)), for the parent's column.
    terms: Floats  # (points, ROW_LANES)
    is_hidden: Int64s  # By depth: whether the parent's column is split on again further down.
    out: Floats  # (blocks, outputs, players, players, rows). A pair's two cells are to be added.


class RowScratch(NamedTuple):
    agreed: Floats  # (slots,)
    by_slot: Floats  # (slots, MOST_POINT_LANES)
    kept: Floats  # (splits of a tree, 2, MOST_POINT_LANES)


@inline
def _kept_left(part: Part, split: int, cells: Floats, agreed: Vector, spare: Floats) -> Vector:
    """`agreed` in the lanes whose cell goes left, and 0 in the others."""
    values, threshold = load(cells, 0, ROW_LANES), part.threshold[split]
    missing_left = part.flags[split] & MISSING_LEFT
    if part.flags[split] & CATEGORICAL == 0:
        if missing_left:
            return where(values > threshold, 0.0, agreed)
        return where(values <= threshold, agreed, 0.0)
    first, last = part.set_start[int(threshold)], part.set_start[int(threshold) + 1]
    if last - first > _SCANNED_CODES:
        for lane in range(ROW_LANES):
            spare[lane] = goes_left(part, split, cells[lane])  # type: ignore[arg-type]
        return agreed * load(spare, 0, ROW_LANES)
    inside = splat(0.0, ROW_LANES)
    for code in range(first, last):
        inside = where(values == float(part.set_codes[code]), agreed, inside)
    return agreed - inside if missing_left else inside


@inline
def _enter(part: Part, tree: int, split: int, block: Floats, rows: int, work: BlockScratch) -> None:
    """Pass the reach of a split on to its children."""
    links, numbers = part.links[split * N_LINKS :], part.numbers[split * N_NUMBERS :]
    slot, branches, share, prior = links[SLOT], links[BRANCHES], numbers[SHARE], numbers[PRIOR]
    depth, child, size = slot >> 1, child_slot(slot), part.rule_size[tree]
    points, masses = part.points[part.rule_start[tree] :], part.masses[part.rule_start[tree] :]
    known, slope = work.known[depth * size :], work.slope[depth * size :]
    for point in range(0, size, POINT_LANES):
        t = load(points, point, POINT_LANES)
        inverse = 1.0 / multiply_add(1.0 - t, prior, t)
        store(known, point, t * inverse)
        store(slope, point, load(masses, point, POINT_LANES) * prior * inverse * inverse)
    cells, earlier = block[links[COLUMN] * rows :], work.agreed[links[EARLIER] * rows :]
    pulls, left_agreed = work.pull[depth * rows :], work.agreed[child * rows :]
    reach, left_reach = work.reach[slot * size * rows :], work.reach[child * size * rows :]
    right_reach = left_reach[size * rows :]
    for row in range(0, rows, ROW_LANES):
        agreed = load(earlier, row, ROW_LANES)
        left = _kept_left(part, split, cells[row:], agreed, pulls[row:])
        pull = multiply_add(agreed, -share, left)
        store(pulls, row, pull)
        if branches == 0:
            continue
        store(left_agreed, row, left)
        store(left_agreed, rows + row, agreed - left)
        for point in range(size):
            at = row * size + point * ROW_LANES
            here = load(reach, at, ROW_LANES)
            onward = here * multiply_add(pull, known[point], share)
            if branches & 1:
                store(left_reach, at, onward)
            if branches & 2:
                store(right_reach, at, here - onward)


@inline
def _leave(part: Part, size: int, split: int, rows: int, work: BlockScratch, out: Floats) -> None:
    """Average a split's children, and credit its column."""
    links, numbers = part.links[split * N_LINKS :], part.numbers[split * N_NUMBERS :]
    slot, branches, share = links[SLOT], links[BRANCHES], numbers[SHARE]
    left_value, right_value = numbers[LEFT_VALUE], numbers[RIGHT_VALUE]
    depth, credit = slot >> 1, out[links[COLUMN] * rows :]
    known, slope = work.known[depth * size :], work.slope[depth * size :]
    reach, mean = work.reach[slot * size * rows :], work.mean[slot * size * rows :]
    left_mean = work.mean[child_slot(slot) * size * rows :]
    right_mean = left_mean[size * rows :]
    for row in range(0, rows, ROW_LANES):
        pull, total = load(work.pull, depth * rows + row, ROW_LANES), splat(0.0, ROW_LANES)
        if branches == 0:  # A third of all splits; their gap is the same at every point.
            pull *= left_value - right_value
            middle = right_value + share * (left_value - right_value)
            for point in range(size):
                at = row * size + point * ROW_LANES
                store(mean, at, multiply_add(pull, known[point], middle))
                total = multiply_add(load(reach, at, ROW_LANES), slope[point], total)
        else:
            for point in range(size):
                at = row * size + point * ROW_LANES
                left = (
                    load(left_mean, at, ROW_LANES) if branches & 1 else splat(left_value, ROW_LANES)
                )
                right = (
                    load(right_mean, at, ROW_LANES)
                    if branches & 2
                    else splat(right_value, ROW_LANES)
                )
                gap = left - right
                store(mean, at, multiply_add(gap, multiply_add(pull, known[point], share), right))
                total = multiply_add(gap * load(reach, at, ROW_LANES), slope[point], total)
        store(credit, row, multiply_add(pull, total, load(credit, row, ROW_LANES)))


@subroutine
def _pair_up(
    part: Part,
    tree: int,
    depth: int,
    rows: int,
    work: BlockScratch,
    pairs: PairScratch,
    out: Floats,
) -> None:
    """Credit the pairs of the path's split at this depth, whose children's means are known."""
    split, size, terms = work.path[depth], part.rule_size[tree], pairs.terms
    links, numbers = part.links[split * N_LINKS :], part.numbers[split * N_NUMBERS :]
    slot, branches, points = links[SLOT], links[BRANCHES], part.points[part.rule_start[tree] :]
    for above in range(depth + 1):
        pairs.is_hidden[above] = 0
        pairs.is_hidden[part.links[work.path[above] * N_LINKS + EARLIER] >> 1] = 1
    reach, left_mean = work.reach[slot * size * rows :], work.mean[child_slot(slot) * size * rows :]
    credit = out[pairs.player[links[COLUMN]] * pairs.n_players * rows :]
    for row in range(0, rows, ROW_LANES):
        pull, if_left_behind = load(work.pull, depth * rows + row, ROW_LANES), splat(0.0, ROW_LANES)
        for point in range(size):
            at = row * size + point * ROW_LANES
            gap = splat(numbers[LEFT_VALUE] - numbers[RIGHT_VALUE], ROW_LANES)
            if branches & 1:
                gap += load(left_mean, at, ROW_LANES)
            if branches & 2:
                gap -= load(left_mean, size * rows + at, ROW_LANES)
            slope = work.slope[depth * size + point] / (1.0 - points[point])
            term = gap * load(reach, at, ROW_LANES) * (pull * slope)
            store(terms, point * ROW_LANES, term)
            if_left_behind -= term
        for above in range(1, depth + 1):
            if pairs.is_hidden[above]:
                continue
            inverse, total = pairs.inverse[above * size :], splat(0.0, ROW_LANES)
            for point in range(size):
                total = multiply_add(
                    load(terms, point * ROW_LANES, ROW_LANES), inverse[point], total
                )
            below = part.links[work.path[above] * N_LINKS + SLOT]
            total = multiply_add(
                total, load(work.agreed, below * rows + row, ROW_LANES), if_left_behind
            )
            at = pairs.player[part.links[work.path[above - 1] * N_LINKS + COLUMN]] * rows + row
            store(credit, at, load(credit, at, ROW_LANES) + total)


@inline
def _note_parent(part: Part, tree: int, parent: int, slot: int, pairs: PairScratch) -> None:
    """Fill `pairs.inverse` for the child of `parent` that has this slot."""
    numbers, size = part.numbers[parent * N_NUMBERS :], part.rule_size[tree]
    prior = numbers[PRIOR] * (1 - numbers[SHARE] if slot & 1 else numbers[SHARE])
    for point in range(size):
        t = part.points[part.rule_start[tree] + point]
        pairs.inverse[(slot >> 1) * size + point] = 1.0 / (t + prior * (1.0 - t))


@kernel
def explain_blocks(
    part: Part,
    blocks: Floats,
    n_columns: int,
    rows: int,
    work: BlockScratch,
    pairs: PairScratch,
    out: Floats,
) -> None:
    """Add to `out` (blocks, outputs, columns, rows) for `blocks` (blocks, columns, rows).

    Rows are the vector lanes. The root's `agreed` must hold 1.
    """
    n_blocks = len(blocks) // (n_columns * rows)
    for index in range(n_blocks):
        block, block_out = blocks[index * n_columns * rows :], out[index * (len(out) // n_blocks) :]
        for tree in range(len(part.rule_size)):
            head = part.heads[tree * N_HEADS :]
            credit, size = block_out[head[OUTPUT] * n_columns * rows :], part.rule_size[tree]
            first_pair = head[OUTPUT] * pairs.n_players * pairs.n_players * rows
            pair_credit = pairs.out[index * (len(pairs.out) // n_blocks) + first_pair :]
            for at in range(size * rows):
                work.reach[at] = 1.0
            height = 0
            for split in range(head[START], head[STOP] + 1):
                slot = part.links[split * N_LINKS + SLOT] if split < head[STOP] else 0
                depth = slot >> 1
                while height > depth:
                    height -= 1
                    _leave(part, size, work.path[height], rows, work, credit)
                    if pairs.n_players and height:
                        _pair_up(part, tree, height, rows, work, pairs, pair_credit)
                if split < head[STOP]:
                    _enter(part, tree, split, block, rows, work)
                    if pairs.n_players and depth:
                        _note_parent(part, tree, work.path[depth - 1], slot, pairs)
                    work.path[depth] = split
                    height += 1


def _row_pass(lanes: int) -> Callable[[Part, int, int, Floats, RowScratch, Floats], None]:
    """A function that credits one row's columns for `lanes` points of one tree."""

    def row_pass(
        part: Part, tree: int, first: int, row: Floats, work: RowScratch, out: Floats
    ) -> None:
        # No branch depends on the row or on the tree's shape: neither can be predicted.
        head = part.heads[tree * N_HEADS :]
        agreed, by_slot, kept = work.agreed, work.by_slot, work.kept
        start, stop, credit = head[START], head[STOP], out[head[OUTPUT] * len(row) :]
        t = load(part.points, part.rule_start[tree] + first, lanes)
        mass, rest = load(part.masses, part.rule_start[tree] + first, lanes), 1.0 - t
        agreed[0] = 1.0
        store(by_slot, 0, splat(1.0, lanes))
        for split in range(start, stop):
            links, numbers = part.links[split * N_LINKS :], part.numbers[split * N_NUMBERS :]
            slot, share, prior = links[SLOT], numbers[SHARE], numbers[PRIOR]
            child, before = child_slot(slot), agreed[links[EARLIER]]
            left = before * goes_left(part, split, row[links[COLUMN]])  # type: ignore[arg-type]
            agreed[child], agreed[child + 1] = left, before - left
            pull, inverse = left - before * share, 1.0 / multiply_add(rest, prior, t)
            chance, here = (
                multiply_add(t * inverse, pull, share),
                load(by_slot, slot * lanes, lanes),
            )
            store(by_slot, child * lanes, here * chance)
            store(by_slot, (child + 1) * lanes, multiply_add(here, 0.0 - chance, here))
            store(kept, (split - start) * 2 * lanes, chance)
            slope = mass * (prior * pull) * inverse * inverse
            store(kept, ((split - start) * 2 + 1) * lanes, slope * here)
        # On the way back the slots hold means. A leaf's slot is stale, and counts 0 times.
        for split in range(stop - 1, start - 1, -1):
            links, numbers = part.links[split * N_LINKS :], part.numbers[split * N_NUMBERS :]
            slot, branches, saved = (
                links[SLOT],
                links[BRANCHES],
                kept[(split - start) * 2 * lanes :],
            )
            below = by_slot[child_slot(slot) * lanes :]
            low = multiply_add(load(below, 0, lanes), branches & 1, numbers[LEFT_VALUE])
            high = multiply_add(load(below, lanes, lanes), branches >> 1, numbers[RIGHT_VALUE])
            store(by_slot, slot * lanes, multiply_add(low - high, load(saved, 0, lanes), high))
            terms = (low - high) * load(saved, lanes, lanes)
            four = shuffle(terms, terms, 0, 1, 2, 3)
            for lane in range(4, lanes, 4):
                four += vector(terms[lane], terms[lane + 1], terms[lane + 2], terms[lane + 3])
            credit[links[COLUMN]] += (four[0] + four[2]) + (four[1] + four[3])

    return inline(row_pass)


_four_points, _eight_points, _twelve_points = map(_row_pass, (4, 8, MOST_POINT_LANES))


@kernel
def explain_row(part: Part, row: Floats, work: RowScratch, out: Floats) -> None:
    """Add to `out` (outputs, columns). Points are the vector lanes."""
    for tree in range(len(part.rule_size)):
        for first in range(0, part.rule_size[tree], MOST_POINT_LANES):
            if part.rule_size[tree] - first <= 4:
                _four_points(part, tree, first, row, work, out)
            elif part.rule_size[tree] - first <= 8:
                _eight_points(part, tree, first, row, work, out)
            else:
                _twelve_points(part, tree, first, row, work, out)
