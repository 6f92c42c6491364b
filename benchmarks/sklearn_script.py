"""What a pandas and scikit-learn user would write for `quickwood compare`: FILE SETTINGS."""

import ast
import sys

import pandas as pd
from sklearn import ensemble, model_selection, tree

file, text = sys.argv[1:]
n_trees = ast.literal_eval(text)["n_estimators"]
X = pd.read_csv(file)
y, is_text = X.pop("target"), X.columns.isin(X.select_dtypes(exclude="number").columns)
X = X.assign(**{name: X[name].astype("category").cat.codes for name in X.columns[is_text]})
models = [
    ensemble.RandomForestClassifier(n_trees),
    ensemble.HistGradientBoostingClassifier(
        max_iter=n_trees, early_stopping=False, categorical_features=is_text
    ),
    tree.DecisionTreeClassifier(),
    ensemble.ExtraTreesClassifier(n_trees),
    ensemble.BaggingClassifier(n_estimators=n_trees),
    ensemble.AdaBoostClassifier(n_estimators=n_trees),
]
folds = model_selection.StratifiedKFold(5, shuffle=True, random_state=0)
metrics = ["accuracy", "f1", "roc_auc", "neg_log_loss"]
for model in models:
    found = model_selection.cross_validate(model, X, y, cv=folds, scoring=metrics, n_jobs=-1)
    print(model, pd.DataFrame(found).mean())
