"""Each library behind one interface, at matching settings and through its fastest API.

A case's settings have Quickwood's names. Constructing a learner fits it, from the user's table.
"""

import importlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import quickwood as qw
from benchmarks.tables import Table

CLASS_NAMES = {
    "tree": "DecisionTree",
    "forest": "RandomForest",
    "extra_trees": "ExtraTrees",
    "bagging": "Bagging",
    "adaboost": "AdaBoost",
    "boosting": "GradientBoosting",
    "voting": "Voting",
    "stacking": "Stacking",
}
BOOSTER_OPTIONS = {"max_bins": 255, "early_stopping": False}
# What Quickwood would otherwise choose from the data, set as the peers have it.
PLAIN_BOOSTER = {
    **BOOSTER_OPTIONS,
    **dict.fromkeys(["subsample", "colsample_bytree", "max_features"], 1.0),
    "min_child_weight": 1e-3,
}


class Codes:
    """What a peer's user must do to a frame: text becomes ordinal codes, and gaps NaN."""

    def __init__(self, dtype: type = np.float32, sort: bool = False) -> None:
        self.dtype, self.sort = dtype, sort
        self.levels: dict[int, pd.Index] | None = None

    def __call__(self, X: Any) -> Any:
        if not hasattr(X, "columns"):
            self.levels = {}
            return X
        frame = X if isinstance(X, pd.DataFrame) else X.to_pandas()
        if self.levels is None:
            self.levels = {i: None for i, dtype in enumerate(frame.dtypes) if dtype.kind == "O"}
        if not self.levels:
            return frame.to_numpy(self.dtype)
        matrix = np.empty(frame.shape, self.dtype, order="F")
        for i, (_, column) in enumerate(frame.items()):
            if i not in self.levels:
                matrix[:, i] = column.to_numpy()
                continue
            codes, seen = pd.factorize(column, sort=self.sort and self.levels[i] is None)
            if self.levels[i] is None:
                self.levels[i] = seen
            known = self.levels[i].get_indexer(seen)
            matrix[:, i] = np.append(np.where(known < 0, np.nan, known), np.nan)[codes]
        return matrix


class Learner:
    """A scikit-learn-like estimator. `predict` gives numbers or probabilities."""

    package = ""  # Imported before anything is timed.
    model: Any

    def __init__(self, kind: str, settings: dict[str, Any], table: Table, threads: int) -> None:
        self.kind, self.table, self.threads = kind, table, threads
        self.encode = self.encoder()
        self.model = self.fit(self.encode(table.X), settings)

    def encoder(self) -> Any:
        return Codes()

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        return self.estimator(self.kind, settings).fit(X, self.table.y)

    def estimator(self, kind: str, settings: dict[str, Any]) -> Any:
        if kind in ("voting", "stacking"):
            members = [(name, self.estimator(name, each)) for name, each in settings.items()]
            soft = {"voting": "soft"} if kind == "voting" and self.table.classes else {}
            return self.estimator_class(kind)(members, **soft)
        estimator = self.estimator_class(kind)(**self.translate(kind, settings), random_state=0)
        if "n_jobs" in estimator.get_params():
            estimator.set_params(n_jobs=self.threads)
        return estimator

    def estimator_class(self, kind: str) -> type:
        return getattr(importlib.import_module(self.package), CLASS_NAMES[kind] + self.suffix)

    @property
    def suffix(self) -> str:
        return "Classifier" if self.table.classes else "Regressor"

    def translate(self, kind: str, settings: dict[str, Any]) -> dict[str, Any]:
        return settings

    def use_threads(self, threads: int) -> None:
        self.threads = self.model.n_jobs = threads

    def predict(self, X: Any) -> np.ndarray:
        method = self.model.predict_proba if self.table.classes else self.model.predict
        return method(self.encode(X))

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            pickle.dump(self.model, file, pickle.HIGHEST_PROTOCOL)

    def load(self, path: Path) -> Any:
        with path.open("rb") as file:
            return pickle.load(file)


class Quickwood(Learner):
    package = "quickwood"

    def encoder(self) -> Any:
        return lambda X: X

    def translate(self, kind: str, settings: dict[str, Any]) -> dict[str, Any]:
        return {**PLAIN_BOOSTER, **settings} if kind == "boosting" and settings else settings

    def quantiles(self, X: Any, levels: list[float]) -> np.ndarray:
        return self.model.predict_quantiles(X, levels)

    def shap(self, X: Any) -> np.ndarray:
        return self.model.shap_values(X)

    def interactions(self, X: Any) -> np.ndarray:
        return self.model.shap_interaction_values(X)

    def interventional(self, X: Any, background: Any) -> np.ndarray:
        return self.model.shap_values(X, background=background)

    def save(self, path: Path) -> None:
        self.model.save(path)

    def load(self, path: Path) -> Any:
        return qw.load(path)


