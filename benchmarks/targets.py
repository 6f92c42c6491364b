"""What each suite is meant to show."""

from functools import partial
from typing import NamedTuple

from benchmarks.cases import BOOSTERS, HELD_OUT


class Target(NamedTuple):
    """A ratio is the best peer's figure over Quickwood's, so higher is better."""

    figures: str  # Separated by "|".
    cases: str = ""  # A pattern in the cases' names.
    against: tuple[str, ...] | None = None  # None is every peer.
    mean: float | None = None  # The least geometric mean of the ratios.
    each: float | None = None  # The least ratio.
    share: tuple[float, float] | None = None  # This share of the ratios is above that ratio.
    least: float | None = None  # Bounds on Quickwood's own figure.
    most: float | None = None
    subject: str = ""  # Says which cases, in words.

    @property
    def title(self) -> str:
        figures = "every time" if self.figures == TIMES else self.figures.replace("|", "; ")
        against = f"against {', '.join(self.against)}" if self.against else ""
        cases = self.subject or self.cases.replace("|", " and ")
        title = ", ".join(filter(None, [figures, cases, against]))
        return title[0].upper() + title[1:]


def _defaults(tables: str, subject: str) -> list[Target]:
    boosting = partial(Target, cases=f"({tables}), default boost", subject=f"boosting on {subject}")
    forest = partial(Target, cases=f"({tables}), default forest", subject=f"forests on {subject}")
    catboost = partial(boosting, against=("CatBoost",))
    return [
        catboost("loss", mean=1 / 0.99, each=1 / 1.05, share=(2 / 3, 1)),
        boosting("loss", against=("LightGBM", "XGBoost"), share=(0.9, 1)),
        catboost("fit", mean=5, each=1),
        catboost("predict", mean=1),
        catboost("size", mean=0.5),
        forest("loss", mean=1, each=1 / 1.05),
    ]


DENSE = "^(?!.*sparse)"  # One sparse case's large lead would lift a mean.
SOURCES = ("scikit-learn", "LightGBM", "XGBoost")
TIMES = "fit|predict|SHAP, 1 row|SHAP, 10,000 rows|interactions|interventional|permutation"
TIMES += "|save|load|command"

TARGETS: dict[str, list[Target]] = {
    "forest": [
        Target("fit", against=("oneDAL",), mean=6, each=4),
        Target("predict", mean=5, each=3),
        Target("slowdown from empty columns", most=1.5),
        Target("memory", against=("scikit-learn",), each=2),
        Target("size", against=("scikit-learn",), each=5),
    ],
    "tree": [Target("fit", each=5)],
    "boosting": [
        Target("fit", DENSE, BOOSTERS, mean=4, each=2, subject="dense tables"),
        Target("fit", "depth 6", ("CatBoost",)),
        Target("predict", DENSE, mean=4, subject="dense tables"),
        Target("memory", DENSE, BOOSTERS, each=1, subject="dense tables"),
        Target("memory", "sparse", most=1e9),
        Target("fit", "hashed", ("LightGBM",), each=3),
        Target("slowdown from empty columns", most=1.5),
        Target("slowdown at ten times the rows", most=12),
        Target("speed-up from a second thread", least=1.7),
        Target("distinct models at 1, 2 and 7 threads", most=1),
    ],
    "family": [
        Target("fit", "adaboost", each=20),
        Target("fit", "bagging", each=10),
        Target("fit", "absolute error", each=3),
        Target("fit", "extra trees", each=5),
        Target("quantiles", each=3),
        Target("coverage", "intervals", least=0.87, most=0.95),
    ],
    "defaults": [
        *_defaults(r"^\w+", "the sixteen tables"),
        *_defaults(HELD_OUT, "the six not tuned on"),
        *_defaults("::.*", "the ten unseen tables")[:-1],
        Target("loss over a constant's", most=1.02),
        Target("out-of-bag accuracy", least=0.48, most=0.52),
    ],
    "explain": [
        Target("SHAP, 1 row|SHAP, 10,000 rows", each=3),
        Target("interactions|interventional", each=5),
        Target("permutation", each=10),
        Target("report", most=10),
    ],
    "cli": [
        Target("--help", most=0.3),
        Target("fit penguins", most=1.5),
        Target("command", "quickwood fit", each=3),
        Target("process memory", "quickwood predict", most=1e9),
    ],
    "serving": [
        Target("1 row", "booster", (*SOURCES, "daal4py"), each=4),
        Target("1 row", "booster", ("ONNX Runtime",), each=1),
        Target("1 row", "forest", ("oneDAL",), each=20),
        Target("10 rows|100 rows|1,000 rows|1-row frame", each=2),
        Target("converted", against=SOURCES, each=5),
        Target("converted", against=("daal4py",), each=2),
        Target("load", each=3),
        Target("size"),
    ],
    "ordering": [Target("fit", "ranking", each=3), Target("fit", "survival", each=3)],
    "dask": [Target("fit", each=3)],
    "sweep": [
        Target(TIMES, mean=5, each=1, share=(0.95, 2)),
        Target("command", "quickwood (convert|report)", most=10, subject="where no peer has one"),
    ],
}
