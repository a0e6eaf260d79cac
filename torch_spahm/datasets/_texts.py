"""The lines of a text file, which may be compressed or lie in a zip archive."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath

from torch_spahm.datasets._files import as_text, decompressed, is_hidden, peek, reporting_damage
from torch_spahm.errors import FormatError, InputError


def texts_in(path: Path, name: str | None = None) -> Sequence[str | None]:
    """List a zip's texts, or those called `name`, from the smallest up. Another file is [None]."""
    if not path.is_file():
        raise InputError(
            f"Expected a file at {path}, found {'a folder' if path.exists() else 'none'}."
        )
    with path.open("rb") as file, _reporting_damage(path):
        if name is None and peek(file, 4) != b"PK\x03\x04":
            return [None]
        with zipfile.ZipFile(file) as archive:
            entries = sorted(archive.infolist(), key=lambda entry: entry.file_size)
    names = [entry.filename for entry in entries]
    if chosen := [each for each in names if _is_text(PurePosixPath(each), name)]:
        return chosen
    raise FormatError(f"{path}: expected {name or 'a .txt file'} in it, got {names[:8]}.")


@contextmanager
def open_lines(path: Path, member: str | None) -> Iterator[Iterator[str]]:
    """Open one of `texts_in`."""
    with _reporting_damage(path), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if member is not None:
            archive = stack.enter_context(zipfile.ZipFile(file))
        content = file if member is None else stack.enter_context(archive.open(member))
        yield stack.enter_context(as_text(decompressed(content), str(path)))


def _is_text(member: PurePosixPath, name: str | None) -> bool:
    is_text = member.suffix.lower() in (".txt", ".vec") and not is_hidden(member)
    return is_text and name in (None, member.name)


@contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        with reporting_damage(str(path)):
            yield
    except zipfile.BadZipFile as error:
        raise FormatError(f"{path} is damaged, or is not a zip file ({error}).") from error
