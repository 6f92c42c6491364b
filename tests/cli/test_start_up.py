import json
import re

import pytest
from terminal import SMALL, in_a_new_process, noisy_table

from quickwood.runtime.builds import chosen_build


def test_help_imports_nothing_heavy():
    result = in_a_new_process("-X", "importtime", "-m", "quickwood", "fit", "--help")
    assert "--target" in result.stdout
    assert not re.search(r"\b(numpy|numba|polars|sklearn|rich)$", result.stderr, re.MULTILINE)


IMPORTED = """
import json, shlex, sys, quickwood.cli
for line in sys.argv[1:]:
    assert quickwood.cli.main(shlex.split(line)) == 0
print(json.dumps(list(sys.modules)))
"""


def imported_by(*lines):
    in_a_new_process("-c", IMPORTED, *lines)  # Compiling a kernel imports more than loading it.
    return set(json.loads(in_a_new_process("-c", IMPORTED, *lines).stdout.splitlines()[-1]))


def test_using_a_model_of_one_ensemble_imports_no_large_library(run):
    lines = ["predict forest.qw p.csv --quantiles 0.5"]
    run(f"fit p.csv -t body_mass_g {SMALL} --set quantiles=true --no-score -o forest.qw")
    for family in ("boosting", "adaboost"):
        run(f"fit p.csv -t species -m {family} {SMALL} --no-score -o {family}.qw")
    for model in ("forest.qw", "boosting.qw", "adaboost.qw"):
        lines += [f"{command} {model} p.csv" for command in ("predict", "evaluate", "explain")]
        lines += [f"explain {model} p.csv --row 1", f"show {model} --tree 1"]
        lines += [f"export {model} -o m.onnx"]
    source = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1)
    table = noisy_table()
    source.fit(table.select("x").to_numpy(), table["z"].to_numpy()).booster_.save_model("a.txt")
    imported = imported_by(*lines, "convert a.txt -o m.qw")
    large = imported & {"numba", "llvmlite", "sklearn", "scipy", "pandas", "matplotlib"}
    assert not large


def test_commands_that_read_no_table_import_no_reader(run):
    run("fit p.csv -t species -m tree --no-score -o m.qw")
    assert "polars" not in imported_by("show m.qw", "show m.qw --tree 1", "export m.qw -o m.onnx")
    assert "sklearn" not in imported_by("export m.qw -o m.onnx")


def test_training_imports_only_the_base_of_scikit_learn(run):
    imported = imported_by(
        f"fit p.csv -t species -m boosting {SMALL} -o m.qw",
        f"compare p.csv -t species {SMALL} --folds 2",
        "show m.qw",
    )
    assert not imported & {"sklearn.metrics", "sklearn.ensemble", "sklearn.model_selection"}
    assert not imported & {"pandas", "scipy.stats", "scipy.special", "numpy.f2py"}


def test_a_fit_that_needs_the_postponed_libraries_gets_them(run):
    line = "fit p.csv -t species -m stacking --no-score --set cv=2 --set boosting__n_estimators=3"
    assert {"scipy.stats", "scipy.special"} <= imported_by(f"{line} -o new.qw")
    run(f"{line} -o here.qw")
    assert run("predict new.qw p.csv") == run("predict here.qw p.csv")


SCRIPT = """
import sys, numpy as np, quickwood as qw
X = np.random.default_rng(0).random((200, 3))
y = X[:, 0] > 0.5
qw.GradientBoostingClassifier().fit(X, y).shap_values(X)
print(sorted({"pandas", "scipy.stats", "scipy.special"} & set(sys.modules)))
import pandas, scipy.stats
from sklearn.model_selection import RandomizedSearchCV
search = RandomizedSearchCV(qw.DecisionTreeClassifier(), {"max_depth": scipy.stats.randint(1, 4)})
print(search.fit(pandas.DataFrame(X), y).best_score_ > 0.9)
"""


def test_a_script_puts_off_large_libraries_and_can_still_use_them():
    in_a_new_process("-c", SCRIPT)
    assert in_a_new_process("-c", SCRIPT).stdout.split() == ["[]", "True"]


def test_warmup_says_which_build_works(run):
    assert run.json("warmup")["build"] == chosen_build().name
