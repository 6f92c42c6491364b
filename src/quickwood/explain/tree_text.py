"""Trees as text, as Graphviz graphs and as a table of nodes."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.outline import Outline
from quickwood.explain.subject import check_count, subject_of
from quickwood.explain.wording import exact
from quickwood.runtime.docstrings import described
from quickwood.runtime.files import atomic_write


def _outlines(
    model: Any,
    tree: int | None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    decimals: int | None = None,
) -> Iterator[Outline]:
    subject = subject_of(model, feature_names, class_names)
    if decimals is not None:
        check_count("decimals", decimals, 0)
    threshold_text = exact if decimals is None else f"{{:.{decimals}f}}".format
    for number in range(subject.ensemble.n_trees) if tree is None else [tree]:
        yield Outline(subject, number, threshold_text)


@described(tree=("int or None", "The tree's position in the model, or None for every tree."))
def export_text(
    model: Any,
    tree: int | None = 0,
    *,
    max_depth: int | None = 10,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    decimals: int | None = None,
) -> str:
    """Write a tree's rules as text.

    Returns
    -------
    text : str

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor().fit({"age": [20, 60]}, [300, 100])
    >>> "age <= 40" in qw.export_text(tree)
    True
    """
    lines = []
    for outline in _outlines(model, tree, feature_names, class_names, decimals):
        lines += [outline.title] if outline.title else []
        for branch in outline.walk(max_depth):
            node, line = branch.node, "|   " * (branch.depth - 1) + "|--- "
            line = line + branch.condition if branch.depth else "all rows"
            if outline.is_leaf(node):
                lines.append(f"{line}: {outline.outcome(node)}; {outline.rows(node)}")
            elif branch.depth == max_depth:
                lines.append(f"{line}: ... {outline.hidden_leaves(node)}; {outline.rows(node)}")
            elif branch.depth:
                lines.append(line)
    return "".join(line + "\n" for line in lines)


def _quoted(*lines: str) -> str:
    """A DOT string, in which backslashes and HTML entities would be read as markup."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines if line) + '"'


@described(out_file=("str or path", "A file to write it to as well."))
def export_graphviz(
    model: Any,
    out_file: str | os.PathLike[str] | None = None,
    *,
    tree: int = 0,
    max_depth: int | None = None,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    decimals: int | None = None,
) -> str:
    """Write one tree in Graphviz's DOT language.

    Returns
    -------
    dot : str

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor().fit({"age": [20, 60]}, [300, 100])
    >>> qw.export_graphviz(tree).startswith("digraph")
    True
    """
    check_count("tree", tree, 0)
    (outline,) = _outlines(model, tree, feature_names, class_names, decimals)
    lines = [
        f'graph [label={_quoted(outline.title)}, labelloc=t, fontname="Helvetica"];',
        'node [shape=box, style=rounded, fontname="Helvetica"];',
        'edge [fontname="Helvetica"];',
    ]
    for branch in outline.walk(max_depth):
        node = branch.node
        if outline.is_leaf(node):
            top, style = "", ', style="rounded,filled", fillcolor="#e3edf7"'
        elif branch.depth == max_depth:
            top, style = f"... {outline.hidden_leaves(node)}", ', style="rounded,dashed"'
        else:
            top, style = outline.column_name(node), ""
        lines.append(
            f"{node} [label={_quoted(top, outline.outcome(node), outline.rows(node))}{style}];"
        )
        if branch.depth:
            test = _quoted(branch.test, "or missing" * branch.takes_missing)
            lines.append(f"{branch.parent} -> {node} [label={test}];")
    graph = "digraph tree {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
    if out_file is not None:
        with atomic_write(out_file) as file:
            file.write(graph.encode())
    return graph


@described(
    tree=("int", "The position of one tree; by default all."),
    backend=('"pandas", "polars" or "pyarrow"', "The library of the frame."),
)
def to_frame(model: Any, tree: int | None = None, *, backend: str = "pandas") -> Any:
    """List the nodes of a model's trees.

    Returns
    -------
    nodes : frame
        A row for each node.

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor().fit({"age": [20, 60]}, [300, 100])
    >>> len(qw.to_frame(tree))
    3
    """
    parts = [_node_columns(outline) for outline in _outlines(model, tree)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return NamedArrays(columns).to_frame(backend)


def _node_columns(outline: Outline) -> dict[str, Any]:
    nodes, subject = outline.nodes, outline.subject
    branches = list(outline.walk(None, keep_empty=True))
    node = np.array([branch.node for branch in branches])
    is_leaf = nodes.children_left[node] < 0
    names = [
        subject.column(number).name if number >= 0 else None
        for number in nodes.feature[node].tolist()
    ]
    values = nodes.values[node].T
    value_names = [f"value {name}" for name in subject.output_names(len(values))]
    trees = subject.ensemble.trees
    return {
        "tree": np.full(len(node), outline.tree),
        "tree_weight": np.full(len(node), trees.weight[outline.tree]),
        "output": np.full(len(node), trees.output[outline.tree]),
        "node": node,
        "parent": np.array([branch.parent for branch in branches]),
        "depth": np.array([branch.depth for branch in branches]),
        "condition": np.array([b.condition if b.depth else None for b in branches], object),
        "is_leaf": is_leaf,
        "column": np.array(names, object),
        "threshold": np.where(is_leaf, np.nan, nodes.threshold[node]),
        "rows": nodes.n_node_samples[node],
        "weight": nodes.weighted_n_node_samples[node],
        "impurity": nodes.impurity[node],
        "gain": outline.gains[node],
        **dict(zip(value_names if len(values) > 1 else ["value"], values, strict=True)),
    }
