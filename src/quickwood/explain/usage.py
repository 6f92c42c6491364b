"""Notes on what a model cannot learn from: columns that it never reads, and values new to it."""

from collections.abc import Mapping

import numpy as np

from quickwood.data.training import TrainingTable, level_counts
from quickwood.data.values import is_missing
from quickwood.explain.importance.splits import split_counts
from quickwood.explain.subject import Subject, by_user_column
from quickwood.explain.wording import one_line
from quickwood.runtime.arrays import Bools
from quickwood.runtime.wording import first_few

_LARGE_SHARE = 0.2
_MOST_LISTED = 8


def used_columns(subject: Subject) -> Bools:
    """For each of the user's columns, whether some split depends on it."""
    if not subject.has_trees:
        return np.ones(len(subject.schema.columns), bool)
    return by_user_column(subject.schema, split_counts(subject.ensemble)) > 0


def unused_notes(subject: Subject) -> list[str]:
    """One note for the columns that have nothing to split on, and one for the rest."""
    by_reason: dict[str, list[str]] = {}
    is_used = used_columns(subject)
    if subject.has_trees:
        is_used[[source.column for source in subject.ensemble.offset_columns]] = True
    for index in np.flatnonzero(~is_used).tolist():
        column = subject.schema.columns[index]
        is_blank = (
            column.is_coded and not column.levels and index not in subject.schema.text_sources
        )
        reason = "no value is common enough to learn from" if is_blank else "no tree splits there"
        by_reason.setdefault(reason, []).append(one_line(column.name, 40))
    return [
        f"the model does not use {first_few(names, _MOST_LISTED, str)}: {reason}"
        for reason, names in by_reason.items()
    ]


def feature_notes(subject: Subject) -> list[str]:
    """Which columns are read as free text, and which are not used."""
    names = [one_line(subject.schema.names[i], 40) for i in sorted(subject.schema.text_sources)]
    return [f"the model learns from the words of {name}" for name in names] + unused_notes(subject)


def unseen_notes(subject: Subject, shares: Mapping[int, float]) -> list[str]:
    """A note for each used column with a large share of values that the model has no level for."""
    is_used = used_columns(subject)
    return [
        f"in {one_line(subject.schema.names[index], 40)}, {share:.0%} of the values were absent or "
        "rare in training, and count as missing"
        for index, share in shares.items()
        if share >= _LARGE_SHARE and is_used[index]
    ]


def unseen_shares(data: TrainingTable) -> dict[int, float]:
    """Each category column's share of values with no level. Free text, always new, has none."""
    schema, shares = data.schema, {}
    if data.source is None or schema.is_numeric:
        return {}
    for index, position in enumerate(schema.positions(data.source)):
        if schema.columns[index].levels and index not in schema.text_sources:
            values = data.source.values(position, True)
            n_given = level_counts(values)[[not is_missing(one) for one in values.levels]].sum()
            n_known = np.count_nonzero(~np.isnan(data.matrix[:, index]))
            shares[index] = float(1 - n_known / n_given) if n_given else 0.0
    return shares
