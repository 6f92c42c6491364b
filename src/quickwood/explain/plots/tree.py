"""Draws a tree from left to right, where each leaf needs a line of height and not a box's width."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from quickwood.explain.outline import Branch, Outline
from quickwood.explain.plots.figures import BLUE, GREY, INK, ORANGE, axes_or_new, finished, literal
from quickwood.explain.subject import check_count, subject_of
from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.docstrings import described

_LEGIBLE_ENDS, _LEGIBLE_DEPTH = 48, 6
_MOST_ENDS, _MOST_DEPTH = 1024, 64
_MOST_BRANCHES = 24
_LINE_CHARS = 34
_FONT_SIZE = 9
# In multiples of the font size.
_CHAR_WIDTH, _LINE_HEIGHT, _GAP = 0.62, 1.3, 2.4


@dataclasses.dataclass(eq=False)
class _Box:
    branch: Branch
    lines: list[str]
    parent: "_Box | None" = None
    is_node: bool = True  # Or else it stands for the branches that are left out.
    middle: float = 0.0


def _threshold_text(threshold: float) -> str:
    return f"{threshold:.6g}" if abs(threshold) < 1e5 else f"{threshold:.13g}"


def _node_box(outline: Outline, branch: Branch, parent: _Box | None) -> _Box:
    weights, node = outline.nodes.weighted_n_node_samples, branch.node
    # Missing values mostly take the heavier side, so only the exceptions are marked.
    gaps = " or missing" * bool(branch.takes_missing and 2 * weights[node] < weights[branch.parent])
    lines = [f"{branch.column} {branch.test}{gaps}" if parent else "all rows"]
    if len(lines[0]) > _LINE_CHARS:
        lines = [one_line(branch.column, _LINE_CHARS), one_line(branch.test + gaps, _LINE_CHARS)]
    return _Box(branch, [*lines, f"{outline.outcome(node, 16)} · {outline.rows(node)}"], parent)


def _children(outline: Outline, box: _Box) -> list[_Box]:
    branches = outline.below(box.branch) if box.is_node else []
    if len(branches) <= _MOST_BRANCHES:
        return [_node_box(outline, branch, box) for branch in branches]
    weights = outline.nodes.weighted_n_node_samples[[branch.node for branch in branches]]
    heaviest = np.sort(np.argsort(-weights, kind="stable")[: _MOST_BRANCHES - 1])
    rest = _Box(branches[-1], [f"{len(branches) - len(heaviest):,} more branches"], box, False)
    return [*(_node_box(outline, branches[index], box) for index in heaviest), rest]


def _levels(outline: Outline, max_depth: int | None) -> list[list[_Box]]:
    if max_depth is not None:
        check_count("max_depth", max_depth, 0)
    levels, n_ends = [[_node_box(outline, Branch(0), None)]], 1
    while len(levels) <= (_LEGIBLE_DEPTH if max_depth is None else max_depth):
        level = [child for box in levels[-1] for child in _children(outline, box)]
        n_ends += len(level) - len({box.parent for box in level})
        if not level or (max_depth is None and n_ends > _LEGIBLE_ENDS):
            break
        if n_ends > _MOST_ENDS or len(levels) > _MOST_DEPTH:
            raise ValueError(
                f"A plot holds {_MOST_ENDS:,} leaves and {_MOST_DEPTH} levels. Use a max_depth "
                f"below {len(levels)}, export_text or export_graphviz"
            )
        levels.append(level)
    return levels


def _place(root: _Box, below: dict[_Box, list[_Box]], pitch: float) -> float:
    """Give each box its height on the page, and return that of them all."""
    used = 0.0

    def place(box: _Box) -> None:
        nonlocal used
        for child in below[box]:
            place(child)
        if below[box]:
            box.middle = (below[box][0].middle + below[box][-1].middle) / 2
        else:
            box.middle, used = used + pitch / 2, used + pitch

    place(root)
    return used


def _class_hues(classes: Any, n_classes: int) -> Any:
    palette = colormaps["tab10" if n_classes <= 10 else "tab20"]
    return palette(classes.astype(int) % palette.N)[:, :3]


def _colours(outline: Outline, nodes: list[int]) -> Any:
    """Each node's class, stronger when purer; or its value, from low to high."""
    if sizes := outline.nodes.output_sizes:
        winners, shares = np.transpose([outline.winners(node)[0] for node in nodes])
        hues = _class_hues(winners, sizes[0])
        strength = (shares * sizes[0] - 1) / max(1, sizes[0] - 1)
    elif outline.moves_every_class:
        values = outline.nodes.values[nodes]
        hues, rise = _class_hues(values.argmax(axis=1), values.shape[1]), values.max(axis=1).clip(0)
        strength = rise / (rise.max() or 1)
    else:
        rise = outline.nodes.values[nodes, 0] - outline.nodes.values[0, 0]
        hues = np.where(rise[:, None] > 0, to_rgb(ORANGE), to_rgb(BLUE))
        strength = np.abs(rise) / (np.abs(rise).max() or 1)
    return 1 - (1 - hues) * 0.5 * strength[:, None]


