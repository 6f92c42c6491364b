"""On a CUDA GPU: run its checks, then time it beside our CPU path and XGBoost's CUDA build."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import measure, tables
from benchmarks.cases import booster
from benchmarks.learners import Learner, Quickwood, XgBoost
from benchmarks.runner import describe_machine
from quickwood import on_gpu
from quickwood.cuda import GPUError, require_gpu

ROOT = Path(__file__).parent.parent
FIT_SECONDS = 2.5  # A fit is repeated until this much time is spent, and the median counts.


class QuickwoodOnGpu(Quickwood):
    def fit(self, X: Any, settings: dict[str, Any]) -> Any:
        return on_gpu(super().fit(X, {**settings, "device": "cuda"}))


class XgBoostOnGpu(XgBoost):
    device = "cuda"

    def encoder(self) -> Any:
        """From a host array it would choose its bins on the CPU, so CuPy moves the table first."""
        codes = super().encoder()
        if importlib.util.find_spec("cupy") is None:
            return codes
        import cupy

        def encode(X: Any) -> Any:
            return cupy.asarray(codes(X))

        encode.levels = {}
        return encode

    def predict(self, X: Any) -> Any:
        found = super().predict(X)
        return found.get() if hasattr(found, "get") else found


def learners() -> dict[str, type[Learner]]:
    found = {"Quickwood, GPU": QuickwoodOnGpu, "Quickwood, CPU": Quickwood}
    if importlib.util.find_spec("xgboost") is not None:
        import xgboost

        if xgboost.build_info()["USE_CUDA"]:
            return found | {f"XGBoost {xgboost.__version__}, GPU": XgBoostOnGpu}
    print("XGBoost's CUDA build is not installed, so it is left out.\n")
    return found


def figures(kind: type[Learner], table: tables.Table, settings: dict, threads: int) -> list[float]:
    """Seconds to fit and to predict the training rows, both from the host, and the test loss."""
    kind("boosting", settings, table.head(5000), threads).predict(table.X_test)  # Compiles.
    fit = measure.measure(lambda: kind("boosting", settings, table, threads), FIT_SECONDS)
    loss = measure.loss(table.y_test, fit.result.predict(table.X_test), table.classes, True)
    return [fit.seconds, measure.seconds(lambda: fit.result.predict(table.X)), loss]


def benchmark(sizes: list[int], n_columns: int, n_rounds: int) -> None:
    from numba import cuda

    machine, kinds = describe_machine(), learners()
    cuda.detect()
    print(f"\n{machine['cpu']}, {machine['threads']} threads\n")
    print("| Table | Model | Library | Fit, s | Fit over our GPU's | Predict, s | Log loss |")
    print("|---|---|---|--:|--:|--:|--:|")
    for n_rows in sizes:
        made = tables.Made(2, n_rows, n_columns)
        (table,) = tables.load(made, ROOT, 1, False)
        for model in (booster(n_rounds, 63), booster(n_rounds, None, 6)):
            ours = None
            for name, kind in kinds.items():
                fit, predict, loss = figures(kind, table, model.settings, machine["threads"])
                ours = ours or fit
                cells = f"{fit:.2f} | {fit / ours:.2f}x | {predict:.3f} | {loss:.4f}"
                print(f"| {made} | {model.name} | {name} | {cells} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000, 10_000_000])
    parser.add_argument("--columns", type=int, default=28)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--skip-checks", action="store_true")
    arguments = parser.parse_args()
    try:
        require_gpu()
    except (GPUError, ImportError) as error:
        sys.exit(str(error))
    checks = [sys.executable, "-m", "pytest", "--quiet", "tests/gpu/device_checks.py"]
    if not arguments.skip_checks and subprocess.call(checks, cwd=ROOT):
        sys.exit("The checks failed, so nothing was timed.")
    benchmark(arguments.rows, arguments.columns, arguments.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
