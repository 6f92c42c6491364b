"""The progress of a long fit, on standard error."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

_SECONDS_A_LINE = 5.0


class Advance(Protocol):
    """Counts one step, from any thread. The highest held-out `score` so far is shown."""

    def __call__(self, score: float | None = None, /) -> None: ...


@contextlib.contextmanager
def _bar(label: str, total: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TextColumn

    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)


@contextlib.contextmanager
def _lines(label: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """For a notebook or a log, where nothing can be redrawn: a line now and then, and the last."""
    line, printed, due = f"{label} 0/{total}", "", time.monotonic() + 1

    def flush() -> None:
        nonlocal printed, due
        if line != printed:
            print(line, file=sys.stderr, flush=True)
        printed, due = line, time.monotonic() + _SECONDS_A_LINE

    def show(done: int, note: str) -> None:
        nonlocal line
        line = f"{label} {done}/{total} {note}".rstrip()
        if time.monotonic() >= due:
            flush()

    yield show
    flush()


@contextlib.contextmanager
def progress_bar(
    label: str, total: int, shown: object, score: float | None = None
) -> Iterator[Advance]:
    """A bar in a terminal, and lines elsewhere. `score` is the held-out score to start from."""
    if not shown:
        yield lambda score=None: None
        return
    done, best, counting = 0, score, threading.Lock()
    with (_bar if sys.stderr.isatty() else _lines)(label, total) as show:

        def advance(score: float | None = None) -> None:
            nonlocal done, best
            with counting:
                done += 1
                if score is not None and (best is None or score > best):
                    best = score
                show(done, "" if best is None else f"held-out score {best:.5g}")

        yield advance
