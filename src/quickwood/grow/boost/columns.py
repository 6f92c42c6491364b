"""Which columns a node may split on: column sampling and interaction constraints."""

from quickwood.grow.boost.state import NONE, Search, Tree
from quickwood.runtime.arrays import Array, Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw_below


@subroutine
def _sample(items: Ints, share: float, key: int) -> int:
    """Shuffle that share of the items, rounded up, to the front, and count them."""
    count = len(items) - int((1 - share) * len(items) + 1e-9)
    count += count == 0 and len(items) > 0
    for i in range(count if count < len(items) else 0):
        pick = i + draw_below(key, -2 - i, len(items) - i)
        items[i], items[pick] = items[pick], items[i]
    return count


@inline
def sample_tree_columns(tree: Tree, key: int) -> None:
    if tree.rules.column_share_by_tree < 1:
        for column in range(len(tree.columns)):
            tree.tree_columns[column] = column
        tree.progress[0].n_columns = _sample(
            tree.tree_columns, tree.rules.column_share_by_tree, key
        )
    else:
        tree.progress[0].n_columns = len(tree.columns)


@inline
def _mark_path(tree: Tree, number: int, mark: int) -> int:
    """Set `on_path` to `mark` for the columns split above the node, and count the changes."""
    n_changed, number = 0, tree.nodes[number].parent
    while number != NONE:
        node = tree.nodes[number]
        n_changed += tree.on_path[node.column] != mark
        tree.on_path[node.column], number = mark, node.parent
    return n_changed


@inline
def _allow_interactions(tree: Tree, number: int, allowed: Array) -> None:
    """Mark the columns that the interaction constraints allow after the node's path."""
    rules, n_on_path = tree.rules, _mark_path(tree, number, 1)
    is_full = 0 < rules.max_path_columns <= n_on_path
    for column in range(len(allowed)):
        allowed[column] = tree.on_path[column] if is_full else len(rules.group_start) == 0
    for group in range(len(rules.group_start) - 1):
        members = rules.group_columns[rules.group_start[group] : rules.group_start[group + 1]]
        n_shared = 0
        for i in range(len(members)):
            n_shared += tree.on_path[members[i]]
        for i in range(len(members) if n_shared == n_on_path else 0):
            allowed[members[i]] = 1
    _mark_path(tree, number, 0)


@subroutine
def allow_columns(tree: Tree, search: Search, side: int, number: int) -> None:
    """Mark in `search.allowed` the columns that the node may split on.

    With no sampling or constraint, it stays all ones.
    """
    rules, n_columns = tree.rules, len(tree.columns)
    is_sampled = rules.column_share_by_tree < 1 or rules.column_share_by_split < 1
    if not is_sampled and len(rules.group_start) == 0 and rules.max_path_columns == 0:
        return
    allowed, n_allowed = search.allowed[side * n_columns :][:n_columns], 0
    _allow_interactions(tree, number, allowed)
    for i in range(tree.progress[0].n_columns):
        tree.shuffled[n_allowed] = tree.tree_columns[i]
        n_allowed += allowed[tree.tree_columns[i]]
    for column in range(n_columns):
        allowed[column] = 0
    key = tree.nodes[number].key
    for i in range(_sample(tree.shuffled[:n_allowed], rules.column_share_by_split, key)):
        allowed[tree.shuffled[i]] = 1
