"""The rows and figures that a report's sections share. Each is computed when first asked for."""

import dataclasses
from typing import Any

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.explain.curve import out_of_bag_predictions
from quickwood.explain.importance.tables import default_metric, named_groups, permuted, split_table
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.subject import Subject, take_rows, thinned
from quickwood.explain.unseen_rows import Evidence
from quickwood.runtime.arrays import Floats, by_rows
from quickwood.runtime.cached import cached_property
from quickwood.runtime.wording import counted
from quickwood.selection.metrics import Metric

CHARTED_COLUMNS = 6


def sampled(subject: Subject, data: TrainingTable, most: int, walks: float) -> TrainingTable:
    """At most `most` rows, and fewer if they would make more than `walks` walks down a tree."""
    n_trees = subject.core.ensemble.n_trees if subject.core.has_trees else 1000
    n_rows = int(np.clip(walks / max(1, n_trees), 300, most))
    return thinned(subject, data, n_rows)


@dataclasses.dataclass(eq=False)
class Study:
    """A model on a table.

    Whatever uses the targets comes from `judged` on `scored`, rows that it has not seen. The rest
    comes from `subject` on `described`. The two differ if a copy had to be fitted, and the copy has
    category codes of its own, so the rows of one pair are of no use to the other.
    """

    subject: Subject
    data: TrainingTable
    evidence: Evidence
    X: Any  # As the caller gave it.
    validation: str

    @property
    def judged(self) -> Subject:
        return self.evidence.subject

    @property
    def is_out_of_bag(self) -> bool:
        return self.evidence.origin == "out_of_bag"

    @cached_property
    def _predicted(self) -> tuple[TrainingTable, Floats]:
        data = self.evidence.data._replace(matrix=by_rows(self.evidence.data.matrix))
        if self.is_out_of_bag:
            return out_of_bag_predictions(self.judged, sampled(self.judged, data, 100_000, 5e6))
        scored = sampled(self.judged, data, 100_000, 2e7)
        return scored, self.judged.predict(scored.matrix)

    @property
    def scored(self) -> TrainingTable:
        return self._predicted[0]

    @property
    def predictions(self) -> Floats:
        """The scored rows' predictions: a column for each class, or one for a number."""
        return self._predicted[1]

    @property
    def truth(self) -> Floats:
        return self.scored.targets[:, 0]

    @property
    def weights(self) -> Floats:
        return self.scored.weights

    @cached_property
    def is_weighted(self) -> bool:
        return bool((self.data.weights != 1).any())

    @cached_property
    def exposures(self) -> Floats | None:
        return self.judged.exposures(self.scored.matrix)

    @cached_property
    def metric(self) -> Metric:
        return default_metric(self.judged, self.scored)

    def scored_column(self, number: int) -> Floats:
        return take_rows(self.scored.matrix[:, [number]], slice(None))[:, 0]

    def sample_note(self, rows: TrainingTable) -> list[str]:
        """A sentence, if these are not all of the table's rows."""
        n_rows, n_all = len(rows.targets), len(self.data.targets)
        return [f"On {n_rows:,} of the {counted(n_all, 'row')}."] if n_rows < n_all else []

    def _few(self, rows: TrainingTable) -> TrainingTable:
        """As many rows as can be predicted again for each column."""
        return sampled(
            self.subject, rows, 5000, 2e6 / max(1, len(self.subject.schema.columns) / 50)
        )

    @cached_property
    def shuffled(self) -> TrainingTable:
        """The part of `scored` whose columns are shuffled."""
        return self._few(self.scored)

    @cached_property
    def described(self) -> TrainingTable:
        if self.evidence.held_out:
            return sampled(self.subject, self.data, 100_000, 2e7)
        return self.scored

    @cached_property
    def explained(self) -> TrainingTable:
        """The part of `described` that dependence and SHAP values are taken from."""
        return self._few(self.described)

    @cached_property
    def importances(self) -> NamedArrays:
        groups = named_groups(self.subject, None)
        table = split_table(self.subject, groups)
        return permuted(self.judged, self.shuffled, groups, self.is_out_of_bag, None, 3, 0, table)

    @cached_property
    def ranked(self) -> list[int]:
        """The user's columns, most important first."""
        groups = named_groups(self.subject, None)
        return [int(groups[name][0]) for name in self.importances["column"]]

    @property
    def charted(self) -> list[int]:
        """The columns that get a chart each."""
        texts = self.subject.schema.text_sources | self.judged.schema.text_sources
        return [column for column in self.ranked[:CHARTED_COLUMNS] if column not in texts]
