"""What each loss needs beyond its derivatives: a domain, a link and a first score."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from quickwood.grow.boost import losses
from quickwood.grow.boost.gradients import WIDTH
from quickwood.grow.boost.losses import loss_value
from quickwood.grow.boost.state import Objective, Rules
from quickwood.model.ensemble import Link
from quickwood.runtime.arrays import Array, Floats, binary_scale, for_kernel
from quickwood.runtime.jit import kernel

Derivatives = Callable[[Array, Floats], tuple[Array, Array]]
_LOG_RANGE = 50.0  # Holds the logarithm of any likely target.
_WILD_ROWS, _WILD_RATIO = 3, 100  # So many rows, so many times as far out as all the others.


@dataclasses.dataclass(frozen=True)
class Loss:
    name: str
    code: int
    link: Link = "identity"
    parameter: float = 0.0
    n_outputs: int = 1
    function: Derivatives | None = None  # A user's own.

    def own_derivatives(self, targets: Floats, scores: Floats) -> tuple[Array, Array]:
        """Call the user's function, on copies. Scores and results are (outputs, rows)."""
        assert self.function is not None
        raw = scores[0].copy() if len(scores) == 1 else scores.T.copy()
        result = self.function(targets.copy(), raw)
        if [np.shape(part) for part in (result if np.iterable(result) else ())] != [raw.shape] * 2:
            raise ValueError(f"The loss function must return two arrays of shape {raw.shape}")
        gradient, hessian = (np.asarray(part).T.reshape(scores.shape) for part in result)
        return gradient, hessian

    @property
    def max_step(self) -> float:
        """A Newton step on a log scale overshoots badly where the prediction is near zero."""
        return {"identity": math.inf, "exp": 5.0}.get(self.link, 10.0)


def classification_loss(loss: str | Derivatives, n_classes: int) -> Loss:
    if n_classes == 2:
        built_in = Loss("log_loss", losses.LOGISTIC, "logistic")
    else:
        built_in = Loss("log_loss", losses.SOFTMAX, "softmax", n_outputs=n_classes)
    if callable(loss):
        return dataclasses.replace(built_in, code=losses.GIVEN, function=loss)
    return built_in


def regression_loss(loss: str | Derivatives, parameter: float | None = None) -> Loss:
    if callable(loss):
        return Loss("custom", losses.GIVEN, function=loss)
    built_in = {
        "squared_error": Loss(loss, losses.SQUARED),
        "absolute_error": Loss(loss, losses.QUANTILE, parameter=0.5),
        "quantile": Loss(loss, losses.QUANTILE),
        "huber": Loss(loss, losses.HUBER),
        "poisson": Loss(loss, losses.POISSON, "exp"),
        "gamma": Loss(loss, losses.TWEEDIE, "exp", 2.0),
        "tweedie": Loss(loss, losses.TWEEDIE, "exp", 1.5),
    }[loss]
    return dataclasses.replace(built_in, parameter=parameter or built_in.parameter)


def in_units(loss: Loss, rules: Rules, unit: float) -> tuple[Loss, Rules]:
    """The same problem for targets divided by `unit`, under an identity link."""
    if loss.code == losses.QUANTILE:
        return loss, rules
    return dataclasses.replace(loss, parameter=loss.parameter / unit), rules._replace(
        l1=rules.l1 / unit
    )


def target_unit(loss: Loss, targets: Floats) -> float:
    """What to divide the targets by, since squares of extreme ones would overflow or vanish."""
    magnitude = max(targets.max(), -targets.min())
    is_extreme = loss.link == "identity" and not loss.function and not 1e-100 < magnitude < 1e100
    return binary_scale(magnitude) if is_extreme else 1.0


def check_domain(loss: Loss, targets: Floats) -> None:
    if loss.link != "exp":
        return
    is_strict = loss.parameter == 2
    if len(outside := targets[targets <= 0 if is_strict else targets < 0]):
        needs = "positive" if is_strict else "non-negative"
        raise ValueError(f"loss={loss.name!r} needs {needs} y, but y has {outside[0]}")


def weighted_quantile(values: Floats, weights: Floats | None, share: float) -> float:
    if weights is None or weights.min() == weights.max():
        place = max(math.ceil(share * len(values)) - 1, 0)
        return float(np.partition(values, place)[place])
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def tame_range(loss: Loss, targets: Floats) -> tuple[float, float] | None:
    """The range of all but a few wild targets, if there are such and the loss would heed them.

    Too few to fill a leaf, they cannot be learned, yet they would decide the validation loss, and
    so leave every other row at the mean that they have dragged away.
    """
    if loss.code not in (losses.SQUARED, losses.POISSON, losses.TWEEDIE):
        return None
    if len(targets) < 10 * _WILD_ROWS:
        return None
    distance = np.abs(targets / 2 - weighted_quantile(targets, None, 0.5) / 2)
    reach = np.partition(distance, -1 - _WILD_ROWS)[-1 - _WILD_ROWS]
    if not 0 < reach < distance.max() / _WILD_RATIO:
        return None
    tame = targets[distance / _WILD_RATIO <= reach]
    return float(tame.min()), float(tame.max())


def huber_delta(targets: Floats, weights: Floats) -> float:
    """1.345 robust standard deviations: as efficient as 95% of least squares on normal noise."""
    distance = np.abs(targets - weighted_quantile(targets, weights, 0.5))
    spread = weighted_quantile(distance, weights, 0.5) or np.average(distance, weights=weights)
    return float(1.345 / 0.6745 * spread) or 1.0


