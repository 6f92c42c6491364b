"""The part of bagging and AdaBoost that depends on what their `estimator` is."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from sklearn.base import is_classifier, is_regressor

from quickwood.estimators.members import TreeCollection, aligned, inherit_input_tags, tree_like
from quickwood.estimators.tree import DecisionTree
from quickwood.runtime.arrays import Floats, Matrix
from quickwood.selection.expansion import is_automatic


@dataclass(eq=False, repr=False)
class Wrapping(TreeCollection):
    """Trees are grown by our engine into `ensemble_`; other estimators are kept in `members_`."""

    _default_depth: ClassVar[int | None] = None

    estimator: Any = None
    _: KW_ONLY
    date_features: Any = "auto"  # These two go to the trees, in place of their own unless "auto".
    text_features: Any = "auto"

    def _is_foreign(self) -> bool:
        # A subclass may change how a tree is fitted, so only the libraries' own are taken over.
        plain_trees = ("sklearn.tree._classes", DecisionTree.__module__)
        return self.estimator is not None and type(self.estimator).__module__ not in plain_trees

    def _tree(self) -> DecisionTree:
        depth = {"max_depth": self._default_depth} if self.estimator is None else {}
        return tree_like(self.estimator, is_classifier(self), **depth, **self._feature_settings())

    def _feature_settings(self) -> dict[str, Any]:
        given = {"date_features": self.date_features, "text_features": self.text_features}
        return {name: value for name, value in given.items() if not is_automatic(value)}

    def _check_parameters(self) -> None:
        self._validate_params()
        is_wrong = is_regressor if is_classifier(self) else is_classifier
        if self.estimator is not None and is_wrong(self.estimator):
            wanted = "classifier" if is_classifier(self) else "regressor"
            raise ValueError(f"estimator must be a {wanted}, not {self.estimator!r}")
        if not self._is_foreign():
            self._tree()._validate_params()
        elif names := list(self._feature_settings()):
            raise ValueError(f"{names[0]} is for trees; set it on the estimator, if that has it")

    @property
    def estimator_(self) -> Any:
        self._check_fitted()
        return self.estimator if self._is_foreign() else self._tree()

    def _predict_members(self, X: Any) -> Floats:
        """Like `_predict_matrix`, from `members_` and a table in its own container."""
        raise NotImplementedError

    def _predict_table(self, X: Any) -> Floats:
        if "members_" in vars(self):
            return self._predict_members(aligned(self.schema_, X))
        return super()._predict_table(X)

    def _predict_matrix(self, matrix: Matrix) -> Floats:
        if "members_" in vars(self):
            return self._predict_members(matrix)
        return super()._predict_matrix(matrix)

    def __getattr__(self, name: str) -> Any:
        if name == "ensemble_" and "members_" in vars(self):
            kind = type(self.estimator).__name__
            raise AttributeError(f"This needs Quickwood's trees, but the members are {kind}")
        return object.__getattribute__(self, name)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        return inherit_input_tags(tags, [self.estimator]) if self._is_foreign() else tags