class ScikitLearn(Learner):
    package = "sklearn.ensemble"

    def encoder(self) -> Any:
        return Codes(np.float64) if self.kind == "boosting" else Codes(sort=True)

    def estimator_class(self, kind: str) -> type:
        from sklearn import ensemble, tree

        if kind == "boosting":
            return getattr(ensemble, f"HistGradientBoosting{self.suffix}")
        return getattr(tree if kind == "tree" else ensemble, CLASS_NAMES[kind] + self.suffix)

    def translate(self, kind: str, settings: dict[str, Any]) -> dict[str, Any]:
        if kind != "boosting":
            return settings
        native = [i for i, levels in self.encode.levels.items() if len(levels) < 255]
        renamed = {name.replace("n_estimators", "max_iter"): v for name, v in settings.items()}
        return {**BOOSTER_OPTIONS, **renamed, "categorical_features": native or None}

    def use_threads(self, threads: int) -> None:
        from threadpoolctl import threadpool_limits

        super().use_threads(threads)
        threadpool_limits(threads, "openmp")
        for member in getattr(self.model, "named_estimators_", {}).values():
            member.n_jobs = threads


class Shap(ScikitLearn):
    """The `shap` package on scikit-learn's model. For other boosters it calls their code."""

    package = "shap"
    explainer = None

    def _explainer(self, background: Any = None) -> Any:
        """Made once, so that only the first call's time includes reading the model."""
        import shap

        self.explainer = self.explainer or shap.TreeExplainer(self.model, background)
        return self.explainer

    def shap(self, X: Any) -> np.ndarray:
        return self._explainer().shap_values(self.encode(X), check_additivity=False)

    def interactions(self, X: Any) -> np.ndarray:
        return self._explainer().shap_interaction_values(self.encode(X))

    def interventional(self, X: Any, background: Any) -> np.ndarray:
        explainer = self._explainer(self.encode(background))
        return explainer.shap_values(self.encode(X), check_additivity=False)


class OneDal(Learner):
    package = "sklearnex.ensemble"

    def encoder(self) -> Any:
        codes = Codes(sort=True)

        def without_gaps(X: Any) -> Any:  # Given a gap, it would hand the work to scikit-learn.
            matrix = codes(X)
            has_gaps = self.table.has_gaps or codes.levels
            return np.where(np.isnan(matrix), np.float32(-1e9), matrix) if has_gaps else matrix

        return without_gaps

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        model = super().fit(X, settings)
        if not hasattr(model, "_onedal_estimator"):
            raise RuntimeError("oneDAL handed this fit to scikit-learn")
        return model


class QuantileForest(Learner):
    package = "quantile_forest"

    def estimator_class(self, kind: str) -> type:
        from quantile_forest import RandomForestQuantileRegressor

        return RandomForestQuantileRegressor

    def translate(self, kind: str, settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name != "quantiles"}

    def quantiles(self, X: Any, levels: list[float]) -> np.ndarray:
        return self.model.predict(self.encode(X), quantiles=levels)


class LightGbm(Learner):
    package = "lightgbm"
    quantised = False

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        import lightgbm

        classes = self.table.classes
        params = {
            "objective": {0: "l2", 2: "binary"}.get(classes, "multiclass"),
            "num_class": classes if classes > 2 else 1,
            "num_threads": self.threads,
            "use_quantized_grad": self.quantised,
            "verbosity": -1,
        }
        if settings:
            stretch = classes / (classes - 1) if classes > 2 else 1  # Of its hessians.
            params |= {
                "learning_rate": settings["learning_rate"] * stretch,
                "lambda_l2": settings["l2_regularization"] * stretch,
                "num_leaves": settings["max_leaf_nodes"] or 2 ** settings["max_depth"],
                "max_depth": settings["max_depth"] or -1,
                "min_data_in_leaf": settings["min_samples_leaf"],
            }
        self.params = params
        data = lightgbm.Dataset(X, self.table.y, categorical_feature=list(self.encode.levels))
        return lightgbm.train(params, data, settings.get("n_estimators", 100))

    def predict(self, X: Any) -> np.ndarray:
        return self.model.predict(self.encode(X), num_threads=self.threads)

    def shap(self, X: Any) -> np.ndarray:
        return self.model.predict(self.encode(X), pred_contrib=True, num_threads=self.threads)


class LightGbmQuantised(LightGbm):
    quantised = True


