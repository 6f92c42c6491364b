"""Writing a file so that a failure leaves the old one whole."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]
_DRAFT_NAME = ".quickwood-{}.tmp"


def _lock(file: BinaryIO, wait: bool) -> None:
    """Mark a draft as in use until it is closed, or its process ends in any way."""
    if sys.platform != "win32":  # There, no open file can be deleted.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_on_windows(file: BinaryIO) -> None:
    """Windows renames and deletes only closed files. Elsewhere the lock must outlast either."""
    if sys.platform == "win32":
        file.close()


def _clear_abandoned_drafts(folder: Path) -> None:
    """Remove what killed writers left. A writer that is still at work keeps its draft."""
    for draft in folder.glob(_DRAFT_NAME.format("*")):
        with contextlib.suppress(OSError), open(draft, "rb") as file:
            _lock(file, wait=False)
            _close_on_windows(file)
            draft.unlink()


def _open_locked(draft: Path) -> BinaryIO:
    while True:
        file = open(draft, "xb")  # noqa: SIM115
        with contextlib.suppress(OSError):  # Where there are no locks, nothing is cleared either.
            _lock(file, wait=True)
        if draft.exists():  # Another writer may have cleared it just before the lock.
            return file
        file.close()


@contextlib.contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` when the block ends without an error.

    As with `open`, links are followed and an existing file keeps its permissions.
    """
    if Path(path).exists() and not Path(path).is_file():
        with open(path, "wb") as stream:  # A pipe or a device must not be replaced.
            yield stream
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    _clear_abandoned_drafts(target.parent)
    draft = target.with_name(_DRAFT_NAME.format(os.urandom(8).hex()))
    try:
        with _open_locked(draft) as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            _close_on_windows(file)
            os.replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and error.filename == str(draft):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
