"""Builds the Parameters sections of public docstrings, so that each argument is described once."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# The arguments that several public functions and methods take: what each is, and what it means.
_ARGUMENTS = {
    "X": (
        "frame, array or sparse matrix",
        "A row for each case. It may hold text, dates and gaps. After the fit, a frame's columns "
        "are matched by name.",
    ),
    "y": ("array or frame", "Each row's label or number, in a column for each target."),
    "sample_weight": ("array of shape (rows,)", "How much each row counts; 0 leaves it out."),
    "model": ("estimator", "A fitted Quickwood model."),
    "row": ("dict, series, or table of one row", "The row to explain."),
    "column": ("str or int", "The column's name or position."),
    "output": ("label or int", "The class to explain, or the target by its position."),
    "top": ("int", "How many of the most important columns to show."),
    "max_rows": ("int", "A larger table is sampled down to this many rows."),
    "tree": ("int", "The tree's position in the model."),
    "max_depth": ("int", "How many levels of the tree to show."),
    "feature_names": ("list of str", "Names to show in place of the columns' own."),
    "class_names": ("list of str", "Names to show in place of the labels in `classes_`."),
    "decimals": ("int", "Digits to round thresholds to. Without it they are exact."),
    "groups": (
        "dict of lists of columns",
        "Columns to shuffle together, by a name for each group.",
    ),
    "scoring": (
        "str or scorer",
        "A scikit-learn scorer; by default, the score that suits the loss.",
    ),
    "n_repeats": ("int", "How many times each column is shuffled."),
    "random_state": ("int, RandomState or None", "Seeds the shuffles."),
    "validation": (
        '"auto", "random" or "latest"',
        'Which rows of a training table are held out. "auto" takes the latest if the rows are in '
        "time order.",
    ),
    "ax": ("matplotlib.axes.Axes", "Where to draw; by default in a new figure."),
    "offset": (
        "float, or array of shape (rows,) or (rows, classes)",
        "Added to each row's raw score. A model that was fitted with one needs one to predict.",
    ),
}


@functools.cache
def entry(heading: str, description: str) -> str:
    """One item of a numpydoc section."""
    text = textwrap.fill(description, 88, initial_indent="    ", subsequent_indent="    ")
    return f"{heading}\n{text}"


def with_sections(docstring: str | None, **sections: list[str]) -> str:
    """The docstring with more numpydoc sections, which go before its own."""
    summary, *rest = re.split(r"\n\n(?=\w+\n-+\n)", inspect.cleandoc(docstring or ""), maxsplit=1)
    added = ["\n".join([name, "-" * len(name), *lines]) for name, lines in sections.items()]
    return "\n\n".join([summary, *added, *rest])


def described(**own: tuple[str, str]) -> Callable[[Function], Function]:
    """Give a function its Parameters section. `own` has the arguments that only it takes."""

    def describe(function: Function) -> Function:
        entries = []
        for argument in inspect.signature(function).parameters.values():
            if argument.name == "self":
                continue
            kind, text = own.get(argument.name) or _ARGUMENTS[argument.name]
            stars = "**" if argument.kind is argument.VAR_KEYWORD else ""
            if argument.default is not argument.empty:
                default = repr(argument.default).replace("'", '"')
                kind += ", optional" if argument.default is None else f", default={default}"
            entries.append(entry(f"{stars}{argument.name} : {kind}", text))
        function.__doc__ = with_sections(function.__doc__, Parameters=entries)
        return function

    return describe
