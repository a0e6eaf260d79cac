"""From a path to text: folders, archives, compression and encodings, each known by its content."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import chardet

from torch_spahm.errors import FormatError

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
# With a second one-byte encoding to choose from, a table's few accents are often misread.
_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252"
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|[\x80-\xff]{5}")  # UTF-8, or a word
_SAMPLE_BYTES = 1 << 23  # word vectors run to gigabytes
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
    sample = peek(file, _SAMPLE_BYTES)
    if sample.startswith(_WORKBOOKS):
        raise FormatError(f"{name} is a workbook or a zip file. Unpack it, or save it as CSV.")
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS.split())
    encoding = (found["encoding"] or "ascii").replace("ascii", "utf-8")  # for the rest of the file
    if encoding == "Windows-1252" and _NOT_WESTERN.search(sample):
        warnings.warn(f"{name} looks garbled as Windows-1252. Save it as UTF-8.", stacklevel=2)
    return io.TextIOWrapper(file, encoding, errors="replace")