class XgBoost(Learner):
    package = "xgboost"
    device = "cpu"

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        import xgboost

        classes, y = self.table.classes, self.table.y
        objective = {0: "reg:squarederror", 2: "binary:logistic"}.get(classes, "multi:softprob")
        params = {"objective": objective, "nthread": self.threads, "max_bin": 256}
        params["device"] = self.device
        rounds = settings.get("n_estimators", 100)
        if classes > 2:
            params["num_class"] = classes
        if self.kind == "forest":  # Fully grown, on as many distinct rows as a bootstrap has.
            params |= {"num_parallel_tree": rounds, "subsample": 0.632, "eta": 1, "lambda": 0}
            params |= {"max_depth": 0, "max_leaves": len(y)}
            rounds = 1
        elif settings:
            stretch = 2 if classes > 2 else 1  # Of its hessians.
            # It cannot count a leaf's rows, so it gets their hessian in the first round.
            shares = np.bincount(y) / len(y) if classes else None
            hessian = stretch * np.median(shares * (1 - shares)) if classes else 1
            params |= {
                "eta": settings["learning_rate"] * stretch,
                "lambda": settings["l2_regularization"] * stretch,
                "grow_policy": "lossguide" if settings["max_leaf_nodes"] else "depthwise",
                "max_leaves": settings["max_leaf_nodes"] or 0,
                "max_depth": settings["max_depth"] or 0,
                "min_child_weight": settings["min_samples_leaf"] * hessian,
                "max_cat_threshold": 32,  # LightGBM's limits.
                "max_cat_to_onehot": 4,
            }
        types = ["c" if i in self.encode.levels else "q" for i in range(X.shape[1])]
        options = {"feature_types": types, "enable_categorical": True} if self.encode.levels else {}
        self.params, self.matrix_options = params, {**options, "nthread": self.threads}
        return xgboost.train(params, xgboost.QuantileDMatrix(X, y, **self.matrix_options), rounds)

    def use_threads(self, threads: int) -> None:
        self.model.set_param("nthread", threads)

    def predict(self, X: Any) -> np.ndarray:
        return self.model.inplace_predict(self.encode(X), validate_features=False)

    def shap(self, X: Any) -> np.ndarray:
        import xgboost

        matrix = xgboost.DMatrix(self.encode(X), **self.matrix_options)
        return self.model.predict(matrix, pred_contribs=True, validate_features=False)

    def interactions(self, X: Any) -> np.ndarray:
        import xgboost

        matrix = xgboost.DMatrix(self.encode(X), **self.matrix_options)
        return self.model.predict(matrix, pred_interactions=True, validate_features=False)


class CatBoost(Learner):
    package = "catboost"

    def encoder(self) -> Any:
        dtypes = getattr(self.table.X, "dtypes", {})
        self.text = [name for name, dtype in dtypes.items() if dtype.kind == "O"]
        fill = dict.fromkeys(self.text, "(missing)")
        return lambda X: X.fillna(fill) if fill and self.table.has_gaps else X

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        import catboost

        params = {"thread_count": self.threads, "verbose": False, "allow_writing_files": False}
        if settings:
            params |= {
                "iterations": settings["n_estimators"],
                "depth": settings["max_depth"],
                "learning_rate": settings["learning_rate"],
                "l2_leaf_reg": settings["l2_regularization"],
                "bootstrap_type": "No",
                "leaf_estimation_iterations": 1,
            }
        model = getattr(catboost, f"CatBoost{self.suffix}")(**params)
        return model.fit(X, self.table.y, cat_features=self.text)

    def save(self, path: Path) -> None:
        self.model.save_model(str(path))


class Ydf(Learner):
    package = "ydf"

    def encoder(self) -> Any:
        return lambda X: pd.DataFrame(X).rename(columns=str)

    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        import ydf

        ydf.verbose(0)
        classify = bool(self.table.classes)
        learner = ydf.RandomForestLearner(
            label="target",
            task=ydf.Task.CLASSIFICATION if classify else ydf.Task.REGRESSION,
            num_trees=settings["n_estimators"],
            num_candidate_attributes=int(X.shape[1] ** 0.5) if classify else -1,
            max_depth=-1,
            min_examples=1,
            winner_take_all=False,
            compute_oob_performances=False,
            num_threads=self.threads,
        )
        return learner.train(X.assign(target=self.table.y))

    def predict(self, X: Any) -> np.ndarray:
        return self.model.predict(self.encode(X), num_threads=self.threads)


LEARNERS: dict[str, type[Learner]] = {
    "quickwood": Quickwood,
    "scikit-learn": ScikitLearn,
    "oneDAL": OneDal,
    "LightGBM": LightGbm,
    "LightGBM quantised": LightGbmQuantised,
    "XGBoost": XgBoost,
    "CatBoost": CatBoost,
    "YDF": Ydf,
    "shap": Shap,
    "quantile-forest": QuantileForest,
}
