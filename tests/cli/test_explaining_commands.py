import numpy as np
import polars as pl
import pytest
from terminal import PENGUINS, SMALL

import quickwood as qw


@pytest.mark.parametrize("family", ["forest", "boosting"])
@pytest.mark.parametrize(("target", "label"), [("species", ""), ("sex", ""), ("sex", "female")])
def test_contributions_add_up(run, family, target, label):
    run(f"fit p.csv -t {target} --na NA -m {family} {SMALL} --no-score -o m.qw")
    written = run.rows("explain m.qw p.csv" + (f" --label {label}" if label else ""))
    total = written.select(pl.sum_horizontal("base", "^contribution_.*$")).to_series().to_numpy()
    model = qw.load("m.qw")
    about = np.searchsorted(model.classes_, written["explained_class"].to_list())
    raw = model.predict_proba(PENGUINS) if family == "forest" else model.decision_function(PENGUINS)
    raw = raw if raw.ndim == 2 else np.column_stack([-raw, raw])
    np.testing.assert_allclose(total, raw[np.arange(344), about], atol=1e-6)


def test_the_first_class_of_a_vote_is_explained(run):
    run("fit p.csv -t sex --na NA -m voting --set boosting=drop --no-score -o m.qw")
    written = run.rows("explain m.qw p.csv --label female")
    total = written.select(pl.sum_horizontal("base", "^contribution_.*$")).to_series()
    np.testing.assert_allclose(total, qw.load("m.qw").predict_proba(PENGUINS)[:, 0], atol=1e-6)
