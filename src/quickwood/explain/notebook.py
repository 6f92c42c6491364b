"""The short summary that a fitted model shows in a notebook."""

import html
import math
from collections.abc import Iterable, Iterator

from quickwood.explain.subject import Subject
from quickwood.explain.wording import one_line, rounded
from quickwood.model.fitted import FittedModel
from quickwood.runtime.wording import counted, first_few

_MOST_LISTED = 6
_CHOSEN = ("learning_rate", "max_leaf_nodes", "min_samples_leaf", "half_life")
_CELL = 'style="text-align: left; vertical-align: top; white-space: normal"'


def _listed(items: Iterable[object]) -> str:
    return first_few(items, _MOST_LISTED, lambda item: one_line(item, 40))


def _what_it_read(model: FittedModel) -> Iterator[tuple[str, str]]:
    if (schema := model.own_schema) is None:
        return
    roles = dict.fromkeys(schema.text_sources, "free text")
    for source in model.ensemble.offset_columns if model.has_trees else ():
        roles[source.column] = "exposure" if source.is_exposure else "offset"
    if not model.takes_encoded:  # Its members read the values, each in its own way.
        yield "Read", f"{counted(len(schema.columns), 'column')}: {_listed(schema.names)}"
    elif schema.is_numeric and not schema.has_names and not roles:
        yield "Read", counted(len(schema.columns), "number column")
    else:
        by_kind: dict[str, list[str]] = {}
        for number, column in enumerate(schema.columns):
            by_kind.setdefault(roles.get(number, column.kind), []).append(column.name)
        for kind, names in by_kind.items():
            yield "Read", f"{counted(len(names), f'{kind} column')}: {_listed(names)}"
    if len(model.classes) == 1:
        yield "Classes", _listed(model.classes[0].tolist())
    elif model.n_targets > 1:
        yield "Targets", f"{model.n_targets:,}"


def _what_it_chose(model: FittedModel) -> Iterator[tuple[str, str]]:
    if not model.has_trees:
        yield "Members", _listed(member.recipe.name for member in model.members)
        return
    ensemble, chosen = model.ensemble, model.records.get("params_", {})
    size = f"{ensemble.n_trees:,}, with {len(ensemble.trees.leaf_value):,} leaves in all"
    n_averaged = 1 + len(chosen.get("averaged_with", ()))
    yield "Trees", size + f"; an average of {n_averaged} models" * (n_averaged > 1)
    given = model.recipe.parameters
    names = [name for name in _CHOSEN if chosen.get(name) not in (None, given.get(name))]
    if names:
        yield "Chose", ", ".join(f"{name}={chosen[name]:.3g}" for name in names)
    if ensemble.derived:
        subject = Subject(model, model.schema, model.classes)
        numbers = range(ensemble.n_columns, ensemble.n_columns + len(ensemble.derived))
        yield "Derived", _listed(subject.column(number, rounded).name for number in numbers)


def _booster_score(model: FittedModel, first: float, best: float) -> str:
    """A booster records its negated loss, without the factors and terms that no tree can change."""
    parameters = model.recipe.parameters
    scoring, loss = parameters.get("scoring") or "loss", str(parameters.get("loss"))
    if scoring != "loss":
        name = f"{scoring if isinstance(scoring, str) else 'score'} (higher is better)"
    elif loss in ("poisson", "gamma", "tweedie"):
        return f"deviance {rounded(2 * (best - first))} lower than before the first tree"
    elif loss == "squared_error":
        name, first, best = "RMSE", math.sqrt(-2 * first), math.sqrt(-2 * best)
    elif loss == "absolute_error":
        name, first, best = "mean absolute error", -2 * first, -2 * best
    elif loss in ("log_loss", "quantile"):
        name, first, best = "pinball loss" if loss == "quantile" else "log loss", -first, -best
    else:
        name = "score (higher is better)"
    return f"{name} {rounded(best)}, from {rounded(first)} before the first tree"


def _held_out(model: FittedModel) -> Iterator[tuple[str, str]]:
    records = model.records
    if len(scores := records.get("validation_score_", ())):
        yield "Held out", _booster_score(model, scores[0], max(scores))
        if rows := records.get("params_", {}).get("validated_on"):
            yield "Validated on", one_line(rows)
    elif "oob_score_" in records:
        usual = {"classification": "accuracy", "regression": "R²"}.get(model.task.name, "score")
        name = "score" if callable(model.recipe.parameters.get("oob_score")) else usual
        yield "Out of bag", f"{name} {rounded(records['oob_score_'], 3)}"
    else:
        can_ask = model.has_bags and "oob_score" in model.recipe.parameters
        yield "Held out", "no score was kept" + "; oob_score=True gives one" * can_ask


def summary_html(model: FittedModel, heading: str) -> str:
    """A table of what the model read, what it chose and its held-out score. All text is escaped."""
    rows, last = [], ""
    for name, text in [*_what_it_read(model), *_what_it_chose(model), *_held_out(model)]:
        cells = f"<th {_CELL}>{name * (name != last)}</th><td {_CELL}>{html.escape(text)}</td>"
        rows.append(f"<tr>{cells}</tr>")
        last = name
    title = html.escape(one_line(" ".join(heading.split()), 300))
    # The classes keep a notebook from reading what lies between two dollar signs as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<code>{title}</code><table>{''.join(rows)}</table></div>"
    )
