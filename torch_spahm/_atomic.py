"""Files that are written whole or not at all. The commands import this, so it needs no torch."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike, is_private: bool = False) -> Iterator[Path]:
    """Yield a scratch path, with the same suffix, that replaces `path` if the block succeeds.

    A private file can be read by its owner alone, from before anything is written to it.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    # Only the name's end is kept, or the prefix could take it past the file system's limit.
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}-{target.name[-50:]}")
    try:
        if is_private:
            scratch.touch(0o600, exist_ok=False)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
