"""A fitted model as plain data. Estimators hold one, and all that uses a model takes one."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from quickwood.data.schema import Schema
from quickwood.model.ensemble import Ensemble
from quickwood.model.tasks import Task, supervised_task
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.cached import cached_property


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The class and parameters of an estimator, from which it can be built."""

    name: str
    parameters: dict[str, Any]
    library: str = "quickwood"

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        """The parameters, as an estimator gives its own."""
        return self.parameters


class Foreign(NamedTuple):
    """A member that is another library's fitted estimator, or a user's subclass of ours."""

    estimator: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Combination:
    """Fitted models that predict as one. Each subclass is one way to combine their answers."""

    members: Sequence["FittedModel"]


@dataclasses.dataclass(frozen=True, eq=False)
class Average(Combination):
    """The weighted mean of members that have the model's classes, in its order."""

    weights: Sequence[float] | None = None
    # If so, each member votes for a class, which it gives by number, and the model has no shares.
    is_vote: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class SampleAverage(Combination):
    """The mean of members that each saw some of the columns, and perhaps not every class."""

    columns: Sequence[Ints | None]  # Of each member; None for all.


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedRounds(Combination):
    """AdaBoost's weighted vote for classes, or its weighted median."""

    weights: Floats


@dataclasses.dataclass(frozen=True, eq=False)
class Stack(Combination):
    """A final model of the members' answers. It has the classes as numbers."""

    final: "FittedModel"
    methods: Sequence[str]  # Which answer each member gives, by scikit-learn's name for it.
    widths: Sequence[int]  # The number of columns in each answer.
    passthrough: bool  # Whether the final model also gets the table.


Body = Ensemble | Combination | Foreign


class NoTreesError(ValueError, AttributeError):
    """The model is not one ensemble. `hasattr` takes this as a no."""


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """How a table is read, what is predicted from it, and by what."""

    task: Task
    # None if the members read something other than a table, such as documents.
    own_schema: Schema | None
    body: Body
    classes: tuple[Array, ...]  # Of each target, if the task has classes.
    recipe: Recipe
    # What else the fit kept, such as scores and bags, under the names that the file gives them.
    records: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @cached_property
    def schema(self) -> Schema:
        if self.own_schema is None:
            raise AttributeError(f"This {self.recipe.name} was not fitted on a table")
        return self.own_schema

    @property
    def has_trees(self) -> bool:
        return isinstance(self.body, Ensemble)

    @cached_property
    def ensemble(self) -> Ensemble:
        if not isinstance(self.body, Ensemble):
            names = ", ".join(dict.fromkeys(member.recipe.name for member in self.members))
            raise NoTreesError(
                f"This {self.recipe.name} has no trees of its own: its members are {names}"
            )
        return self.body

    @property
    def members(self) -> Sequence["FittedModel"]:
        return self.body.members if isinstance(self.body, Combination) else ()

    @property
    def n_targets(self) -> int:
        if self.task.has_classes:
            return len(self.classes)
        if isinstance(self.body, Ensemble):
            return self.body.n_outputs
        return self.members[0].n_targets if self.members else 1

    @property
    def n_jobs(self) -> int | None:
        return self.recipe.parameters.get("n_jobs")

    @property
    def metadata(self) -> Any:
        """The user's notes, or those of the command that trained it."""
        return self.records.get("metadata_", {})

    @property
    def has_bags(self) -> bool:
        """Whether the rows that each member drew can be drawn again."""
        return "bags_" in self.records

    @property
    def has_quantiles(self) -> bool:
        return "leaf_targets_" in self.records or "quantile_trees_" in self.records

    @property
    def only_levels(self) -> Floats | None:
        """The levels of its quantiles, if it was fitted for just those."""
        return (
            None if self.records.get("has_any_level_", True) else self.records["quantile_levels_"]
        )

    @cached_property
    def takes_encoded(self) -> bool:
        """Whether the schema reads the values. If not, it only orders the columns for members."""
        if isinstance(self.body, Ensemble):
            return True
        if isinstance(self.body, Average) or (
            isinstance(self.body, Stack) and not self.body.passthrough
        ):
            schema = self.own_schema
            return schema is not None and all(
                member.takes_encoded and schema.starts_with(member.own_schema)
                for member in self.members
            )
        return False

    def replace(self, **changes: Any) -> "FittedModel":
        return dataclasses.replace(self, **changes)

    def with_members(self, change: Callable[["FittedModel"], "FittedModel"]) -> "FittedModel":
        """A copy in which each member, if there are any, is `change(member)`."""
        if not isinstance(self.body, Combination):
            return self
        members = list(map(change, self.body.members))
        return self.replace(body=dataclasses.replace(self.body, members=members))


def class_lists(classes: Any) -> tuple[Array, ...]:
    """Each target's classes, from scikit-learn's `classes_`: None, an array or a list of them."""
    return () if classes is None else tuple(classes) if isinstance(classes, list) else (classes,)


def foreign_model(estimator: Any, recipe: Recipe) -> FittedModel:
    """Another library's fitted estimator as a model."""
    classes = class_lists(getattr(estimator, "classes_", None))
    return FittedModel(supervised_task(bool(classes)), None, Foreign(estimator), classes, recipe)


def classes_attribute(classes: Sequence[Array]) -> Any:
    """The inverse of `class_lists`, for a model that has classes."""
    return list(classes) if len(classes) > 1 else classes[0]


@functools.singledispatch
def fitted_model(model: Any) -> FittedModel:
    """The `FittedModel` that this is or holds. Classes of estimators register how to get theirs."""
    if not isinstance(model, FittedModel):
        raise TypeError(
            f"Expected a Quickwood model, not a {type(model).__name__}. "
            "quickwood.convert reads the models of other libraries"
        )
    return model
