"""The survival curves in a forest's leaves."""

from typing import NamedTuple

from quickwood.runtime.arrays import Float32s, Int32s


class LeafCurves(NamedTuple):
    """Each leaf's Kaplan-Meier curve, as its steps down from 1.

    A leaf steps only at its own rows' events, so a tree has no more steps than rows.
    """

    n_steps: Int32s  # Of each leaf.
    step_time: Int32s  # A position in the model's `event_times_`.
    step_drop: Float32s
