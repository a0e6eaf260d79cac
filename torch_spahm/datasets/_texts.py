"""Opening one text file, which may be compressed or lie in a zip archive."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from torch_spahm.datasets._files import decompressed, is_hidden, peek, reporting_damage
from torch_spahm.errors import FormatError, InputError


@contextmanager
def open_text_file(path: Path, *, announce: bool = True) -> Iterator[IO[bytes]]:
    """Open a file, or ``archive.zip/member``. Of a whole archive, open the smallest text.

    Args:
        announce: Whether to warn if an archive offered a choice.
    """
    member = None
    if not path.exists() and path.parent.is_file():
        path, member = path.parent, path.name
    if not path.is_file():
        raise InputError(
            f"Expected a file at {path}, found {'a folder' if path.exists() else 'none'}."
        )
    with path.open("rb") as file, reporting_damage(str(path)):
        if member is None and peek(file, 4) != b"PK\x03\x04":
            yield decompressed(file)
            return
        try:
            with zipfile.ZipFile(file) as archive:
                names = _texts_in(archive, member, path)
                if announce and len(names) > 1:
                    message = (
                        f"Reading {names[0]}. For another, give a path such as {path / names[1]}."
                    )
                    warnings.warn(message, stacklevel=4)
                with archive.open(names[0]) as content:
                    yield content
        except zipfile.BadZipFile as error:
            raise FormatError(f"{path} is damaged, or is not a zip file ({error}).") from error


def _texts_in(archive: zipfile.ZipFile, member: str | None, path: Path) -> list[str]:
    entries = sorted(archive.infolist(), key=lambda entry: entry.file_size)
    names = [PurePosixPath(entry.filename) for entry in entries]
    texts = [n for n in names if n.suffix.lower() in (".txt", ".vec") and not is_hidden(n)]
    if chosen := [str(name) for name in texts if member in (None, name.name)]:
        return chosen
    raise FormatError(
        f"{path}: expected {member or 'a .txt file'} in it, got {archive.namelist()[:8]}."
    )
