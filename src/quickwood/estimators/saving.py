"""`save` and `load`: an estimator is its class's name, its parameters and its fitted state."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import quickwood
from quickwood.model.files.container import read_document, require, write_document
from quickwood.model.files.ensemble import pack_ensemble, unpack_ensemble
from quickwood.model.files.features import pack_schema, unpack_schema
from quickwood.model.files.values import NotSaved, pack_value, unpack_value
from quickwood.runtime.files import FilePath

# scikit-learn's trees only carry parameters for bagging and AdaBoost, and its linear models are
# only saved as stacking's final estimator. No other class of another library is ever built.
_TEMPLATES = (
    "DecisionTreeClassifier",
    "DecisionTreeRegressor",
    "ExtraTreeClassifier",
    "ExtraTreeRegressor",
)
_LINEAR = ("LogisticRegression", "LinearRegression", "Ridge", "RidgeCV")
_FOREIGN = {"sklearn.tree": _TEMPLATES, "sklearn.linear_model": _LINEAR}
_LINEAR_STATE = ("coef_", "intercept_", "classes_", "n_features_in_")


class Saving:
    _is_plain = False  # See plain.py.

    def save(self, path: FilePath) -> None:
        """Write the fitted model to a file for `quickwood.load`. A failure leaves the old file."""
        from quickwood.estimators.saving_checks import check_model

        self._check_fitted()  # type: ignore[attr-defined]
        packed = _pack_estimator(self, "the model", fitted=True)
        check_model(self)
        write_document(path, packed)


def load(path: FilePath) -> Any:
    """The model that `save` wrote. No code in the file is run; a bad one is a `ModelFileError`."""
    return read_estimator(path, partial(getattr, quickwood))


def read_estimator(path: FilePath, ensemble_class: Callable[[str], type]) -> Any:
    """`ensemble_class` gives the class to build, by its name, if the model is one ensemble."""
    from quickwood.estimators.saving_checks import check_model

    with read_document(path) as packed:
        is_ensemble = (
            _is_ours(packed["library"], packed["class"]) and "ensemble_" in packed["state"]
        )
        model = _unpack_estimator(packed, ensemble_class(packed["class"]) if is_ensemble else None)
        check_model(model)
    return model


def _is_ours(library: str, name: str) -> bool:
    is_public = library == "quickwood" and name in dir(quickwood)
    return is_public and name.endswith(("Classifier", "Regressor"))


def _class_named(library: str, name: str) -> Any:
    is_known = _is_ours(library, name) or name in _FOREIGN.get(library, ())
    return getattr(importlib.import_module(library), name) if is_known else None


def _refuse(role: str, value: Any) -> NoReturn:
    kind = type(value)
    raise ValueError(
        f"Cannot save {role}, which is a {kind.__module__}.{kind.__qualname__}: a model file holds "
        "no code, only Quickwood's own estimators and plain values. Use pickle or joblib instead"
    )


def _pack_other(name: str, fitted: bool, value: Any) -> Any:
    if hasattr(value, "fit"):
        return _pack_estimator(value, name, fitted)
    if fitted:
        _refuse(f"a value in {name}", value)
    return pack_value(NotSaved(getattr(value, "__name__", type(value).__name__)), str)


def _pack_estimator(model: Any, role: str, fitted: bool) -> dict[str, Any]:
    kind = type(model)
    library = "quickwood"
    if role.startswith("final_estimator") and kind.__name__ in _LINEAR:
        library = "sklearn.linear_model"
    elif role == "estimator" and kind.__module__.startswith("sklearn"):
        library = "sklearn.tree"
    if not getattr(kind, "_is_plain", False) and _class_named(library, kind.__name__) is not kind:
        _refuse(role, model)
    parameters = model.get_params(deep=False)
    for name, member in parameters.get("estimators") or []:
        if member != "drop":
            _pack_estimator(member, f"the member {name!r}", fitted=False)
    if library == "quickwood":
        state = {name: value for name, value in vars(model).items() if _is_state(kind, name)}
    else:
        # Without the defaults, the file also loads under other versions of scikit-learn.
        defaults = kind().get_params(deep=False)
        parameters = {k: v for k, v in parameters.items() if repr(v) != repr(defaults[k])}
        state = {name: value for name, value in vars(model).items() if name in _LINEAR_STATE}

    def pack(name: str, value: Any, fitted: bool) -> Any:
        if name == "ensemble_":
            return pack_ensemble(value)
        if name == "schema_":
            return pack_schema(value)
        return pack_value(value, partial(_pack_other, name, fitted))

    return {
        "type": "estimator",
        "library": library,
        "class": kind.__name__,
        "parameters": {name: pack(name, value, False) for name, value in parameters.items()},
        "state": {name: pack(name, value, True) for name, value in state.items() if fitted},
    }


def _is_state(kind: type, name: str) -> bool:
    return name.endswith("_") and not name.startswith("_") and not hasattr(kind, name)


def _unpack_estimator(packed: dict[str, Any], kind: Any = None, may_be_fitted: bool = True) -> Any:
    kind = kind or _class_named(packed["library"], packed["class"])
    require(kind, f"it holds a {packed['class']}, which this version of Quickwood does not know")
    unpack_parameter = partial(_unpack_estimator, may_be_fitted=False)
    model = kind(**{k: unpack_value(v, unpack_parameter) for k, v in packed["parameters"].items()})
    for name, value in packed["state"].items():
        require(may_be_fitted and _is_state(kind, name), f"{name} is not a fitted attribute")
        unpack = {"ensemble_": unpack_ensemble, "schema_": unpack_schema}.get(name)
        vars(model)[name] = unpack(value) if unpack else unpack_value(value, _unpack_estimator)
    return model
