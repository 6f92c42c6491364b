"""What a fitted model can do, without scikit-learn, which takes longer to import than to predict.

The estimators add parameters, `fit` and scikit-learn's base classes to these.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from quickwood.data.schema import Encoded, Schema
from quickwood.estimators.explaining import Explaining
from quickwood.estimators.saving import Saving
from quickwood.model.ensemble import Ensemble
from quickwood.model.outputs import by_target, class_labels, class_numbers, squeezed
from quickwood.predict.leaves import apply_nodes
from quickwood.predict.quantiles import LeafTargets, predict_quantiles
from quickwood.predict.scores import predict, predict_shares
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

_BLOCK_SHARES = 1 << 22


class TableModel(Explaining, Saving):
    """A model of a table. Its whole fitted state is the attributes whose names end in "_"."""

    schema_: Schema
    classes_: Any  # An array, or a list of them for several targets.

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> Array:
        if not self.schema_.has_names:
            raise AttributeError("The model was fitted on a table without column names")
        return np.array(self.schema_.names, dtype=object)

    @property
    def is_categorical_(self) -> Array | None:
        """Which columns are unordered categories, or None if none is."""
        mask = self.schema_.n_levels > 0
        return mask if mask.any() else None

    def predict_one(self, record: Mapping[Any, Any]) -> Any:
        """The prediction, as a plain value, for one row given as a dict by column name."""
        self._check_fitted()
        return self.predict(Encoded(self.schema_.encode_record(record))).tolist()[0]  # type: ignore[attr-defined]

    def __sklearn_is_fitted__(self) -> bool:
        return "schema_" in vars(self)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first")

    def _replace_state(self, **state: Any) -> Self:
        """Swap in a finished fit, so that one that fails leaves the model as it was."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        vars(self).update(state)
        return self


class FittedTrees(TableModel):
    """A model whose trees are one `Ensemble`."""

    ensemble_: Ensemble
    n_jobs: int | None = None

    def apply(self, X: Any) -> Ints:
        """The node number of the leaf that each row reaches in each tree."""
        matrix = self._encode(X)
        return apply_nodes(self.ensemble_, matrix, self.n_jobs)

    def _encode(self, X: Any) -> Matrix:
        try:
            schema = self.schema_
        except AttributeError:
            self._check_fitted()
            raise
        return schema.encode(X, self.n_jobs)

    def _predict_matrix(self, matrix: Matrix) -> Floats:
        """Targets, or the class shares of every target side by side, for an encoded table."""
        predictions = predict_shares if "classes_" in vars(self) else predict
        return predictions(self.ensemble_, matrix, self.n_jobs)

    def _predict_table(self, X: Any) -> Floats:
        return self._predict_matrix(self._encode(X))


class FittedClassifier(FittedTrees):
    @property
    def n_classes_(self) -> Any:
        classes = self.classes_
        return np.array(list(map(len, classes))) if isinstance(classes, list) else len(classes)

    @property
    def n_outputs_(self) -> int:
        return len(self.classes_) if isinstance(self.classes_, list) else 1

    def predict(self, X: Any) -> Array:
        """The likeliest class of each row."""
        ensemble = vars(self).get("ensemble_")
        if ensemble is None or not ensemble.trees.is_sparse:
            return self._labels(self._predict_table(X))
        # The shares of so many classes are only ever held for a block of rows.
        matrix, step = self._encode(X), max(1, _BLOCK_SHARES // ensemble.n_outputs)
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
        blocks = (matrix[start : start + step] for start in range(0, matrix.shape[0] or 1, step))
        return np.concatenate([self._labels(self._predict_matrix(block)) for block in blocks])

    def predict_proba(self, X: Any) -> Any:
        """Probabilities in the order of `classes_`; a list of arrays for several targets."""
        return self._by_target(self._predict_table(X))

    def predict_log_proba(self, X: Any) -> Any:
        with np.errstate(divide="ignore"):
            return self._by_target(np.log(self._predict_table(X)))

    def _by_target(self, shares: Floats) -> Any:
        if not isinstance(self.classes_, list):
            return shares
        return by_target(shares, self.n_classes_)

    def _labels(self, shares: Floats) -> Array:
        if not isinstance(self.classes_, list):
            is_pair = shares.shape[1] == 2  # Where argmax would take longer than most models.
            return self.classes_.take(shares[:, 1] > shares[:, 0] if is_pair else shares.argmax(1))
        return class_labels(class_numbers(shares, self.n_classes_), self.classes_)


class FittedRegressor(FittedTrees):
    @property
    def n_outputs_(self) -> int:
        return self.ensemble_.n_outputs

    def predict(self, X: Any) -> Floats:
        """One number for each row, or one for each row and target."""
        return squeezed(self._predict_table(X))


class FittedQuantiles(FittedTrees):
    def predict_quantiles(self, X: Any, quantiles: Any) -> Floats:
        """The target's quantiles for each row: shape (rows, quantiles), or (rows,) for a scalar."""
        matrix = self._encode(X)
        if not hasattr(self, "leaf_targets_"):
            raise ValueError("predict_quantiles needs a forest that was fitted with quantiles=True")
        shares = np.array(quantiles, np.float64, ndmin=1)
        if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
            raise ValueError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}")
        state, stored = vars(self), LeafTargets(*self.leaf_targets_)
        # Files before version 3 have no correction.
        levels = state.get("quantile_levels_", (0, 1))
        shifts, grid = state.get("quantile_shifts_", (0, 0)), np.linspace(0, 1, len(levels))
        signs, looked_up = state.get("monotonic_signs_"), np.interp(shares, grid, levels)
        predicted = predict_quantiles(self.ensemble_, stored, signs, matrix, looked_up, self.n_jobs)
        with np.errstate(over="ignore"):  # The range of the targets brings the sums back.
            predicted += np.interp(shares, grid, shifts)
            if signs is not None:  # Then the stored targets are residuals.
                predicted += self._predict_matrix(matrix)
        predicted = predicted.clip(*state.get("target_range_", (-np.inf, np.inf)))
        return predicted if np.ndim(quantiles) else predicted[:, 0]
