import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from handmade import leaf, model_of, split, tree
from sklearn.tree import DecisionTreeRegressor

from quickwood.data.schema import Column, Schema
from quickwood.explain.importance.splits import impurity_importances, split_counts
from quickwood.explain.tree_text import export_graphviz, export_text, to_frame
from quickwood.features.lookup import Lookup
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import CHAINED, join_trees

ODD = 'a[0], "b"<\\N &lt; 列'


@pytest.fixture
def weather():
    columns = (
        Column("sky", "category", ("cloud", "rain", "sun")),
        Column(ODD),
        Column("windy", "ordered", (False, True)),
        Column("when", "date"),
    )
    no, yes = [1.0, 0.0], [0.0, 1.0]
    rain = split(2, 0.5, leaf(yes, 3), split(3, 86_400e6, leaf(no), leaf(yes)), missing_left=True)
    sun = split(1, 0.1 + 0.2, leaf(yes, 2), leaf([0.75, 0.25], 4))
    chain = split(0, {1}, rain, split(0, {2}, sun, leaf(yes, 0), flags=CHAINED), flags=CHAINED)
    trees = tree(split(0, {0}, leaf(yes, 4), chain))
    ensemble = Ensemble(trees, 4, np.zeros(2), "mean", criterion="gini", output_sizes=(2,))
    return model_of(ensemble, Schema(columns, True), ["no", "yes"])


def regression(*trees, n_columns=2, combiner="mean", **more):
    return Ensemble(
        join_trees(trees), n_columns, np.zeros(1), combiner, criterion="squared_error", **more
    )


def test_text_uses_the_users_terms(weather):
    assert export_text(weather).splitlines() == [
        "|--- sky = cloud: yes (100%); 4 rows",
        "|--- sky = rain",
        "|   |--- windy = False or missing: yes (100%); 3 rows",
        "|   |--- windy = True",
        "|   |   |--- when <= 1970-01-02: no (100%); 1 row",
        "|   |   |--- when > 1970-01-02 or missing: yes (100%); 1 row",
        "|--- sky = sun",
        f"|   |--- {ODD} <= 0.30000000000000004: yes (100%); 2 rows",
        f"|   |--- {ODD} > 0.30000000000000004 or missing: no (75%); 4 rows",
    ]


def test_text_options(weather):
    text = export_text(weather, max_depth=2, feature_names="abcd", class_names="NY", decimals=1)
    assert "|   |--- c = True: ... 2 leaves; 2 rows\n" in text
    assert "|   |--- b <= 0.3: Y (100%); 2 rows\n" in text


def test_sets_and_splits_on_missing():
    root = split(0, {0, 2}, leaf(1e9 + 1), split(1, np.inf, leaf(1e9 + 0.25), leaf(1e9)), True)
    schema = Schema((Column("c", "category", ("a,b", "x", "two\nlines")), Column("n")), True)
    assert export_text(model_of(regression(tree(root)), schema)).splitlines() == [
        '|--- c not in {"a,b", two\\nlines}: 1,000,000,001; 1 row',
        '|--- c in {"a,b", two\\nlines}',
        "|   |--- n is not missing: 1,000,000,000.25; 1 row",
        "|   |--- n is missing: 1,000,000,000; 1 row",
    ]


def test_every_tree_and_a_lone_leaf():
    model = model_of(regression(tree(leaf(2.0, 3)), tree(leaf(5.0))))
    expected = "Tree 1 of 2\nall rows: 2; 3 rows\nTree 2 of 2\nall rows: 5; 1 row\n"
    assert export_text(model, None) == expected
    with pytest.raises(ValueError, match="no tree 2: the model has 2 trees"):
        export_text(model, 2)


def test_a_tree_5000_levels_deep_prints():
    root = leaf(0.0)
    for level in range(5000):
        root = split(0, level, root, leaf(level))
    model = model_of(regression(tree(root)))
    assert export_text(model, max_depth=None).count("\n") == 10_000
    assert export_graphviz(model).count("->") == 10_000


def test_another_librarys_model_is_refused():
    with pytest.raises(TypeError, match="convert"):
        export_text(DecisionTreeRegressor())


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_as_they_are(weather, tmp_path):
    export_graphviz(weather, tmp_path / "tree.dot")
    svg = subprocess.run(["dot", "-Tsvg", tmp_path / "tree.dot"], capture_output=True, check=True)
    texts = [element.text for element in ElementTree.fromstring(svg.stdout).iterfind(".//{*}text")]
    assert ODD in texts
    assert texts.count("sky") == 1


@pytest.mark.parametrize("backend", ["pandas", "polars"])
def test_frame_lists_every_node(weather, backend):
    frame = to_frame(weather, backend=backend)
    assert list(frame["rows"]) == [15, 4, 5, 3, 2, 1, 1, 6, 2, 4, 0]
    assert list(frame["depth"]) == [0, 1, 1, 2, 2, 3, 3, 1, 2, 2, 1]
    assert list(frame["condition"])[-1] == "sky is anything else"
    assert frame["value yes"][0] == pytest.approx(11 / 15)
    impurity = np.asarray(frame["impurity"] * frame["weight"])
    assert frame["gain"].sum() == pytest.approx(
        impurity[0] - impurity[np.asarray(frame["is_leaf"])].sum()
    )


def test_a_multiway_node_is_one_split(weather):
    assert split_counts(weather.ensemble).tolist() == [1, 1, 1, 1]


def test_a_forests_trees_count_equally_and_a_boosters_by_gain():
    stumps = [tree(split(column, 0, leaf(0.0), leaf(gap))) for column, gap in [(0, 1.0), (1, 3.0)]]
    assert impurity_importances(regression(*stumps, tree(leaf(1.0)))).tolist() == [0.5, 0.5]
    assert impurity_importances(regression(*stumps, combiner="sum")).tolist() == [0.1, 0.9]
    assert impurity_importances(regression(tree(leaf(1.0)))).tolist() == [0, 0]


def test_a_derived_column_is_shared_by_its_sources():
    derived = (Lookup((0, 2), np.zeros(0, np.int64), np.zeros(0), 0.0),)
    ensemble = regression(tree(split(3, 0, leaf(0.0), leaf(1.0))), n_columns=3, derived=derived)
    assert impurity_importances(ensemble).tolist() == [0.5, 0, 0.5]
    assert "encoded(x0, x2) <= 0" in export_text(model_of(ensemble))
