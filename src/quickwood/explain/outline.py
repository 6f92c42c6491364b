"""One tree in the user's terms, for text, graphs and plots to lay out."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from quickwood.data.schema import Column
from quickwood.explain.subject import Subject, check_count
from quickwood.explain.wording import date_text, exact, one_line, rounded
from quickwood.model.nodes import Nodes, node_table
from quickwood.model.outputs import by_target
from quickwood.model.trees import CATEGORICAL, CHAINED
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.cached import cached_property
from quickwood.runtime.wording import counted


class Branch(NamedTuple):
    """A node, and the test that leads to it from its parent."""

    node: int
    parent: int = -1
    depth: int = 0  # A multiway node is one level.
    column: str = ""
    test: str = ""  # Such as "<= 2.5" or "in {a, b}".
    takes_missing: bool = False  # And the test does not say so itself.

    @property
    def condition(self) -> str:
        return f"{self.column} {self.test}" + " or missing" * self.takes_missing


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    subject: Subject
    tree: int
    threshold_text: Callable[[float], str] = exact
    most_levels: int | None = None  # Listed in one test.
    factor_text: Callable[[float], str] = exact  # Of a weighted sum.

    def __post_init__(self) -> None:
        check_count("tree", self.tree, 0)
        if self.tree >= (n_trees := self.subject.ensemble.n_trees):
            raise ValueError(
                f"There is no tree {self.tree}: the model has {counted(n_trees, 'tree')}"
            )

    @cached_property
    def nodes(self) -> Nodes:
        return node_table(self.subject.ensemble, self.tree)

    @property
    def title(self) -> str:
        """Empty for a model of one tree."""
        ensemble = self.subject.ensemble
        if ensemble.n_trees == 1:
            return ""
        title = f"Tree {self.tree + 1} of {ensemble.n_trees:,}"
        if ensemble.trees.values.shape[1] < ensemble.n_outputs:
            names = self.subject.output_names(ensemble.n_outputs)
            return f"{title}, for {one_line(names[ensemble.trees.output[self.tree]])}"
        return title

    def is_leaf(self, node: int) -> bool:
        return bool(self.nodes.children_left[node] < 0)

    def column_name(self, node: int) -> str:
        return one_line(self.subject.column(self.nodes.feature[node], self.factor_text).name)

    @cached_property
    def gains(self) -> Floats:
        """The nodes' gains, with all of a multiway node's at its first link."""
        nodes, gains = self.nodes, self.nodes.gain.copy()
        for node in np.flatnonzero(nodes.flags & CATEGORICAL)[::-1]:
            if nodes.flags[right := nodes.children_right[node]] & CHAINED:
                gains[node] += gains[right]
        return gains

    def walk(self, max_depth: int | None, keep_empty: bool = False) -> Iterator[Branch]:
        """The branches down to `max_depth`, in preorder."""
        if max_depth is not None:
            check_count("max_depth", max_depth, 0)
        stack = [Branch(0)]
        while stack:
            yield (branch := stack.pop())
            if branch.depth != max_depth:
                stack += reversed(self.below(branch, keep_empty))

    def below(self, branch: Branch, keep_empty: bool = False) -> list[Branch]:
        """A node's branches. The rest of a multiway node is left out if no training row took it."""
        nodes, node = self.nodes, branch.node
        if self.is_leaf(node):
            return []
        column = self.subject.column(nodes.feature[node])
        left, right = nodes.children_left[node], nodes.children_right[node]
        missing_left = bool(nodes.missing_go_to_left[node])
        tests: list[tuple[int, str, bool]]
        if not nodes.flags[node] & CATEGORICAL:
            low, high = self._number_tests(column, nodes.threshold[node])
            if self.subject.is_question(nodes.feature[node]):
                low, high = "is false", "is true"
            tests = [(left, low, missing_left), (right, high, not missing_left)]
            if nodes.threshold[node] >= np.finfo(float).max and not missing_left:
                tests = [(left, "is not missing", False), (right, "is missing", False)]
        elif nodes.flags[right] & CHAINED:
            tests, link = [], node
            while link == node or nodes.flags[link] & CHAINED:
                test = self._membership(column, nodes.category_sets[link])
                tests.append((nodes.children_left[link], test, False))
                link = nodes.children_right[link]
            if keep_empty or nodes.weighted_n_node_samples[link] > 0:
                tests.append((link, "is anything else", False))
        else:
            inside, outside = self._set_tests(column, nodes.category_sets[node])
            low, high = (outside, inside) if missing_left else (inside, outside)
            tests = [(left, low, False), (right, high, False)]
        name = self.column_name(node)
        return [Branch(int(child), node, branch.depth + 1, name, *test) for child, *test in tests]  # type: ignore[arg-type]

    def _number_tests(self, column: Column, threshold: float) -> tuple[str, str]:
        if column.is_coded and 0 <= threshold < len(column.levels) - 1:
            last = math.floor(threshold)
            low, high = np.split(np.arange(len(column.levels)), [last + 1])
            level = one_line(column.levels[last])
            return (
                self._membership(column, low) if len(low) == 1 else f"<= {level}",
                self._membership(column, high) if len(high) == 1 else f"> {level}",
            )
        is_date = column.kind == "date" and abs(threshold) < 2**63
        text = date_text(threshold) if is_date else self.threshold_text(threshold)
        return f"<= {text}", f"> {text}"

    def _set_tests(self, column: Column, codes: Ints) -> tuple[str, str]:
        inside = self._membership(column, codes)
        return inside, ("!" if inside.startswith("=") else "not ") + inside

    def _membership(self, column: Column, codes: Ints) -> str:
        # A converted model may know its categories only as numbers.
        levels = column.levels if column.is_coded else range(int(codes.max(initial=0)) + 1)
        names = [one_line(levels[code]) for code in codes[: self.most_levels].tolist()]
        if len(codes) == 1:
            return f"= {names[0]}"
        names = [f'"{name}"' if "," in name else name for name in names]
        if len(names) < len(codes):
            names.append(f"{len(codes) - len(names):,} more")
        return "in {" + ", ".join(names) + "}"

    def winners(self, node: int) -> list[tuple[int, float]]:
        """Each target's most likely class and its share. Empty unless the leaves hold classes."""
        groups = by_target(self.nodes.values[node], self.nodes.output_sizes)
        return [(int(group.argmax()), float(group.max())) for group in groups]

    def outcome(self, node: int, width: int | None = None) -> str:
        """What a node predicts, such as "Adelie (96%)" or "3.25", or adds to each class's score.

        Given a `width` for labels, only the class that gains most is named.
        """
        if winners := self.winners(node):
            pairs = zip(self.subject.classes, winners, strict=True)
            return ", ".join(f"{one_line(labels[i], width)} ({p:.0%})" for labels, (i, p) in pairs)
        ensemble = self.subject.ensemble
        scale = ensemble.trees.weight[self.tree] if ensemble.combiner == "sum" else 1.0
        # Enough digits to tell the leaves apart, however far from 0 they are.
        texts = [rounded(scale * value, self._digits) for value in self.nodes.values[node]]
        if not self.moves_every_class:
            return ", ".join(texts)
        names = self.subject.output_names(len(texts))
        shown = range(len(texts)) if width is None else [int(self.nodes.values[node].argmax())]
        signs = ["" if text.startswith("-") else "+" for text in texts]
        return ", ".join(f"{one_line(names[i], width)} {signs[i]}{texts[i]}" for i in shown)

    @property
    def moves_every_class(self) -> bool:
        """Whether this is a booster's tree that the classes share."""
        is_wide = self.nodes.values.shape[1] > 1
        return is_wide and bool(self.subject.classes) and not self.nodes.output_sizes

    @cached_property
    def _digits(self) -> int:
        values = self.nodes.values
        size, spread = np.abs(values).max(), np.ptp(values, axis=0).max()
        return min(15, 4 + int(math.log10(max(1, size / spread)))) if spread > 0 else 4

    def rows(self, node: int) -> str:
        return counted(int(self.nodes.n_node_samples[node]), "row")

    def hidden_leaves(self, node: int) -> str:
        """How many leaves lie below a node."""
        last = node
        while not self.is_leaf(last):
            last = self.nodes.children_right[last]
        return f"{(last - node) // 2 + 1:,} leaves"
