"""Names for offsets from UTC, as Polars computes only in the zones that have a name."""

import datetime
import functools
import zoneinfo


@functools.cache
def named_zone(zone: str) -> str:
    """A zone that keeps an offset such as +05:30 all year, or else UTC. A name stays as it is."""
    if zone[0] not in "+-":
        return zone
    offset = datetime.datetime.strptime(zone, "%z").utcoffset() or datetime.timedelta()
    hours = offset / datetime.timedelta(hours=1)
    if hours.is_integer():
        # These names count hours behind UTC.
        return f"Etc/GMT{-int(hours):+}" if hours and -12 <= hours <= 14 else "UTC"
    days = [datetime.datetime(year, month, 1) for year in (2000, 2025) for month in (1, 7)]
    for name in sorted(zoneinfo.available_timezones()):
        if "/" in name and all(zoneinfo.ZoneInfo(name).utcoffset(day) == offset for day in days):
            return name
    return "UTC"
