"""Fast decision trees, forests and gradient boosting on raw tables."""

import importlib
from typing import Any

# Each module is imported when one of its names is first used, so the command line starts at once.
_EXPORTS = {
    "estimators.adaboost": "AdaBoostClassifier AdaBoostRegressor",
    "estimators.bagging": "BaggingClassifier BaggingRegressor",
    "estimators.boosting": "GradientBoostingClassifier GradientBoostingRegressor",
    "estimators.convert": "convert to_onnx",
    "estimators.forest": (
        "ExtraTreesClassifier ExtraTreesRegressor RandomForestClassifier RandomForestRegressor"
    ),
    "estimators.gpu": "on_gpu",
    "estimators.saving": "load",
    "estimators.stacking": "StackingClassifier StackingRegressor",
    "estimators.tree": "DecisionTreeClassifier DecisionTreeRegressor",
    "estimators.voting": "VotingClassifier VotingRegressor",
    "explain.account": "explain_prediction",
    "explain.dependence": "partial_dependence",
    "explain.importance": "importances permutation_importance",
    "explain.plots": "plot_dependence plot_importances plot_learning_curve",
    "explain.report": "report",
    "explain.shap_plots": "plot_shap_summary plot_waterfall",
    "explain.tree_plot": "plot_tree",
    "explain.text": "export_graphviz export_text to_frame",
    "model.file": "ModelFileError",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
