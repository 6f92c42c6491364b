"""The largest tables that are accepted."""

MAX_ROWS = 2_000_000_000  # Rows are numbered in int32.
MAX_COLUMNS = 5_000_000
MAX_CLASSES = 10_000
MAX_CATEGORIES = 16_000_000  # In one column. Every code is exact in float32.


def check_limit(count: int, limit: int, what: str, advice: str = "") -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} are more than the limit of {limit:,}{advice}")
