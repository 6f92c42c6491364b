"""From the sums of the trees to raw scores, and from those to predictions."""

from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Link
from quickwood.runtime.arrays import Floats
from quickwood.runtime.elementary import exp
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.vectors import larger, smaller


class Totals(NamedTuple):
    """How a row's sums, which are `stride` apart, become its raw scores."""

    stride: int
    divisor: float
    base_score: Floats


@inline
def _two_shares(raw: Floats, shares: Floats) -> None:
    """Fill both classes' shares from log odds, which are overwritten.

    Neither share is found by taking the other from 1, which would lose digits.
    """
    for row in range(len(raw)):
        raw[row] = exp(smaller(larger(raw[row], -690.0), 690.0))
    for row in range(len(raw)):
        odds = raw[row]
        shares[2 * row], shares[2 * row + 1] = 1 / (1 + odds), odds / (1 + odds)


@inline
def _softmax(shares: Floats, n_classes: int) -> None:
    for first in range(0, len(shares), n_classes):
        top = -np.inf
        for i in range(first, first + n_classes):
            top = larger(top, shares[i])
        for i in range(first, first + n_classes):
            shares[i] -= top
    for i in range(len(shares)):
        shares[i] = exp(shares[i])
    for first in range(0, len(shares), n_classes):
        total = 0.0
        for i in range(first, first + n_classes):
            total += shares[i]
        for i in range(first, first + n_classes):
            shares[i] /= total


@subroutine
def finish_rows(totals: Totals, sums: Floats, n_classes: int, out: Floats) -> None:
    """Write raw scores or, given `n_classes`, their shares under the link. Overwrites `sums`."""
    stride, divisor, base = totals.stride, totals.divisor, totals.base_score
    n_rows, n_outputs = len(sums) // stride, len(base)
    if stride == 1:
        first = base[0]
        for row in range(n_rows):
            sums[row] = sums[row] / divisor + first
        if n_classes <= 1:
            for row in range(n_rows):
                out[row] = sums[row]
    else:
        for row in range(n_rows):
            for i in range(n_outputs):
                out[row * n_outputs + i] = sums[row * stride + i] / divisor + base[i]
    if n_classes > n_outputs:
        _two_shares(sums, out)
    elif n_classes > 0:
        _softmax(out[: n_rows * n_classes], n_classes)


@kernel
def _fill_shares(totals: Totals, raw: Floats, n_classes: int, shares: Floats) -> None:
    finish_rows(totals, raw, n_classes, shares)


def class_count(link: Link, n_outputs: int) -> int:
    """How many shares the link gives, which is 0 if it is not one of classes."""
    return 2 if link == "logistic" else n_outputs * (link == "softmax")


def class_shares(link: Link, raw: Floats) -> Floats:
    """Each class's probability, from (rows, outputs) under the logistic or softmax link.

    Under "logistic" each output is a label, whose two classes are side by side.
    """
    n_outputs = 1 if link == "logistic" else raw.shape[-1]
    shares = np.empty((raw.size // n_outputs, class_count(link, n_outputs)))
    totals = Totals(n_outputs, 1.0, np.zeros(n_outputs))
    _fill_shares(totals, np.array(raw, np.float64, order="C").ravel(), shares.shape[1], shares)
    return shares.reshape(len(raw), 2 * raw.shape[1]) if link == "logistic" else shares


def inverse_link(link: Link, raw: Floats) -> Floats:
    """Predictions in the shape of the raw scores: "logistic" gives the second class's share."""
    if link == "identity":
        return raw
    if link == "exp":
        return np.exp(raw)
    shares = class_shares(link, raw.reshape(-1, 1) if link == "logistic" else raw)
    return (shares[:, 1] if link == "logistic" else shares).reshape(raw.shape)


def vote_scores(n_classes: int) -> Floats:
    """AdaBoost's raw score for each class's vote: log odds for two classes, else softmax inputs."""
    if n_classes == 2:
        return np.array([[-2.0], [2.0]])
    others = max(n_classes - 1, 1)
    return np.where(np.eye(n_classes), n_classes > 1, -1 / others) / others
