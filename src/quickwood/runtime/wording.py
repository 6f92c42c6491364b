"""Counts and lists in messages."""

from collections.abc import Callable, Iterable
from typing import Any


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(items: Iterable[Any], most: int, spell: Callable[[Any], str] = repr) -> str:
    """So many of the items, and how many more there are."""
    items = list(items)
    rest = f" and {len(items) - most:,} more" * (len(items) > most)
    return ", ".join(map(spell, items[:most])) + rest
