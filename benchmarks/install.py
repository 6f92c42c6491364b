"""Times installs and first runs, each in a new environment: `python -m benchmarks.install WHEEL`.

The source install is of the last commit. It needs only the standard library, pip and git.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TABLE = "import numpy as np; X = np.random.default_rng(0).random((500, 8)); y = X[:, 0] > X[:, 1]\n"
OUR_SCRIPT = f"""{TABLE}import quickwood as qw
for model in qw.RandomForestClassifier(), qw.GradientBoostingClassifier():
    model.fit(X, y).predict(X), model.shap_values(X)
"""
LIGHTGBM_SCRIPT = f"""{TABLE}from lightgbm import LGBMClassifier as Model
forest = Model(boosting_type="rf", subsample=0.63, subsample_freq=1, verbose=-1)
for model in forest, Model(verbose=-1):
    model.fit(X, y).predict(X), model.predict(X, pred_contrib=True)
"""
FIT_PENGUINS = ["-m", "quickwood", "fit", ROOT / "examples/penguins.csv", "--target", "species"]
SERVE = """import quickwood.serve
penguin = {"island": "Dream", "bill_length_mm": 39.5, "bill_depth_mm": 17.8, "sex": "female",
           "flipper_length_mm": 188, "body_mass_g": 3300, "year": 2007}
quickwood.serve.load("penguins.qw").predict_one(penguin)
"""
# Nothing that this checkout has compiled or imported may help a new environment.
VARIABLES = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "QUICKWOOD"))}


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder, symlinks=True)
        self.folder, self._python = folder, folder / "bin/python"

    def _seconds(self, command: list) -> float:
        start = time.perf_counter()
        subprocess.run(
            command, cwd=self.folder.parent, env=VARIABLES, stdout=subprocess.DEVNULL, check=True
        )
        return time.perf_counter() - start

    def install(self, *arguments: object) -> float:
        pip = [sys.executable, "-m", "pip", "--python", self._python]
        return self._seconds([*pip, "install", "--quiet", "--no-cache-dir", *arguments])

    def run(self, *arguments: object) -> float:
        return self._seconds([self._python, *arguments])

    def megabytes(self) -> float:
        files = (path for path in self.folder.rglob("*") if not path.is_symlink())
        return sum(path.stat().st_size for path in files if path.is_file()) / 1e6


def show(name: str, figure: float, most: float, unit: str = "s") -> None:
    verdict = "met" if figure <= most else "**missed**"
    print(f"| {name} | {figure:.3g} {unit} | {most:.3g} {unit} | {verdict} |", flush=True)


def first_runs(name: str, environment: Environment, lightgbm_seconds: float) -> None:
    seconds = environment.run(*FIT_PENGUINS, "--output", "penguins.qw")
    show(f"{name}: first `quickwood fit`", seconds, 1.5)
    seconds = environment.run("-c", OUR_SCRIPT)
    show(f"{name}: first script, against LightGBM's", seconds, lightgbm_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="a wheel for this machine, from `make wheels`")
    parser.add_argument("--no-source", action="store_true", help="leave out the source install")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("| Case | Figure | At most | Verdict |\n|---|---|---|---|")
        peer = Environment(Path(scratch, "lightgbm"))
        peer.install("lightgbm", "scikit-learn")
        lightgbm_seconds = peer.run("-c", LIGHTGBM_SCRIPT)

        whole = Environment(Path(scratch, "wheel"))
        whole.install(given.wheel.resolve())
        first_runs("Wheel", whole, lightgbm_seconds)

        small = Environment(Path(scratch, "serving"))
        small.install("--no-deps", given.wheel.resolve(), "numpy")
        show("Serving: install", small.megabytes(), 100, "MB")
        pairs = [(small.run("-c", SERVE), small.run("-c", "import numpy")) for _ in range(15)]
        serving, bare = map(statistics.median, zip(*pairs, strict=True))
        show("Serving: first prediction, against twice `import numpy`", serving, 2 * bare)

        if not given.no_source:
            source = Environment(Path(scratch, "source"))
            show("Source: install", source.install(f"git+{ROOT.as_uri()}"), 150)
            first_runs("Source", source, lightgbm_seconds)


if __name__ == "__main__":
    main()
