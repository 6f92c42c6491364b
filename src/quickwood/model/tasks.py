"""What a model may be for. A new task is one entry of `TASKS`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Link
from quickwood.model.outputs import class_labels, class_numbers, squeezed
from quickwood.runtime.arrays import Array, Floats

# Of the time to an event, in a model of accelerated failure time.
DISTRIBUTIONS = ("lognormal", "loglogistic", "weibull")


class Task(NamedTuple):
    """What a model's outputs mean."""

    name: str  # As files, the registry of estimators and the command line spell it.
    has_classes: bool  # Then the outputs are the shares of every target's classes, side by side.
    links: tuple[Link, ...]  # Those that its ensembles may have.
    # From the outputs and each target's classes, to what `predict` returns.
    decide: Callable[[Floats, Sequence[Array]], Array]


def _likeliest_classes(shares: Floats, classes: Sequence[Array]) -> Array:
    if len(classes) > 1:
        return class_labels(class_numbers(shares, list(map(len, classes))), classes)
    is_pair = shares.shape[1] == 2  # Where argmax would take longer than most models.
    return classes[0].take(shares[:, 1] > shares[:, 0] if is_pair else shares.argmax(1))


def _numbers(outputs: Floats, _: Sequence[Array]) -> Array:
    return squeezed(outputs)


def _usual_or_not(ratios: Floats, _: Sequence[Array]) -> Array:
    return np.where(ratios[:, 0] > 1, -1, 1)


TASKS = {
    task.name: task
    for task in [
        Task("classification", True, ("identity", "logistic", "softmax"), _likeliest_classes),
        Task("regression", False, ("identity", "logistic", "exp"), _numbers),
        # A risk, which is higher for a sooner event.
        Task("survival", False, ("identity", "exp"), _numbers),
        # A row's anomaly score over the threshold.
        Task("anomaly", False, ("exp",), _usual_or_not),
        Task("ranking", False, ("identity",), _numbers),  # A score that orders a query's rows.
    ]
}


def supervised_task(has_classes: bool) -> Task:
    """The task of a model whose source says only whether it has classes."""
    return TASKS["classification" if has_classes else "regression"]
