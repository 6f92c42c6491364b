"""What the one fit procedure needs from wherever the rows are: threads, a GPU or a cluster."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from quickwood.grow.boost.rounds import Run
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Floats
from quickwood.selection.config import Config
from quickwood.selection.drift import Clock


class Learner(NamedTuple):
    """One model in training."""

    run: Run
    trees: Callable[[int, float], Trees]  # Its first so many rounds, as that share of an average.


class HeldOut(NamedTuple):
    """The held-out rows' targets and weights, in the units of the back end's objective."""

    targets: Floats
    weights: Floats


class TrainingSet(Protocol):
    """The rows of one fold, or all rows, with their first scores and derived columns."""

    @property
    def share_seen(self) -> float:
        """The share of the table's rows that it trains on."""

    @property
    def held_out(self) -> HeldOut | None:
        """None if there are no such rows, or if no one process has their scores."""

    def held_out_losses(self, raw: Floats) -> Floats:
        """At these raw scores of the `held_out` rows, the weighted loss of each row or query."""

    def makes_a_difference(self, config: Config, changed: Config) -> bool:
        """False if the change is only to columns that these rows do not have."""

    def start(self, config: Config, seed: int, n_threads: int) -> Learner: ...

    def ensemble(self, trees: Trees, configs: Sequence[Config]) -> Ensemble:
        """The average of learners of these configs, which have these trees between them."""


class Backend(Protocol):
    """A table to boost on. `configs` are all the settings that its training sets must serve."""

    @property
    def objective(self) -> Objective:
        """The loss, for the targets divided by `unit`."""

    @property
    def unit(self) -> float: ...

    @property
    def n_rows(self) -> int: ...

    @property
    def is_ordered(self) -> bool:
        """Whether it is validated on later rows."""

    @property
    def clock(self) -> Clock | None:
        """The column that puts the rows in time order, if a tree may freely split on it."""

    @property
    def n_threads(self) -> int:
        """That its training sets may share, each in use by one thread at a time."""

    def folds(self, configs: list[Config], deadline: float) -> list[TrainingSet]:
        """The folds that the first config asks for. Raises ValueError if there can be none."""

    def all_rows(self, configs: list[Config], deadline: float) -> TrainingSet: ...

    def sample(self, n_rows: int) -> "Backend":
        """A back end for so many of the rows, in this process and on the CPU."""

    def shortfall(self, ensemble: Ensemble) -> float:
        """What to add to every raw score, so that the training rows' predictions keep the total."""
