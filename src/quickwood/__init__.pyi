"""The public names. `__init__.py` reads this list too, and imports each at its first use."""

from quickwood.estimators.adaboost import (
    AdaBoostClassifier as AdaBoostClassifier,
    AdaBoostRegressor as AdaBoostRegressor,
)
from quickwood.estimators.bagging import (
    BaggingClassifier as BaggingClassifier,
    BaggingRegressor as BaggingRegressor,
)
from quickwood.estimators.boosting import (
    GradientBoostingClassifier as GradientBoostingClassifier,
    GradientBoostingRegressor as GradientBoostingRegressor,
)
from quickwood.estimators.boosting_ranker import GradientBoostingRanker as GradientBoostingRanker
from quickwood.estimators.boosting_survival import (
    GradientBoostingSurvival as GradientBoostingSurvival,
)
from quickwood.estimators.convert import convert as convert, to_onnx as to_onnx
from quickwood.estimators.forest import (
    ExtraTreesClassifier as ExtraTreesClassifier,
    ExtraTreesRegressor as ExtraTreesRegressor,
    RandomForestClassifier as RandomForestClassifier,
    RandomForestRegressor as RandomForestRegressor,
)
from quickwood.estimators.gpu import on_gpu as on_gpu
from quickwood.estimators.isolation import IsolationForest as IsolationForest
from quickwood.estimators.saving import load as load
from quickwood.estimators.stacking import (
    StackingClassifier as StackingClassifier,
    StackingRegressor as StackingRegressor,
)
from quickwood.estimators.survival_forest import RandomSurvivalForest as RandomSurvivalForest
from quickwood.estimators.tree import (
    DecisionTreeClassifier as DecisionTreeClassifier,
    DecisionTreeRegressor as DecisionTreeRegressor,
)
from quickwood.estimators.voting import (
    VotingClassifier as VotingClassifier,
    VotingRegressor as VotingRegressor,
)
from quickwood.explain.dependence import partial_dependence as partial_dependence
from quickwood.explain.importance.tables import (
    importances as importances,
    permutation_importance as permutation_importance,
)
from quickwood.explain.plots.charts import (
    plot_importances as plot_importances,
    plot_learning_curve as plot_learning_curve,
)
from quickwood.explain.plots.dependence import plot_dependence as plot_dependence
from quickwood.explain.plots.shap import (
    plot_shap_summary as plot_shap_summary,
    plot_waterfall as plot_waterfall,
)
from quickwood.explain.plots.tree import plot_tree as plot_tree
from quickwood.explain.report.page import report as report
from quickwood.explain.shap.account import explain_prediction as explain_prediction
from quickwood.explain.shap.interactions import interactions as interactions
from quickwood.explain.shap.tables import shap_explanation as shap_explanation
from quickwood.explain.tree_text import (
    export_graphviz as export_graphviz,
    export_text as export_text,
    to_frame as to_frame,
)
from quickwood.model.files.container import ModelFileError as ModelFileError

__version__: str
