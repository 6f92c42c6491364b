"""From raw scores to predictions."""

import numpy as np

from quickwood.model.ensemble import Link
from quickwood.runtime.arrays import Floats
from quickwood.runtime.elementary import exp
from quickwood.runtime.jit import FixedTypes, kernel
from quickwood.runtime.vectors import larger, smaller


@kernel
def _fill_shares(raw: Floats, n_classes: int, shares: Floats) -> None:
    if len(shares) > len(raw):  # Log odds. Neither share is taken from 1, which would lose digits.
        for row in range(len(raw)):
            odds = exp(smaller(larger(raw[row], -690.0), 690.0))
            shares[2 * row], shares[2 * row + 1] = 1 / (1 + odds), odds / (1 + odds)
        return
    for first in range(0, len(raw), n_classes):
        top = -np.inf
        for i in range(first, first + n_classes):
            top = larger(top, raw[i])
        for i in range(first, first + n_classes):
            shares[i] = raw[i] - top
    for i in range(len(shares)):
        shares[i] = exp(shares[i])
    for first in range(0, len(raw), n_classes):
        total = 0.0
        for i in range(first, first + n_classes):
            total += shares[i]
        for i in range(first, first + n_classes):
            shares[i] /= total


_FILL_SHARES = FixedTypes(_fill_shares)


def class_shares(link: Link, raw: Floats) -> Floats:
    """Each class's probability, from (rows, outputs) under the logistic or softmax link."""
    raw = np.array(raw, np.float64, order="C")
    n_classes = 2 if link == "logistic" else raw.shape[-1]
    shares = np.empty((raw.size if link == "logistic" else raw.size // n_classes, n_classes))
    _FILL_SHARES.call((raw.reshape(-1), n_classes, shares))
    return shares


def inverse_link(link: Link, raw: Floats) -> Floats:
    """Of the same shape: "logistic" gives only the second class's probability."""
    if link == "identity":
        return raw
    if link == "exp":
        return np.exp(raw)
    shares = class_shares(link, raw)
    return (shares[:, 1] if link == "logistic" else shares).reshape(raw.shape)
