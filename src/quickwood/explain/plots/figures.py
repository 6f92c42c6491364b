"""What the plots share."""

import functools
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.text import Text

from quickwood.explain.wording import one_line

BLUE, ORANGE, GREY, INK = "#2b6cb0", "#dd6b20", "#a0aec0", "#1a202c"
_WIDE_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "Arial Unicode MS",
    "WenQuanYi Micro Hei",
)


def literal(text: object, width: int | None = None) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return one_line(text, width).replace("$", r"\$")


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.0) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=(width, height), layout="constrained")[1]


def bar_height(n_rows: int) -> float:
    """Inches for a plot with a row for each column of a table."""
    return 1.0 + 0.28 * n_rows


def label_rows(ax: Axes, labels: Any, width: int | None = 32) -> None:
    """Name the rows at y = 0, 1, ..., from the top down."""
    ax.set_yticks(range(len(labels)), [literal(label, width) for label in labels])
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def spare_ticks(ax: Axes, whole: bool = False) -> None:
    """Few and short labels on the x axis, which long row names may leave narrow."""
    ax.locator_params(axis="x", nbins=5, integer=whole)
    ax.ticklabel_format(axis="x", scilimits=(-3, 5))


def date_ticks(ax: Axes) -> None:
    """The same for an x axis of dates."""
    ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


@functools.cache
def _fallback_fonts() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [name for name in _WIDE_FONTS if name in installed]


def finished(ax: Axes) -> Axes:
    """Drop the frame's far sides, and let Chinese, Japanese and Korean names find a font."""
    ax.spines[["top", "right"]].set_visible(False)
    for text in ax.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily([*rcParams["font.family"], *_fallback_fonts()])
    return ax
