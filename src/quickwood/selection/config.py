"""A booster's settings, and what a fit chose, which a later fit can take in place of a search."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from quickwood.features.weighted_sum import FEW_SUMS, MANY_SUMS
from quickwood.grow.boost.state import Rules

# By effort: a lone last model's least rate, and its most rounds as a multiple of its trial's most.
_REFIT_STEPS = {"normal": (0.033, 0.8), "best": (0.01, 3)}
_NO_SEARCH = {"early_stopping": False, "has_trials": False, "refit": False, "slows_down": False}


@dataclasses.dataclass(frozen=True)
class Config:
    """One model's settings, with every "auto" made definite.

    The defaults are a plain booster's, as in scikit-learn's HistGradientBoosting.
    """

    n_estimators: int = 100  # The most rounds.
    learning_rate: float = 0.1
    max_leaf_nodes: int | None = 31
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    subsample: float = 1.0
    max_features: float = 1.0
    max_bins: int = 255
    random_cuts: bool = False
    shared_trees: bool = False

    derived_columns: bool = False  # Whether any of the next three may be on.
    category_means: bool = False
    category_pairs: bool = False
    number_pairs: bool = False
    most_sums: int = FEW_SUMS

    # The trees start from this share of an additive model, whose curves bend so much.
    curve_share: float = 0.0
    curve_bend: float = 0.0

    # For rows in time order.
    time_spans: int | None = None  # That splits on the time can tell apart; None is no limit.
    half_life: float | None = None  # Of a row's weight, as a share of the table's rows.

    early_stopping: bool = False
    validation_fraction: float = 0.1  # Held out by each fold. From 1 up, a count of rows.
    n_folds: int = 1
    n_iter_no_change: int = 10
    has_trials: bool = False  # Validation may change some settings.
    refit: bool = False  # A last model on all rows follows the validation,
    slows_down: bool = False  # and may take more and smaller steps.

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def work(self) -> float:
        """A rough guide to how long its rounds take, beside another config's on the same rows."""
        return self.n_estimators * (self.max_leaf_nodes or 100) ** 0.5 * (1 + self.number_pairs)

    def held_out_share(self, n_rows: int) -> float:
        """Of so many rows, by each fold."""
        fraction = self.validation_fraction
        return fraction / n_rows if fraction >= 1 else fraction

    def rules(self, fixed: Rules, n_rows: int, gradient_unit: float = 1.0) -> Rules:
        """These settings, beside the `fixed` rules that no trial changes."""
        return fixed._replace(
            learning_rate=float(self.learning_rate),
            max_leaves=min(self.max_leaf_nodes or 2**30, 2**30),
            min_leaf_rows=min(self.min_samples_leaf, 2**30),
            l1=fixed.l1 / gradient_unit,
            has_random_cuts=self.random_cuts,
            l2=float(self.l2_regularization),
            column_share_by_split=float(self.max_features),
            min_category_rows=min(max(self.min_samples_leaf, n_rows // 100), 10),
        )

    def for_refit(self, reach: float, n_averaged: int, effort: str) -> Self:
        """For a model on all rows that goes as far as `reach` rounds of this config would.

        If it may, it takes smaller steps. An average smooths them too, so its members need fewer.
        """
        n_rounds = n_steps = min(round(reach), self.n_estimators)
        if self.slows_down:
            least_rate, size = _REFIT_STEPS[effort]
            alone = min(n_rounds * self.learning_rate / least_rate, size * self.n_estimators)
            n_steps = max(1, round(alone / n_averaged**0.5))
            if self.random_cuts:  # Their small leaves overshoot at a rate that was not tried.
                n_steps = max(n_steps, n_rounds)
        rate = self.learning_rate * (n_rounds / n_steps)
        return self.replace(n_estimators=n_steps, learning_rate=rate)


class Choices(NamedTuple):
    members: list[Config]  # Of the models that are averaged, the best first.
    shift: float = 0.0  # Added to the first score, to keep a total or to cover a quantile.
    drift: float = 0.0  # Added past the last training row; see `drift.py`.

    def params(self, n_rounds: int) -> dict[str, Any]:
        """The best member's settings, but the whole model's rounds; and how the others differ."""
        best, *others = map(dataclasses.asdict, self.members)
        differences = [
            {k: v for k, v in one.items() if v != best[k] or k == "n_estimators"} for one in others
        ]
        return best | {
            "n_estimators": n_rounds,
            "own_rounds": best["n_estimators"],
            "averaged_with": differences,
            "score_shift": self.shift,
            "drift": self.drift,
        }

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        """The inverse of `params`. The caller checks those fields that are parameters too."""
        try:
            best = {one.name: params[one.name] for one in dataclasses.fields(Config)}
            best["n_estimators"] = params["own_rounds"]
            members = [Config(**best), *(Config(**best | one) for one in params["averaged_with"])]
            shift, drift = float(params["score_shift"]), float(params["drift"])
            is_sound = math.isfinite(shift + drift) and all(
                int(one.time_spans or 1) in range(1, 256)
                and float(one.half_life or 1) > 0
                and one.most_sums in (FEW_SUMS, MANY_SUMS)
                and 0 <= float(one.curve_share) <= 1
                and 0 <= float(one.curve_bend) <= 1
                for one in members
            )
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"settings must be the params_ of a booster that this release fitted: {error!r}"
            ) from None
        if not is_sound:
            raise ValueError(
                "settings has a score_shift, drift, curve, or limit on sums or time out of range"
            )
        return cls(members, shift, drift)

    def for_fit(self, given: Mapping[str, Any]) -> Self:
        """With no search, and under the settings that the user has `given` since."""
        return self._replace(
            members=[one.replace(**{**given, **_NO_SEARCH}) for one in self.members]
        )
