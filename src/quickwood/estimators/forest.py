"""Random forests and extremely randomised trees."""

from typing import Any, ClassVar, Self

import numpy as np

from quickwood.data.limits import MAX_ROWS
from quickwood.estimators import forest_fit, members
from quickwood.estimators.base import (
    Classifier,
    Regressor,
    predict_quantiles,
    predict_quantiles_one,
)
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    DICT,
    FUNCTION,
    INT,
    LIST,
    Recorded,
    check_parameters,
    estimator,
    number,
    parameter,
    same_as,
    whole,
)
from quickwood.estimators.tree import DecisionTree, DecisionTreeClassifier, DecisionTreeRegressor
from quickwood.estimators.tree_parameters import TreeParameters
from quickwood.grow.bags import drawn_rows, left_out_rows, member_seeds
from quickwood.model.nodes import node_shapes
from quickwood.predict.leaves import path_matrix
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.docstrings import described


@estimator
class Forest(TreeParameters):
    """Trees that are grown apart, each on its own bag of rows."""

    _splitter: ClassVar[str] = "best"

    n_estimators: int = parameter("The number of members.", COUNT, default=100, kw_only=False)
    bootstrap: bool = parameter(
        "Whether each member's rows are drawn with replacement, in proportion to their weights.",
        BOOL, default=True,
    )  # fmt: skip
    max_samples: float | None = parameter(
        "The rows that each member draws: a count, a share of the table, or None for as many as it "
        "has. In a forest it needs `bootstrap`.",
        whole(1, MAX_ROWS), number("(0, inf)", takes_whole=False), None, default=None,
    )  # fmt: skip
    oob_score: Any = parameter(
        "Whether to predict each row from the members that did not draw it. True scores that by "
        "accuracy or R²; a function `(y_true, y_pred)` is used instead. It needs `bootstrap`.",
        BOOL, FUNCTION, default=False,
    )  # fmt: skip
    warm_start: bool = parameter(
        "Whether `fit` keeps what is already fitted, and adds to it up to `n_estimators`.",
        BOOL, default=False,
    )  # fmt: skip
    n_jobs: int | None = parameter(
        "The number of threads. None and -1 use every usable core. The model is the same for any.",
        INT, None, default=None,
    )  # fmt: skip
    verbose: int = parameter(
        "Above 0, progress is shown on standard error.", whole(0), BOOL, default=0
    )

    estimators_ = property(members.fitted_members)
    __len__, __getitem__, __bool__ = members.count, members.at, members.is_true

    oob_score_ = Recorded("With `oob_score`: the score of the out-of-bag predictions.")
    oob_prediction_ = Recorded(
        "With `oob_score`, for numbers: each row's prediction, or NaN if every member drew it."
    )
    oob_decision_function_ = Recorded(
        "With `oob_score`, for classes: each row's probabilities, or NaN if every member drew it."
    )
    oob_brier_scores_ = Recorded(
        "With `oob_score`, for classes: the squared error of the probabilities, summed over the "
        "classes, after 1, 2, ... members."
    )

    @described()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees.

        Returns
        -------
        self
        """
        self._check_parameters()
        several = not self._parameter("quantiles")
        table, ensemble, records = forest_fit.grow(
            self, X, y, sample_weight, self._parameter("aggregation"), multi_output=several
        )
        return self._set_fitted(table, ensemble, **records)

    def _check_parameters(self) -> None:
        check_parameters(self)
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set if bootstrap=False")

    def _tree(self) -> DecisionTree:
        """An unfitted tree with the members' parameters."""
        return members.tree_like(self, self._task, splitter=self._splitter)

    _bags = forest_fit.row_bags

    @property
    def estimator_(self) -> Any:
        """An unfitted estimator with the members' parameters."""
        self._check_fitted()
        return self._tree()

    @property
    def estimators_samples_(self: Any) -> members.LazyList:
        """The rows that each member drew, with repeats."""
        model = self._model
        return members.LazyList(len(member_seeds(model)), lambda index: drawn_rows(model, index))

    @described(tree=("int", "The member's position in `estimators_`."))
    def out_of_bag_rows(self: Any, tree: int) -> Ints:
        """List the rows with weight that one member did not draw.

        Returns
        -------
        rows : array of int
            Positions in the table that was given to `fit`.
        """
        return left_out_rows(self._model, tree)

    def oob_curve(self: Any) -> Floats:
        """Give the out-of-bag accuracy or R² after 1, 2, ... members. It needs `oob_score`.

        Returns
        -------
        scores : array of shape (members,)
            Each is on the rows that have been left out so far.
        """
        if (scores := self._model.records.get("oob_scores_")) is None:
            raise ValueError("oob_curve needs a model that was fitted with oob_score=True")
        return scores.copy()

    @described()
    def decision_path(self, X: Any) -> tuple[Any, Ints]:
        """Mark the nodes that each row passes through, in all trees.

        Returns
        -------
        paths : sparse matrix of shape (rows, nodes)
        starts : array of shape (trees + 1,)
            The column at which each tree's nodes start.
        """
        from scipy.sparse import hstack

        reached = enumerate(self.apply(X).T)
        paths = [path_matrix(node_shapes(self.ensemble_, tree), nodes) for tree, nodes in reached]
        return hstack(paths, format="csr"), np.cumsum([0, *(path.shape[1] for path in paths)])