@described(filled=("bool", "Whether boxes are coloured by what they predict."))
def plot_tree(
    model: Any,
    tree: int = 0,
    *,
    max_depth: int | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    filled: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw one tree, by default to as many levels as stay legible.

    A line's thickness is its share of the training weight. Missing values follow the thicker line,
    unless a box says otherwise.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor().fit({"age": [20, 60]}, [300, 100])
    >>> ax = qw.plot_tree(tree)
    """
    subject = subject_of(model, feature_names, class_names)
    outline = Outline(subject, tree, _threshold_text, 3, rounded)
    levels = _levels(outline, max_depth)
    boxes = [box for level in levels for box in level]
    below: dict[_Box, list[_Box]] = {box: [] for box in boxes}
    for box in boxes:
        if box.parent:
            below[box.parent].append(box)
    widths = [
        1 + _CHAR_WIDTH * max(len(line) for box in level for line in box.lines) for level in levels
    ]
    lefts = np.cumsum([0.2, *widths]) + _GAP * np.arange(len(levels) + 1)
    is_cut = {box for box in levels[-1] if box.is_node and not outline.is_leaf(box.branch.node)}
    width = lefts[-1] - _GAP + (8 if is_cut else 0.2)
    height = _place(boxes[0], below, _LINE_HEIGHT * max(len(box.lines) for box in boxes) + 0.9)

    is_own = ax is None
    ax = axes_or_new(ax, width * _FONT_SIZE / 72 + 0.1, height * _FONT_SIZE / 72 + 0.4)
    room = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    size = _FONT_SIZE if is_own else min(12, room[0] / width, room[1] / height)
    weights = outline.nodes.weighted_n_node_samples
    colours = _colours(outline, [box.branch.node for box in boxes])
    for box, colour in zip(boxes, colours, strict=True):
        depth, node, tall = box.branch.depth, box.branch.node, _LINE_HEIGHT * len(box.lines) + 0.4
        left, fill = lefts[depth], colour if filled and box.is_node else "white"
        corner = (left, box.middle - tall / 2)
        ax.add_artist(
            Rectangle(
                corner, widths[depth], tall, facecolor=fill, edgecolor=GREY, linewidth=0.6, zorder=3
            )
        )
        text = "\n".join(map(literal, box.lines))
        ax.text(
            left + 0.5,
            box.middle,
            text,
            size=size,
            va="center",
            color=INK,
            zorder=4,
            in_layout=False,
        )
        if box in is_cut:
            hidden = outline.hidden_leaves(node)
            ax.text(
                left + widths[depth] + 0.4,
                box.middle,
                f"… {hidden}",
                size=size * 0.85,
                va="center",
                color="#4a5568",
                in_layout=False,
            )
        if box.parent:
            share = weights[node] / weights[0] if box.is_node and weights[0] else 0
            along = np.linspace(0, 1, 16)
            ys = box.parent.middle + (box.middle - box.parent.middle) * along**2 * (3 - 2 * along)
            ax.plot(
                left - _GAP * (1 - along), ys, color=GREY, linewidth=size * (0.06 + 0.7 * share)
            )
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_title(literal(outline.title) if outline.title else "", loc="left", size=size + 1)
    ax.set_axis_off()
    return finished(ax)
