"""From a path to text: folders, archives, compression and encodings, each known by its content."""

import bz2
import codecs
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from torch_spahm.errors import FormatError

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DAMAGE = (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zlib.error)


def peek(file: IO[bytes], size: int) -> bytes:
    """Return the first bytes of a seekable file, and rewind it."""
    head = file.read(size)
    file.seek(0)
    return head


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return `file`, unpacked on the fly if it is gzip, bzip2 or xz."""
    head = peek(file, 8)
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            return decompress(file)
    return file


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Turn the decompressors' many errors into one that names the file."""
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if not isinstance(error, _DAMAGE) and str(error) != "Invalid data stream":
            raise  # bzip2 has no error class of its own
        raise FormatError(f"{name} is damaged or cut short ({error}). Get it again.") from error


def is_tar(file: IO[bytes]) -> bool:
    return peek(file, 262)[257:] == b"ustar"


def tar_members(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    """Yield each regular member's name and content, in one pass and without extracting any."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() else None
            if content is not None:
                yield PurePosixPath(member.name), io.BytesIO(content.read())
    # The checksum of a compressed archive lies past its last member.
    while file.read(1 << 20):
        pass


def is_hidden(relative: Path | PurePosixPath) -> bool:
    """Tell the litter of file managers, editors and unfinished writes from data."""
    return any(part.startswith((".", "~$", "__MACOSX")) and part != ".." for part in relative.parts)


def as_text(file: IO[bytes], name: str) -> io.TextIOWrapper:
    """Decode a seekable file, with every kind of line end read as a newline."""
    head = peek(file, 1 << 16)
    if head.startswith(_WORKBOOKS):
        raise FormatError(f"{name} is a workbook or a zip file. Unpack it, or save it as CSV.")
    return io.TextIOWrapper(file, encoding=_encoding(head), errors="replace")


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    if head.count(0) > len(head) / 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"
