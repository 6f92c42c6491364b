"""Groups of rows, and charts of a figure for each group."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from quickwood.data.schema import Column
from quickwood.explain.plots.figures import BLUE, ORANGE, finished, label_rows, spare_ticks
from quickwood.explain.wording import cell_text, rounded
from quickwood.runtime.arrays import Array, Floats, Ints

_MOST_BANDS = 10


def equal_bands(values: Floats, sizes: Floats, n_bands: int = _MOST_BANDS) -> Ints:
    """Each row's band, from 0 for the lowest values. Bands have about equal total size, equal
    values share one, and none is empty."""
    value_of_row = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(value_of_row, sizes)
    if len(totals) <= n_bands:
        return value_of_row
    bands = (n_bands * (totals.cumsum() - totals / 2) / totals.sum()).astype(np.intp)
    return np.unique(bands.clip(max=n_bands - 1), return_inverse=True)[1][value_of_row]


def column_bands(column: Column, cells: Floats, sizes: Floats) -> tuple[Ints, list[str]]:
    """Each row's band and the bands' names: ranges, or the commonest categories, and then gaps."""
    is_present = ~np.isnan(cells)
    present, bands = cells[is_present], np.full(len(cells), -1)
    names: list[str] = []
    if column.kind == "category":
        totals = np.bincount(present.astype(np.intp), sizes[is_present])
        for code in np.argsort(-totals, kind="stable")[
            : min(_MOST_BANDS, np.count_nonzero(totals))
        ]:
            bands[cells == code] = len(names)
            names.append(cell_text(column, code))
    elif len(present):
        bands[is_present] = equal_bands(present, sizes[is_present])
        for band in range(bands.max() + 1):
            own = cells[bands == band]
            ends = [
                rounded(end, 3) if column.kind == "number" else cell_text(column, end)[:10]
                for end in (own.min(), own.max())
            ]
            names.append(" to ".join(dict.fromkeys(ends)))
    if (bands < 0).any():
        bands[bands < 0] = len(names)
        names.append("other or missing" if column.kind == "category" else "missing")
    return bands, names


def band_means(bands: Ints, values: Array, weights: Floats, sizes: Floats | None = None) -> Floats:
    """Each band's weighted total of the values, over that of `sizes`: by default, their mean."""
    with np.errstate(invalid="ignore"):
        below = np.bincount(bands, weights if sizes is None else weights * sizes)
        return np.bincount(bands, weights * values) / below


def draw_lines(ax: Axes, places: Array, lines: Mapping[str, Floats], axis_name: str) -> None:
    """One or two named series over the same places. The second is dashed."""
    styles = [("o-", BLUE), ("o--", ORANGE)]
    for (name, values), (style, colour) in zip(lines.items(), styles, strict=False):
        ax.plot(places, values, style, color=colour, markersize=4, label=name)
    ax.set_ylabel(axis_name)
    ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    finished(ax)


def draw_rows(
    ax: Axes, names: Sequence[str], actual: Floats, expected: Floats, axis_name: str
) -> None:
    """A bar for what happened in each band, and a mark for what was expected."""
    bars = ax.barh(range(len(names)), actual, 0.7, color=BLUE)
    marks = ax.plot(expected, range(len(names)), "D", color=ORANGE, markeredgecolor="white")[0]
    ax.legend(
        [bars, marks], ["Actual", "Expected"], frameon=False, loc="lower right",
        bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0,
    )  # fmt: skip
    label_rows(ax, names, 24)
    ax.set_xlabel(axis_name)
    spare_ticks(ax)
    finished(ax)
