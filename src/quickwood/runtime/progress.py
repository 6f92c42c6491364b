"""Keeps a long fit visible and interruptible."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
LONG_WORK_CELLS = 2_000_000  # Below this table size, no kernel runs for long.


@contextlib.contextmanager
def progress_bar(label: str, total: int, shown: object) -> Iterator[Callable[[], None]]:
    """A bar on standard error. Gives the function that advances it, from any thread."""
    if not shown:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda: bar.advance(task)


def interruptible(work: Callable[[], Result], cancel: Callable[[], None], n_cells: int) -> Result:
    """`work()`, which `cancel` stops on Ctrl-C. A thread in a kernel sees no signal."""
    if n_cells < LONG_WORK_CELLS:
        return work()
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(work).result()
        except BaseException:
            cancel()
            raise
