"""Declares a parameter or a fitted attribute once. Its checks and its help both come from there."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Sized
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from quickwood.runtime.docstrings import entry, with_sections

Class = TypeVar("Class", bound=type)


class Values(NamedTuple):
    """A kind of value that a parameter takes."""

    text: str
    accepts: Callable[[Any], bool]


def whole(least: int, most: float = math.inf) -> Values:
    """Whole numbers in a closed range."""
    text = f"int >= {least}" if most == math.inf else f"int in [{least}, {most}]"
    return Values(text, lambda value: isinstance(value, Integral) and least <= int(value) <= most)


def number(interval: str, takes_whole: bool = True) -> Values:
    """Numbers in an interval such as "(0, 1]". A share takes no int, which would be a count."""
    low, high = map(float, interval[1:-1].split(","))
    ends = [end for end, bracket in [(low, interval[0]), (high, interval[-1])] if bracket in "[]"]

    def accepts(value: Any) -> bool:
        is_number = isinstance(value, Real) and (takes_whole or not isinstance(value, Integral))
        return is_number and (low < value < high or value in ends)

    return Values(f"float in {interval}", accepts)


def instance(text: str, *kinds: type) -> Values:
    return Values(text, lambda value: isinstance(value, kinds))


def having(text: str, *methods: str) -> Values:
    """Objects that have these methods."""
    return Values(text, lambda value: all(callable(getattr(value, m, None)) for m in methods))


COUNT = whole(1)
SHARE = number("(0, 1]", takes_whole=False)
POSITIVE = number("(0, inf)")
NOT_NEGATIVE = number("[0, inf)")
BOOL = instance("bool", bool, np.bool_)
INT, STR = instance("int", Integral), instance("str", str)
DICT, LIST = instance("dict", dict), instance("list", list, tuple)
FUNCTION = Values("function", callable)
ARRAY = Values("array", lambda value: isinstance(value, Sized) and not np.isscalar(value))
ITERABLE = Values("iterable", lambda value: isinstance(value, Iterable) and not np.isscalar(value))


def _exactly(word: str | None) -> Values:
    text = "None" if word is None else f'"{word}"'
    return Values(text, lambda value: isinstance(value, str | None) and value == word)


class Parameter(NamedTuple):
    """What a parameter does, and the values that it takes."""

    description: str
    valid: tuple[Values, ...]

    @property
    def valid_text(self) -> str:
        *others, last = (values.text for values in self.valid)
        return f"{', '.join(others)} or {last}" if others else last


def parameter(
    description: str, *valid: Values | str | None, default: Any, kw_only: bool = True
) -> Any:
    """A field of an `@estimator`. Among the `valid` values, a word or None stands for itself."""
    kinds = tuple(one if isinstance(one, Values) else _exactly(one) for one in valid)
    metadata = {Parameter: Parameter(description, kinds)}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


def same_as(owner: Any, name: str, *, default: Any, kw_only: bool = True) -> Any:
    """A field that is described and checked as the one of this name in another class."""
    metadata = owner.__dataclass_fields__[name].metadata
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


class InvalidParameterError(ValueError, TypeError):
    """A parameter has a value that it does not take."""


def check_parameters(model: Any, skipped: Collection[str] = ()) -> None:
    """Refuse the first parameter whose value is not one that it is declared to take."""
    for field in dataclasses.fields(model):
        declared, value = field.metadata.get(Parameter), getattr(model, field.name)
        if declared is None or field.name in skipped:
            continue
        if not any(one.accepts(value) for one in declared.valid):
            raise InvalidParameterError(
                f"The {field.name!r} parameter of {type(model).__name__} must be "
                f"{declared.valid_text}. Got {value!r} instead."
            )


class Recorded:
    """A fitted attribute that the fit leaves among the model's records."""

    def __init__(self, description: str) -> None:
        self.__doc__ = description

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if self._name not in model._model.records:
            raise AttributeError(f"This {type(model).__name__} has no {self._name}. {self.__doc__}")
        return model._model.records[self._name]


def document(kind: Any) -> None:
    """Add Parameters and Attributes to the docstring of an estimator's class."""
    parameters = []
    for field in sorted(dataclasses.fields(kind), key=lambda field: field.kw_only is True):
        declared, default = field.metadata[Parameter], repr(field.default).replace("'", '"')
        heading = f"{field.name} : {declared.valid_text}, default={default}"
        parameters.append(entry(heading, declared.description))
    attributes = [
        entry(name, " ".join((getattr(kind, name).__doc__ or "").split()))
        for name in dir(kind)
        if name.endswith("_") and not name.startswith("_")
    ]
    kind.__doc__ = with_sections(kind.__doc__, Parameters=parameters, Attributes=attributes)


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(parameter, same_as))
def estimator(kind: Class) -> Class:
    """Give a class an `__init__` of its declared parameters, and put them in its help."""
    document(dataclasses.dataclass(eq=False, repr=False, kw_only=True)(kind))
    return kind
