"""What bagging and AdaBoost share: their `estimator` may be a tree, or anything else."""

from typing import Any, ClassVar

from sklearn.base import is_classifier, is_regressor

from quickwood.estimators import members
from quickwood.estimators.base import Estimator
from quickwood.estimators.declarations import (
    check_parameters,
    estimator as declared,
    having,
    parameter,
    same_as,
)
from quickwood.estimators.registry import is_registered
from quickwood.estimators.tree import DecisionTree
from quickwood.model.files.models import FOREIGN_CLASSES, TEMPLATES
from quickwood.selection.expansion import is_automatic


def _is_plain_tree(estimator: Any) -> bool:
    """A subclass may change how a tree is fitted, so only the libraries' own are taken over."""
    if isinstance(estimator, DecisionTree):
        return is_registered(estimator)
    from sklearn import tree

    return any(type(estimator) is getattr(tree, name) for name in FOREIGN_CLASSES[TEMPLATES])


@declared
class OfAnyEstimator(Estimator):
    """Trees are grown by our engine into one ensemble. Other estimators are cloned and fitted."""

    _default_depth: ClassVar[int | None] = None

    estimator: Any = parameter(
        "What each member is; by default a tree. Quickwood's and scikit-learn's trees are grown by "
        "the forests' engine, and the next two parameters go to them unless they are \"auto\". Any "
        "other estimator is cloned and fitted, and gets a frame as a frame.",
        having("estimator", "fit", "predict"), None, default=None, kw_only=False,
    )  # fmt: skip
    date_features: Any = same_as(DecisionTree, "date_features", default="auto")
    text_features: Any = same_as(DecisionTree, "text_features", default="auto")
    random_state: Any = same_as(DecisionTree, "random_state", default=None)

    estimators_ = property(members.fitted_members)
    __len__, __getitem__, __bool__ = members.count, members.at, members.is_true

    @property
    def estimator_(self) -> Any:
        """An unfitted estimator with the members' parameters."""
        self._check_fitted()
        return self.estimator if self._is_foreign() else self._tree()

    def _is_foreign(self) -> bool:
        return self.estimator is not None and not _is_plain_tree(self.estimator)

    def _tree(self) -> DecisionTree:
        depth = {"max_depth": self._default_depth} if self.estimator is None else {}
        return members.tree_like(self.estimator, self._task, **depth, **self._feature_settings())

    def _spell_out_members(self) -> None:
        self.estimator = self._tree()

    def _feature_settings(self) -> dict[str, Any]:
        given = {"date_features": self.date_features, "text_features": self.text_features}
        return {name: value for name, value in given.items() if not is_automatic(value)}

    def _check_parameters(self) -> None:
        check_parameters(self)
        is_wrong = is_regressor if self._task.has_classes else is_classifier
        if self.estimator is not None and is_wrong(self.estimator):
            wanted = "classifier" if self._task.has_classes else "regressor"
            raise ValueError(f"estimator must be a {wanted}, not {self.estimator!r}")
        if not self._is_foreign():
            check_parameters(self._tree())
        elif names := list(self._feature_settings()):
            raise ValueError(f"{names[0]} is for trees; set it on the estimator, if that has it")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        return members.inherit_input_tags(tags, [self.estimator]) if self._is_foreign() else tags
