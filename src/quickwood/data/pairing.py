"""Checks that the pandas arguments of one call list their rows in the same order."""

from typing import Any

from quickwood.data.tables import is_instance


def refuse_reordered(**arguments: Any) -> None:
    """Raise ValueError if two of the arguments have one pandas index in different orders.

    Rows are paired by position, where pandas would pair them by label. Indexes with different
    labels say nothing about the pairing, so they pass.
    """
    seen: dict[str, Any] = {}
    for name, given in arguments.items():
        if not is_instance(given, "pandas", "DataFrame", "Series"):
            continue
        for other, index in seen.items():
            if _is_reordered(index, given.index):
                raise ValueError(
                    f"{other} and {name} have the same index in different orders, but rows are "
                    f"paired by position. Pass {name}.loc[{other}.index] to pair them by label, "
                    f"or {name}.to_numpy() if they are in the right order already"
                )
        seen[name] = given.index


def _is_reordered(first: Any, second: Any) -> bool:
    if len(first) != len(second) or first.nlevels != second.nlevels or first.equals(second):
        return False
    codes, _ = first.append(second).factorize()
    ours, theirs = codes[: len(first)].copy(), codes[len(first) :].copy()
    if (ours == theirs).all():  # Equal labels of two types, such as int64 and Int64.
        return False
    ours.sort()
    theirs.sort()
    return bool((ours == theirs).all())
