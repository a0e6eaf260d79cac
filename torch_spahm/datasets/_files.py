"""From a path to text: folders, archives, compression and encodings, each known by its content."""

import bz2
import gzip
import io
import lzma
import math
import tarfile
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import charset_normalizer

from torch_spahm.errors import FormatError

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_SUPERSETS = {"utf_8": "utf_8_sig", "latin_1": "cp1252"}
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
    sample = bytearray(file.read(_SAMPLE_BYTES))
    while not sample[-1:].isascii() and (more := file.read(4)):  # so as not to cut a character
        sample += more
    file.seek(0)
    if sample.startswith(_WORKBOOKS):
        raise FormatError(f"{name} is a workbook or a zip file. Unpack it, or save it as CSV.")
    encoding = _likeliest_encoding(bytes(sample), name)
    return io.TextIOWrapper(file, _SUPERSETS.get(encoding, encoding), errors="replace")


def _likeliest_encoding(sample: bytes, name: str) -> str:
    """Add to charset-normalizer's measure of disorder a price for each less usual encoding.

    Its own best match takes a lone é for Cyrillic, and a ™ in UTF-8 for three letters.
    """
    chance = 20 / (len(sample) + 1)  # the disorder that one odd word can bring to a short file
    prices = {"utf_8": 0, "utf_16": 0, "utf_32": 0, "cp1252": 1.5, "latin_1": 1.5}
    prices |= {"cp1251": 1.65 + chance, "utf_16_le": 2.6, "utf_16_be": 2.6}
    matches = charset_normalizer.from_bytes(
        sample, steps=16, threshold=math.inf, cp_isolation=list(prices), preemptive_behaviour=False
    )
    disorder = {each: match.chaos for match in matches for each in match.could_be_from_charset}
    best = min(disorder, key=lambda each: disorder[each] + prices[each])
    if prices[best] and disorder[best] > 0.2 + chance:
        warnings.warn(f"{name} looks garbled when read as {best}. Save it as UTF-8.", stacklevel=2)
    return best
