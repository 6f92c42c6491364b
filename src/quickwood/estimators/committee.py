"""What voting and stacking share: named members from any library, and default ones."""

import contextlib
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin, is_classifier, is_regressor
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from quickwood.data import labels
from quickwood.data.containers import names_only
from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.data.tables import as_array
from quickwood.estimators.base import Estimator, draw_seeds
from quickwood.estimators.declarations import (
    BOOL,
    INT,
    check_parameters,
    estimator,
    instance,
    parameter,
    whole,
)
from quickwood.estimators.members import inherit_input_tags, seeded
from quickwood.estimators.registry import estimator_class
from quickwood.estimators.tree_parameters import SEEDS
from quickwood.model.files.container import require
from quickwood.model.fitted import Combination, FittedModel
from quickwood.runtime.arrays import Array
from quickwood.runtime.docstrings import described

Members = list[tuple[str, Any]]


@estimator
class Committee(TransformerMixin, Estimator):
    """Named members, fitted on the classes' numbers. A subclass says how they are combined."""

    _bootstraps_extra_trees: ClassVar[bool] = False

    estimators: Members | None = parameter(
        'Pairs of a name and an estimator from any library, or "drop". By default they are '
        "`forest`, `extra_trees` and `boosting`. `set_params` reaches each by its name.",
        instance("list", list), None, default=None, kw_only=False,
    )  # fmt: skip
    n_jobs: int | None = parameter(
        "How many fits of the given members run at once, as in scikit-learn. The default members "
        "take turns, each on this many threads.",
        INT, None, default=None,
    )  # fmt: skip
    verbose: int = parameter("Above 0, progress is printed.", whole(0), BOOL, default=0)
    random_state: Any = parameter("Seeds the members that have no seed.", *SEEDS, default=None)

    def _named_members(self) -> Members:
        if self.estimators is not None:
            return self.estimators

        def default(family: str, **parameters: Any) -> Any:
            return estimator_class(family, self._task.name)(n_jobs=self.n_jobs, **parameters)

        return [
            ("forest", default("forest")),
            ("extra_trees", default("extra-trees", bootstrap=self._bootstraps_extra_trees)),
            ("boosting", default("boosting")),
        ]

    def _fits_at_once(self) -> int | None:
        return None if self.estimators is None else self.n_jobs

    def _seeded(self, member: Any, number: int) -> Any:
        if self.random_state is None or member == "drop":
            return member
        return seeded(member, draw_seeds(self.random_state, number + 1)[-1], keep_given=True)

    def _checked_members(self) -> Members:
        """The named members, dropped ones included, after the checks of all parameters."""
        check_parameters(self)
        named = self._named_members()
        if not named or not all(_is_named(pair) for pair in named):
            raise ValueError("estimators must be a non-empty list of (name, estimator) pairs")
        names = [name for name, _ in named]
        if len(set(names)) < len(names):
            raise ValueError(f"The estimators' names are not unique: {names}")
        if wrong := [name for name in names if "__" in name or name in self.__dataclass_fields__]:
            raise ValueError(f"An estimator's name must not hold __ or be a parameter's: {wrong}")
        if all(member == "drop" for _, member in named):
            raise ValueError("All estimators are dropped. At least one is required")
        return named

    def _require_own_task(self, estimator: Any, role: str) -> None:
        has_classes = self._task.has_classes
        if not (is_classifier if has_classes else is_regressor)(estimator):
            wanted = "classifier" if has_classes else "regressor"
            raise ValueError(f"{role} should be a {wanted}, not {estimator!r}")

    def _read_target(self, y: Any, sample_weight: Any) -> tuple[Array, tuple[Array, ...]]:
        """The numbers or class numbers, and the classes, after the checks of every model."""
        n_rows = 0 if y is None else len(np.atleast_1d(as_array(y)))
        [column] = labels.target_columns(y, n_rows, multi_output=False)
        if n_rows == 0:
            raise ValueError("y is empty")
        check_limit(n_rows, MAX_ROWS, "rows")
        counted = labels.read_weights(sample_weight, n_rows) > 0
        if not self._task.has_classes:
            return labels.read_target(column, counted), ()
        codes, classes = labels.read_labels(column, counted)
        classes, numbers = np.unique(classes[codes], return_inverse=True)
        return numbers, (classes,)

    def _adopt(
        self, X: Any, classes: tuple[Array, ...], body: Combination, members: list[Any]
    ) -> Self:
        """Take on a finished fit. The schema is the members' own, if they agree on one."""
        schemas = [member.own_schema for member in body.members]
        schema = max(schemas, key=lambda own: len(own.features) if own else 0)
        if schema is None or not all(map(schema.starts_with, schemas)):
            schema = names_only(X) if len(getattr(X, "shape", ())) == 2 else None
        return self._hold(FittedModel(self._task, schema, body, classes, self._recipe()), members)

    def _check_model(self) -> None:
        n_named = sum(member != "drop" for _, member in self._named_members())
        require(n_named == len(self._members), "a member has no name")

    @described(input_features=("list of str", "The table's columns, if they had no names at fit."))
    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of `transform`.

        Returns
        -------
        names : array of str
        """
        n_columns, own = self.n_features_in_, getattr(self, "feature_names_in_", None)
        given = own if input_features is None else np.asarray(input_features, object)
        if own is not None and not np.array_equal(own, given):  # type: ignore[arg-type]
            raise ValueError("input_features is not equal to feature_names_in_")
        if given is not None and len(given) != n_columns:
            raise ValueError(
                f"input_features should have length equal to number of features ({n_columns}), "
                f"got {len(given)}"
            )
        kept = [name for name, member in self._named_members() if member != "drop"]
        prefix = type(self).__name__.lower()
        names = [
            f"{prefix}_{name}{'' if width is None else number}"
            for name, width in zip(kept, self._widths(), strict=True)
            for number in range(width or 1)
        ]
        if self._parameter("passthrough"):
            names += [f"x{n}" for n in range(n_columns)] if given is None else list(given)
        return np.array(names, object)

    def _widths(self) -> list[int | None]:
        """How many numbered columns each member gives `transform`; None for one with no number."""
        raise NotImplementedError

    @property
    def estimators_(self) -> list[Any]:
        """The fitted members, without any that were dropped."""
        self._check_fitted()
        return list(self._members)

    @property
    def named_estimators(self) -> Bunch:
        """The unfitted members, by name."""
        return Bunch(**dict(self._named_members()))

    @property
    def named_estimators_(self) -> Bunch:
        """The fitted members, by name. `named_estimators` has the unfitted ones."""
        fitted, named = iter(self.estimators_), self._named_members()
        return Bunch(**{name: one if one == "drop" else next(fitted) for name, one in named})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters and, with `deep`, each member and its own under its name."""
        parameters = super().get_params(deep)
        for name, member in self._given_members() if deep else ():
            parameters[name] = member
            with contextlib.suppress(AttributeError):  # As for "drop".
                parameters |= {f"{name}__{k}": v for k, v in member.get_params().items()}
        return parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters, replace a member by its name, or set its own as `name__parameter`."""
        if self.estimators is None and params.keys() - self.__dataclass_fields__.keys():
            self._spell_out_members()
        self.estimators = params.pop("estimators", self.estimators)
        if any(name in params for name, _ in self._given_members()):
            self.estimators = [(name, params.pop(name, old)) for name, old in self._given_members()]
        return super().set_params(**params)

    def _given_members(self) -> Members:
        """The well-formed items of `estimators`, which only `fit` checks."""
        return list(filter(_is_named, self.estimators)) if isinstance(self.estimators, list) else []

    def _spell_out_members(self) -> None:
        self.estimators = self._named_members()

    def get_metadata_routing(self) -> Any:
        """Say where the arguments of `fit` go, for scikit-learn's metadata routing."""
        mapping = MethodMapping().add(caller="fit", callee="fit")
        return MetadataRouter(owner=self).add(**dict(self._named_members()), method_mapping=mapping)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return inherit_input_tags(tags, [one for _, one in self._given_members() if one != "drop"])


def _is_named(pair: Any) -> bool:
    return isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)


FIT_PARAMS = "keywords", "Passed to the members that ask for them. They need metadata routing."
