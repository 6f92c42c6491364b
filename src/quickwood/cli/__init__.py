"""The command line."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

import click

from quickwood.cli.commands import app
from quickwood.cli.printing import note, printable

INTERRUPTED = 130


def _describe(error: Exception) -> str:
    if isinstance(error, click.ClickException):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | TypeError | OSError | ImportError | NotImplementedError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"{type(error).__name__}: {error} (QUICKWOOD_TRACEBACK=1 shows where)"


def _run(arguments: Sequence[str]) -> int:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            warnings.showwarning = lambda message, *_: note(" ".join(str(message).split()))
            return app.main(arguments or ["--help"], "quickwood", standalone_mode=False) or 0
    except click.Abort as abort:
        if isinstance(abort.__cause__, KeyboardInterrupt):
            return INTERRUPTED
        message, status = "a file ends too early", 1  # Click takes EOFError for Ctrl-D.
    except Exception as error:
        if os.environ.get("QUICKWOOD_TRACEBACK"):
            raise
        message, status = _describe(error), getattr(error, "exit_code", 1)
    print("error:", printable(" ".join(message.split())), file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. By default it is this process's own command."""
    if arguments is not None:
        return _run(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # The libraries' modules live until the end, so searching them for garbage only takes time.
    gc.set_threshold(200_000)
    status = _run(sys.argv[1:])
    if status == INTERRUPTED:
        os._exit(status)  # Python would wait for the fits on other threads.
    gc.freeze()
    return status