@estimator
class RandomForestClassifier(Forest, Classifier):
    """Trees for classes, on bootstrap samples, with a fresh sample of the columns at each split.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> forest = qw.RandomForestClassifier(oob_score=True, random_state=0).fit(X, y)
    >>> forest.oob_score_ > 0.9
    True
    """

    criterion: str = same_as(DecisionTreeClassifier, "criterion", default="gini")
    max_features: float | str | None = same_as(Forest, "max_features", default="sqrt")
    class_weight: Any = parameter(
        "Multiplies each row's weight, by its label. Several targets take a list of dicts. "
        '"balanced" gives every class the same total, and "balanced_subsample" does so within each '
        "bag once it is drawn.",
        DICT, LIST, "balanced", "balanced_subsample", None, default=None,
    )  # fmt: skip
    aggregation: str = parameter(
        "Whether the trees' probabilities are averaged, or each tree has one vote.",
        "mean", "vote", default="mean",
    )  # fmt: skip


@estimator
class RandomForestRegressor(Forest, Regressor):
    """Trees for numbers, on bootstrap samples, with a fresh sample of the columns at each split.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> forest = qw.RandomForestRegressor(20, quantiles=True, random_state=0).fit(X, y)
    >>> forest.predict_quantiles(X[:3], [0.05, 0.95]).shape
    (3, 2)
    """

    criterion: str = same_as(DecisionTreeRegressor, "criterion", default="squared_error")
    max_features: float | str | None = same_as(Forest, "max_features", default=1.0)
    aggregation: str = parameter(
        "How the trees' predictions become one.", "mean", "median", default="mean"
    )
    quantiles: bool = parameter(
        "Whether to keep the training targets, at four bytes for each row and tree, for "
        "`predict_quantiles`. It needs one target.",
        BOOL, default=False,
    )  # fmt: skip

    predict_quantiles = predict_quantiles
    predict_quantiles_one = predict_quantiles_one


@estimator
class ExtraTreesClassifier(Forest, Classifier):
    """Trees for classes with random thresholds, each by default on all rows.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> qw.ExtraTreesClassifier(random_state=0).fit(X, y).predict(X[[0, 70, 140]])
    array([0, 1, 2])
    """

    _splitter = "random"

    bootstrap: bool = same_as(Forest, "bootstrap", default=False)
    criterion: str = same_as(RandomForestClassifier, "criterion", default="gini")
    max_features: float | str | None = same_as(Forest, "max_features", default="sqrt")
    class_weight: Any = same_as(RandomForestClassifier, "class_weight", default=None)
    aggregation: str = same_as(RandomForestClassifier, "aggregation", default="mean")


@estimator
class ExtraTreesRegressor(Forest, Regressor):
    """Trees for numbers with random thresholds, each by default on all rows.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> trees = qw.ExtraTreesRegressor(min_samples_leaf=5, random_state=0).fit(X[:300], y[:300])
    >>> trees.score(X[300:], y[300:]) > 0.4
    True
    """

    _splitter = "random"

    bootstrap: bool = same_as(Forest, "bootstrap", default=False)
    criterion: str = same_as(RandomForestRegressor, "criterion", default="squared_error")
    max_features: float | str | None = same_as(Forest, "max_features", default=1.0)
    aggregation: str = same_as(RandomForestRegressor, "aggregation", default="mean")
    quantiles: bool = same_as(RandomForestRegressor, "quantiles", default=False)

    predict_quantiles = predict_quantiles
    predict_quantiles_one = predict_quantiles_one
