"""The command that checks an install: warmup."""

import numpy as np

from quickwood.cli.printing import Printer
from quickwood.estimators.registry import estimator_class
from quickwood.runtime.builds import chosen_build, this_platform


def warm_up(printer: Printer) -> None:
    """Fit and predict a tiny table, which loads the kernels and runs the main ones."""
    X = np.random.default_rng(0).random((300, 3))
    y = X[:, 0] > 0.5
    for family in ("forest", "boosting"):
        model = estimator_class(family, "classification")(random_state=0).fit(X, y)
        if np.mean(model.predict(X) == y) < 0.9:
            raise RuntimeError(f"This install is broken: its {family} did not learn a simple rule")
    platform, build = this_platform().name, chosen_build().name
    line = f"Quickwood works here, with its {build} build for {platform}."
    printer.add([line], platform=platform, build=build)
