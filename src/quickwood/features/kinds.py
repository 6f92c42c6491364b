"""Every kind of feature, by its name in a model file."""

from quickwood.features.feature import Feature
from quickwood.features.lookup import Lookup
from quickwood.features.weighted_sum import WeightedSum

KINDS: dict[str, type[Feature]] = {kind.kind: kind for kind in (Lookup, WeightedSum)}
