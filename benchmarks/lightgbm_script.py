"""What a pandas and LightGBM user would write for each command: COMMAND FILE SETTINGS."""

import ast
import sys

import lightgbm
import pandas as pd

command, file, text = sys.argv[1:]
settings = ast.literal_eval(text)
params = {
    "objective": "binary",
    "num_iterations": settings["n_estimators"],
    "num_leaves": settings["max_leaf_nodes"],
    "learning_rate": settings["learning_rate"],
    "lambda_l2": settings["l2_regularization"],
    "min_data_in_leaf": settings["min_samples_leaf"],
    "verbosity": -1,
}
X = pd.read_csv(file)
y = X.pop("target")
X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))

if command == "fit":
    rows = len(y) - min(len(y) // 5, 10_000)  # As many as `quickwood fit` trains on.
    model = lightgbm.train(params, lightgbm.Dataset(X[:rows], y[:rows]))
    print(((model.predict(X[rows:]) > 0.5) == y[rows:]).mean())
    model.save_model("model.txt")
elif command == "cv":
    print(lightgbm.cv(params, lightgbm.Dataset(X, y), nfold=5))
else:
    scores = lightgbm.Booster(model_file="model.txt").predict(X, pred_contrib=command == "explain")
    if command == "evaluate":
        from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score

        print(accuracy_score(y, scores > 0.5), f1_score(y, scores > 0.5))
        print(roc_auc_score(y, scores), log_loss(y, scores))
    else:
        pd.DataFrame(scores).to_csv("output.csv", index=False)