def coarse_mean(total: float, weight: float, low: float, high: float) -> float:
    """`low + total / weight`, rounded enough that the order of the sums does not show."""
    grid = binary_scale(min(high - low, total / weight)) * 2.0**-32
    return low + (round(total / weight / grid) * grid if grid else 0.0)


def _mean(values: Floats, weights: Floats) -> float:
    low = float(values.min())
    return coarse_mean(((values - low) * weights).sum(), weights.sum(), low, float(values.max()))


def weight_unit(weights: Floats, counts: Floats) -> float:
    """What to divide the weights by, so that their mean is not below 1."""
    return min(_mean(weights, counts), 1.0) if weights.min() < 1 else 1.0


def class_scores(class_weights: Floats, n_outputs: int) -> Floats:
    shares = class_weights / class_weights.sum()
    logs = np.log([max(coarse_mean(share, 1.0, 0.0, 1.0), 1e-15) for share in shares])
    return logs[1:] - logs[0] if n_outputs < len(logs) else logs - logs.mean()


def first_scores(loss: Loss, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
    """The best constant for each output, or near it; the trees take up the rest."""
    if loss.link in ("logistic", "softmax"):
        totals: Array = np.bincount(
            targets.astype(np.intp), weights, loss.n_outputs + (loss.link == "logistic")
        )
        scores = class_scores(totals, loss.n_outputs)
        return scores if offset is None else scores - np.average(offset, axis=0, weights=weights)
    if loss.link == "exp":
        if not targets.any():
            raise ValueError(f"loss={loss.name!r} needs some y above 0, but all are 0")
        exposure = 1.0 if offset is None else _mean(np.exp(offset[:, 0]), weights)
        return np.log([_mean(targets, weights) / exposure])
    residuals = targets if offset is None else targets - offset[:, 0]
    if loss.code in (losses.QUANTILE, losses.HUBER):
        share = loss.parameter if loss.code == losses.QUANTILE else 0.5
        return np.array([weighted_quantile(residuals, weights, share)])
    return np.array([_mean(residuals, weights)])


def own_first_score(loss: Loss, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
    """The constant at which a user's gradients sum to 0, as its raw score may be on any scale."""
    from scipy.optimize import brentq

    start = np.zeros((1, len(targets))) if offset is None else offset.T
    residuals = targets - start[0]

    def slope(constant: float) -> float:
        with np.errstate(all="ignore"):
            gradient = loss.own_derivatives(targets, start + constant)[0][0]
            return float(np.nan_to_num((gradient * weights)[weights > 0].sum()))

    low, high = min(residuals.min(), 0) - _LOG_RANGE, max(residuals.max(), 0) + _LOG_RANGE
    if not slope(low) < 0 < slope(high):
        return np.array([_mean(residuals, weights)])
    tolerance = 1e-9 * min(np.ptp(residuals[weights > 0]) or 1, 1)
    return np.array([brentq(slope, low, high, xtol=tolerance, maxiter=200, disp=False)])


@kernel
def _fill_losses(loss: int, parameter: float, targets: Floats, scores: Floats) -> None:
    for row in range(len(scores)):
        scores[row] = loss_value(loss, parameter, targets[row], scores[row])


def row_losses(loss: Loss, targets: Floats, scores: Floats) -> Floats:
    """Under a built-in loss, from scores of shape (rows, outputs)."""
    if loss.code == losses.SOFTMAX:
        own = scores[np.arange(len(scores)), targets.astype(np.intp)]
        return np.logaddexp.reduce(scores, axis=1) - own
    values = scores.flatten()
    _fill_losses(loss.code, float(loss.parameter), for_kernel(targets, np.float64), values)
    return values


def weight_format(
    smallest: float, largest: float, mean_log: float, n_rows: int
) -> tuple[float, bool]:
    """`Objective.weight_quantum` and `has_wide_weights`, from the weights' range and mean log2."""
    if smallest == largest == 1:
        return 0.0, False
    quantum = binary_scale(largest) * 2.0 ** -min(49, 61 - n_rows.bit_length())
    return quantum, bool(math.log2(largest) > mean_log + 7)


def make_objective(
    loss: Loss,
    targets: Floats,
    weights: Floats,
    held_out: Array | None,
    scores: Floats,
    subsample: float,
) -> Objective:
    """`scores` is (outputs, rows), and is updated in place as trees are added."""
    n_rows, smallest, largest = len(targets), weights.min(), weights.max()
    mean_log = np.log2(weights).mean() if smallest < largest else math.log2(largest)
    quantum, has_wide_weights = weight_format(smallest, largest, mean_log, n_rows)
    return Objective(
        loss=loss.code,
        parameter=float(loss.parameter),
        targets=for_kernel(targets, np.float64),
        weights=for_kernel(weights if weights.strides[0] else (), np.float64),
        held_out=for_kernel(() if held_out is None else held_out, np.uint8),
        scores=scores,
        log_totals=np.zeros((n_rows + WIDTH) * (loss.link == "softmax")),
        given=np.zeros((2 if loss.function else 0, *scores.shape)),
        subsample=float(subsample),
        first_row=0,
        total_rows=n_rows,
        weight_quantum=quantum,
        has_wide_weights=has_wide_weights,
    )
