"""What a pandas and LightGBM user would write for each command: COMMAND FILE SETTINGS."""

import ast
import sys

import lightgbm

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


def read_table():
    import pandas as pd

    X = pd.read_csv(file)
    y = X.pop("target")
    return X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category")), y


model = None if command in ("fit", "cv") else lightgbm.Booster(model_file="model.txt")
if command == "fit":
    X, y = read_table()
    rows = len(y) - min(len(y) // 5, 10_000)  # As many as `quickwood fit` trains on.
    model = lightgbm.train(params, lightgbm.Dataset(X[:rows], y[:rows]))
    print(((model.predict(X[rows:]) > 0.5) == y[rows:]).mean())
    model.save_model("model.txt")
elif command == "cv":
    print(lightgbm.cv(params, lightgbm.Dataset(*read_table()), nfold=5))
elif command == "show":
    print(model.num_trees(), model.params)
    print(sorted(zip(model.feature_importance("gain"), model.feature_name(), strict=True)))
elif command == "export":
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    inputs = [("X", FloatTensorType([None, model.num_feature()]))]
    onnxmltools.save_model(onnxmltools.convert_lightgbm(model, initial_types=inputs), "model.onnx")
elif command == "evaluate":
    from sklearn.metrics import accuracy_score, f1_score, log_loss, roc_auc_score

    X, y = read_table()
    scores = model.predict(X)
    print(accuracy_score(y, scores > 0.5), f1_score(y, scores > 0.5))
    print(roc_auc_score(y, scores), log_loss(y, scores))
else:
    import pandas as pd

    scores = model.predict(read_table()[0], pred_contrib=command == "explain")
    pd.DataFrame(scores).to_csv("output.csv", index=False)
