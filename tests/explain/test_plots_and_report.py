import base64
import html
import http.server
import itertools
import json
import os
import re
import shutil
import subprocess
import threading
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from handmade import shop_table
from matplotlib.text import Text

import quickwood as qw
from quickwood.explain.provenance import origin_of
from quickwood.explain.subject import subject_of

NAME, LEVEL, LABEL = 'a[0], "b"<b>列', "$\\frac$ <img src=x>", "_$1$ </td>"
X, AMOUNT = shop_table(400, seed=0)
X = X.rename(columns={"size": NAME}).replace({"shop": {"north": LEVEL}})
Y = np.where(AMOUNT > 2, "a", LABEL)
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")

pytestmark = pytest.mark.filterwarnings("ignore:Glyph .* missing from font")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def forest():
    return qw.RandomForestClassifier(10, oob_score=True, random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def page(forest, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    qw.report(forest, X, Y, path)
    return path.read_text(encoding="utf-8")


def drawn_text(ax):
    ax.figure.canvas.draw()
    return "\n".join(text.get_text() for text in ax.findobj(Text)).replace("\\$", "$")


@pytest.mark.parametrize(
    ("plot", "expected"),
    [
        (lambda m, ax: qw.plot_tree(m, max_depth=3, ax=ax), LABEL),
        (lambda m, ax: qw.plot_importances(m, X, Y, ax=ax), "out-of-bag"),
        (lambda m, ax: qw.plot_importances(qw.importances(m), measure="splits", ax=ax), NAME),
        (lambda m, ax: qw.plot_shap_summary(m, X, output=LABEL, ax=ax), LABEL),
        (lambda m, ax: qw.plot_waterfall(m, X[X["shop"] == LEVEL][:1], ax=ax), LEVEL),
        (lambda m, ax: qw.plot_dependence(m, X, "shop", output=LABEL, ax=ax), LEVEL),
        (lambda m, ax: qw.plot_dependence(m, X, NAME, ax=ax), "when missing"),
        (lambda m, ax: qw.plot_dependence(m, X, "day", ax=ax), "Jul"),
        (lambda m, ax: qw.plot_learning_curve(m, ax=ax), "Out of bag"),
    ],
)
def test_plots_take_axes_and_keep_names_as_text(forest, plot, expected):
    _, ax = plt.subplots()
    assert plot(forest, ax) is ax
    assert expected in drawn_text(ax)


def test_no_text_overlaps_in_a_tree_of_five_levels():
    ax = qw.plot_tree(
        qw.DecisionTreeRegressor(max_depth=5, categorical_split="multiway").fit(X, AMOUNT)
    )
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) > 60 and min(text.get_size() for text in ax.texts) > 7
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


@pytest.mark.parametrize("aggregation", ["mean", "median"])
def test_the_measured_curve_is_the_forests_own(aggregation):
    model = qw.RandomForestRegressor(
        6, oob_score=True, aggregation=aggregation, random_state=0
    ).fit(X, AMOUNT)
    trees, scores = qw.plot_learning_curve(model, X, AMOUNT).lines[0].get_data()
    assert trees.tolist() == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(scores, model.oob_curve())


@pytest.mark.parametrize(
    "model",
    [
        qw.DecisionTreeRegressor(),
        qw.GradientBoostingRegressor(random_state=0),
        qw.GradientBoostingRegressor(n_estimators=20, subsample=0.5, random_state=0),
        qw.GradientBoostingRegressor(n_estimators=20, early_stopping=True, random_state=0),
    ],
)
def test_a_table_is_recognised_by_its_leaves(model):
    table, y = shop_table(4000, seed=2)
    table["id"] = (table["id"] % 50).astype(str)  # A default booster derives a column from it.
    y += table["id"].astype(int).to_numpy() / 25
    subject = subject_of(model.fit(table[:2000], y[:2000]))

    def origin(rows):
        return origin_of(subject, subject.read(table[rows], y[rows]))

    assert origin(slice(1999, None, -1)) == "training"
    assert origin(slice(2000, 2500)) == "new"
    assert origin(slice(2000, None)) != "training"


def test_the_report_is_out_of_bag_and_keeps_names_as_text(forest, page):
    assert "<b>Out of bag.</b>" in page and f"<b>{forest.oob_score_:.1%}</b>" in page
    for text in (NAME, LEVEL, LABEL):
        assert text not in page and text in html.unescape(page)
    pictures = [
        ElementTree.fromstring(base64.b64decode(svg))
        for svg in re.findall(r"base64,([^\"]+)", page)
    ]
    words = {text.text for picture in pictures for text in picture.iterfind(".//{*}text")}
    assert len(pictures) == 18 and {NAME, LEVEL, LABEL} <= words


@pytest.mark.parametrize(
    ("model", "y", "expected"),
    [
        (qw.DecisionTreeRegressor(), AMOUNT, "<b>Training rows.</b>"),
        (qw.AdaBoostClassifier(n_estimators=3), np.arange(400) % 26, "26\u00a0classes"),
        (qw.RandomForestClassifier(3), np.zeros(400), "<b>100.0%</b>"),
        (qw.VotingClassifier([("tree", qw.DecisionTreeClassifier())]), Y, "Possibly training rows"),
    ],
)
def test_reports_on_other_models(model, y, expected, tmp_path):
    qw.report(model.fit(X[["shop"]], y), X, y, tmp_path / "report.html")
    assert expected in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_failed_report_leaves_the_old_file(forest, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(ValueError, match="lacks columns"):
        qw.report(forest, X[["shop"]], Y, path)
    with pytest.raises(ValueError, match="is the table that the model was fitted on"):
        qw.report(forest, X, Y, path, rows="new")
    assert path.read_text() == "old"


def browse(page, folder):
    """The loaded page, its console messages and the addresses that it asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        origin = f"http://127.0.0.1:{server.server_port}"
        flags = [
            "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
            "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-logging=stderr",
            f"--user-data-dir={folder}/profile", f"--log-net-log={folder}/net.json", "--dump-dom",
            *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        ]  # fmt: skip
        try:
            run = subprocess.run(
                [BROWSER, *flags, origin], capture_output=True, text=True, check=True, timeout=300
            )
        finally:
            server.shutdown()
    events = [
        event.get("params", {}) for event in json.loads((folder / "net.json").read_text())["events"]
    ]
    asked = {event["url"] for event in events if event.get("initiator") == origin}
    return run.stdout, [line for line in run.stderr.splitlines() if "CONSOLE" in line], asked


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_the_report_loads_with_no_error_and_no_request(page, tmp_path):
    loaded, messages, asked = browse(page, tmp_path)
    assert "Worst-predicted rows" in loaded and not messages and not asked
    _, messages, asked = browse("<script>missing()</script><img src=/picture>", tmp_path)
    assert messages and asked, "the check itself is blind"
