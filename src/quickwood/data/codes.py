"""Finds the codes of a fitted column's levels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from quickwood.data.values import Level, as_level, codes_in
from quickwood.runtime.arrays import Array
from quickwood.runtime.cached import cached_property

LEVELS_A_ROW = 8  # With more, rows cannot repay Arrow and Polars for hashing every level.


def wrong_kind(found: str, fitted: str) -> ValueError:
    return ValueError(f"it holds {found}, but the model was fitted on {fitted}")


class Codes(dict[Any, float]):
    """A column's codes by level. Known text is found without running any Python."""

    def __init__(self, levels: Sequence[Level]) -> None:
        super().__init__(zip(levels, map(float, range(len(levels))), strict=True))
        self._levels = levels
        self._fitted_text = {issubclass(kind, str) for kind in set(map(type, levels))}

    def __missing__(self, value: Any) -> float:
        level = value if type(value) is str else as_level(value)
        if level in self:
            return self[level]
        is_text = isinstance(level, str)
        if level is not None and self._fitted_text == {not is_text}:
            found, fitted = ("text", "numbers or booleans") if is_text else ("numbers", "text")
            raise wrong_kind(f"{found}, such as {level!r}", fitted)
        return math.nan

    def encoder(self) -> Callable[[Any], float]:
        return self.__getitem__ if self._fitted_text == {True} else self.__missing__

    def of_levels(self, levels: Sequence[Any] | Array) -> Sequence[float] | Array:
        if True in self._fitted_text and set(map(type, levels)) == {str}:
            return codes_in(self, levels)
        return list(map(self.encoder(), levels))

    @cached_property
    def is_text(self) -> bool:
        """Whether the levels are distinct UTF-8 strings, which Arrow and Polars can look up."""
        try:
            "".join(self).encode()
        except (TypeError, UnicodeEncodeError):
            return False
        return len(self) == len(self._levels)

    @cached_property
    def for_arrow(self) -> Any:
        import pyarrow as pa

        return pa.array(self._levels, pa.large_string())

    @cached_property
    def for_polars(self) -> Any:
        import polars as pl

        return pl.Enum(list(self))
