"""Every kind of feature, by its name in a model file."""

from quickwood.features.calendar import Calendar
from quickwood.features.elapsed import Elapsed
from quickwood.features.feature import Feature
from quickwood.features.lookup import Lookup
from quickwood.features.text import Text
from quickwood.features.weighted_sum import WeightedSum

_ALL: tuple[type[Feature], ...] = (Lookup, WeightedSum, Calendar, Elapsed, Text)
KINDS = {kind.kind: kind for kind in _ALL}
