"""The choice of weighted sums."""

from quickwood.features.weighted_sum import choose_sums as choose_sums
