"""Results for people and for programs."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from quickwood.runtime.wording import first_few


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def note(text: str) -> None:
    print("note:", printable(text), file=sys.stderr)


def label_text(label: Any) -> str:
    """A label as the commands print it."""
    return str(label).lower() if isinstance(label, bool) else str(label)


def listed(items: Iterable[Any], most: int = 12) -> str:
    return first_few(items, most, label_text)


def figure(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return "-"
    size = abs(value)
    return f"{value:.3g}" if 1e-12 < size < 1e-3 else f"{value:z,.{4 if size < 1000 else 0}f}"


def aligned(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Indented lines, with the first column to the left and the others to the right."""
    from rich.cells import cell_len

    cells = [[printable(figure(value)).replace("\n", " ") for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        rest = [pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True)]
        lines.append("  ".join(["", row[0] + pads[0], *rest]).rstrip())
    return lines


def score_lines(columns: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Sets of scores side by side."""
    from quickwood.selection.metrics import LABELS  # It imports NumPy, which --help does without.

    metrics = next(iter(columns.values()))
    rows = [[LABELS[m], *(scores[m] for scores in columns.values())] for m in metrics]
    return aligned([["", *columns], *rows])


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Printer:
    """Prints each part of a result when it is known, or all of it as one JSON object at the end."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._facts: dict[str, Any] = {}

    def add(self, lines: Iterable[str], **facts: Any) -> None:
        self._facts.update(facts)
        if not self._as_json and (text := "\n".join(lines)):
            print(printable(text), flush=True)

    def add_notes(self, notes: Sequence[str]) -> None:
        every = [*self._facts.get("notes", ()), *notes]
        self.add([f"  Note: {text}" for text in notes], notes=every)

    def finish(self) -> None:
        if self._as_json:
            print(json.dumps(_as_json(self._facts), indent=2, default=str))
