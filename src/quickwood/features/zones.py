"""A time zone as a table of offsets, so that a model needs no zone database once it is fitted."""

import datetime
import functools
import re

import numpy as np

from quickwood.runtime.arrays import Int64s

_FIRST, _LAST = -2_208_988_800, 7_258_118_400  # 1900 and 2200, in seconds since 1970.
_STEP = 6 * 86_400  # No zone has changed its offset and changed it back within this time.
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def _named_zone(name: str) -> datetime.tzinfo:
    if name in ("", "UTC"):
        return datetime.UTC
    if re.fullmatch(r"[+-]\d\d:?\d\d", name):
        return datetime.datetime.strptime(name, "%z").tzinfo or datetime.UTC
    import zoneinfo  # Only a fit needs it.

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError):
        raise ValueError(
            f"its time zone {name!r} is unknown; convert it to an IANA zone, or set "
            "date_features=False"
        ) from None


@functools.lru_cache(maxsize=16)
def offset_table(name: str) -> tuple[Int64s, Int64s]:
    """When the zone's offset from UTC changes, and the offsets around those moments, in seconds.

    There is one more offset than changes.
    """
    zone = _named_zone(name)

    def offset_at(second: int) -> int:
        offset = (_EPOCH + datetime.timedelta(seconds=second)).astimezone(zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    changes, offsets = [], [offset_at(_FIRST)]
    probes = () if isinstance(zone, datetime.timezone) else range(_FIRST, _LAST, _STEP)
    for probe in probes:
        if offset_at(probe) != offsets[-1]:
            before, after = probe - _STEP, probe
            while after - before > 1:
                middle = (before + after) // 2
                if offset_at(middle) == offsets[-1]:
                    before = middle
                else:
                    after = middle
            changes.append(after)
            offsets.append(offset_at(probe))
    return np.array(changes, np.int64), np.array(offsets, np.int64)
