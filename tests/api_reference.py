"""Writes docs/api.md from the docstrings: `python tests/api_reference.py`."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import quickwood as qw
import quickwood.dask
import quickwood.serve
from quickwood.estimators.registry import ESTIMATORS

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """\
# API reference

Every name is an attribute of `quickwood`, imported here as `qw`; `qw.__version__` is the release.
`help()` on any of them gives the same text, with an example. `python tests/api_reference.py` writes
this page from the docstrings.

Parameters are given by keyword unless a signature shows otherwise. [The guide](guide.md#input) says
what `X`, `y` and weights may be. Estimators also have scikit-learn's `get_params`, `set_params` and
metadata routing, those with `transform` its `fit_transform` and `set_output`, and boosters and
AdaBoost its [`set_callbacks`](watching.md#callbacks). An attribute that is not listed here is
internal.
"""
SERVING = """\
These [need only NumPy](serving.md#with-numpy-alone). A served model has `predict`, `predict_one`,
`predict_proba`, `predict_quantiles`, `classes_`, `metadata_` and `n_jobs`, as the estimators do.
"""
CLUSTERS = """\
With the `dask` extra, `import quickwood.dask` gives {names}. They have the parameters above, fit on
Dask frames and arrays, and predict on them lazily. Their `to_local()` gives the ordinary model. See
[scaling out](scaling-out.md).
"""
SCIKIT_LEARNS = re.compile(
    r"[gs]et_params|get_metadata_routing|set_\w+_request|set_output|set_callbacks|fit_transform"
)


def sections(thing):
    """A numpydoc docstring's sections by their headings. The summary's is empty."""
    parts = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(thing) or "")
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def entries(section):
    """The name, kind and description of each item."""
    found = re.findall(r"(?m)^(\S.*?)(?: : (.*))?$((?:\n {4}.*)*)", section)
    return [(name, kind, " ".join(text.split())) for name, kind, text in found]


def methods(kind):
    """An estimator's own public methods, by name."""
    found = inspect.getmembers(kind, inspect.isfunction)
    return {n: f for n, f in found if not n.startswith("_") and not SCIKIT_LEARNS.fullmatch(n)}


def signature(name, function):
    given = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    plain = [one.replace(annotation=one.empty) for one in given]
    return f"`{name}{inspect.Signature(plain)}`".replace("'", '"')


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines) if rows else ""


def parameter_rows(thing):
    for name, kind, text in entries(sections(thing).get("Parameters", "")):
        valid, _, default = kind.partition(", default=")
        yield f"`{name}={default}`" if default else f"`{name}`", valid, text


def attribute_rows(kind):
    return [(f"`{name}`", text) for name, _, text in entries(sections(kind)["Attributes"])]


def answer(function):
    found = sections(function)
    parts = entries(found.get("Returns") or found.get("Yields", ""))
    text = " ".join(
        f"`{n}`{f': {kind}' if kind else ''}. {text}".strip() for n, kind, text in parts
    )
    return f"{'Returns' if 'Returns' in found else 'Yields'} {text}" if text else ""


def method_rows(kind):
    for name, method in methods(kind).items():
        yield signature(name, method), " ".join(f"{sections(method)['']} {answer(method)}".split())


def argument_rows(kind):
    for method in methods(kind).values():
        for name, valid, text in parameter_rows(method):
            yield name, valid.removesuffix(", optional"), text


TABLES = [
    (parameter_rows, ["Parameter", "Values", "Meaning"]),
    (method_rows, ["Method", "Does"]),
    (argument_rows, ["Argument", "Is", "Meaning"]),
    (attribute_rows, ["Fitted attribute", "Holds"]),
]


def tables(kinds, everyone):
    """What these have and not `everyone` does, with a mark on what only some of them have."""
    for rows_of, headings in TABLES:
        shared = set.intersection(*(set(rows_of(k)) for k in everyone)) if everyone else set()
        owners = defaultdict(set)
        for kind in kinds:
            for row in rows_of(kind):
                owners[row].add(kind._task.name)
        tasks = {kind._task.name for kind in kinds}
        rows = [
            (row[0] + ("" if own == tasks else f" ({', '.join(sorted(own))})"), *row[1:])
            for row, own in owners.items()
            if row not in shared and (everyone or all(row in set(rows_of(k)) for k in kinds))
        ]
        yield table(headings, rows)


def constructor(kind):
    given = inspect.signature(kind).parameters.values()
    leading = [one.name for one in given if one.kind is one.POSITIONAL_OR_KEYWORD]
    return f"`{kind.__name__}({', '.join([*leading, '*', '...'])})`"


def other_names(module, skipped):
    for name in sorted(set(module.__all__) - set(skipped), key=lambda n: (n[0].isupper(), n)):
        thing = getattr(module, name)
        yield f"### {name}\n"
        if inspect.isfunction(thing):
            yield f"{signature(name, thing)}\n"
        yield f"{sections(thing)['']}\n"
        yield table(TABLES[0][1], list(parameter_rows(thing)))
        yield answer(thing) and f"{answer(thing)}\n"


def page():
    families = defaultdict(list)
    for (family, _), name in ESTIMATORS.items():
        families[family].append(getattr(qw, name))
    everyone = [kind for kinds in families.values() for kind in kinds]
    parts = [INTRODUCTION, "## Every estimator\n", *tables(everyone, [])]
    for kinds in families.values():
        parts.append(f"## {', '.join(kind.__name__ for kind in kinds)}\n")
        summaries = (" ".join(sections(kind)[""].split()) for kind in kinds)
        parts.append(
            "".join(
                f"- {constructor(k)}: {text}\n" for k, text in zip(kinds, summaries, strict=True)
            )
        )
        parts += tables(kinds, everyone)
    parts += ["## Functions\n", *other_names(qw, ESTIMATORS.values())]
    parts += ["## quickwood.serve\n", SERVING, *other_names(quickwood.serve, [])]
    on_dask = [name for name in quickwood.dask.__all__ if name in ESTIMATORS.values()]
    parts += ["## quickwood.dask\n", CLUSTERS.format(names=", ".join(f"`{n}`" for n in on_dask))]
    return "\n".join(filter(None, [*parts, *other_names(quickwood.dask, on_dask)]))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
