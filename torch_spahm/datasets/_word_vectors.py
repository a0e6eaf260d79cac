"""Word vectors in GloVe's and word2vec's text formats."""

import unicodedata
import warnings
from collections.abc import Container
from pathlib import Path

import numpy as np

from torch_spahm._storage import PathLike
from torch_spahm.datasets._texts import open_lines, texts_in
from torch_spahm.errors import FormatError

_HINT = "Each line is a word and its numbers, between spaces. Convert binary word2vec to text."


def read_word_vectors(path: PathLike, words: Container[str] | None = None) -> dict[str, np.ndarray]:
    """Read a file with a word and its numbers on each line, after word2vec's header if any.

    Args:
        path: The file, which may be compressed or a zip, or a path such as
            ``glove.6B.zip/glove.6B.100d.txt``.
        words: Keep only these, which saves time and memory. Those without a vector are left out.

    Returns:
        Each word's vector, (D,) float32. If a word is listed twice, its first.

    Raises:
        FormatError: Naming the line that cannot be read.
    """
    vectors: dict[str, np.ndarray] = {}
    promised, width, seen = None, None, 0
    with open_lines(*_choose_text(Path(path))) as lines:
        # Split as bytes, since a word may hold what Unicode counts as a space.
        for number, line in enumerate(map(str.encode, lines), 1):
            if not line.strip():
                continue
            if width is None:
                fields = line.split()
                if _is_header(fields):
                    promised, width = map(int, fields)
                    continue
                width = len(fields) - 1
                _parse(fields[1:], max(width, 1), path, number)
            seen += 1
            word = unicodedata.normalize("NFC", line.split(None, 1)[0].decode())
            if (words is None or word in words) and word not in vectors:
                fields = line.split()[1:]
                # Some of GloVe's entries, such as ". . .", have spaces in them.
                if len(fields) <= width or _is_number(fields[0]):
                    vectors[word] = _parse(fields, width, path, number)
    if not seen:
        raise FormatError(f"{path} holds no word vectors. {_HINT}")
    if promised is not None and seen < promised:
        raise FormatError(f"{path}: expected {promised:,} vectors, got {seen:,}. {_HINT}")
    return vectors


def _choose_text(path: Path) -> tuple[Path, str | None]:
    """Return the file and, of a zip, the member that `path` names or else the smallest."""
    name = None
    if not path.exists() and path.parent.is_file():
        path, name = path.parent, path.name
    first, *others = texts_in(path, name)
    if others:
        example = path / Path(str(others[0])).name
        warnings.warn(f"Reading {first}. For another, give a path such as {example}.", stacklevel=3)
    return path, first


def looks_like_vectors(head: list[str]) -> bool:
    """Tell from a file's first lines whether it holds word vectors."""
    lines = [line.encode().split() for line in head]
    lines = lines[1:] if lines and _is_header(lines[0]) else lines
    return bool(lines) and all(len(f) > 2 and all(map(_is_number, f[1:])) for f in lines)


def _is_header(fields: list[bytes]) -> bool:
    return len(fields) == 2 and all(field.isdigit() for field in fields)


def _number(field: bytes) -> float:
    return float(field.replace(b",", b"."))


def _is_number(field: bytes) -> bool:
    try:
        _number(field)
    except ValueError:
        return False
    return True


def _parse(fields: list[bytes], width: int, path: PathLike, number: int) -> np.ndarray:
    where = f"{path}, line {number}"
    if len(fields) != width:
        raise FormatError(f"{where}: expected {width} numbers, got {len(fields)}. {_HINT}")
    try:
        vector = np.array(list(map(_number, fields)))
    except ValueError as error:
        raise FormatError(f"{where}: expected numbers after the word. {_HINT}") from error
    if not (abs(vector) <= np.finfo(np.float32).max).all():
        raise FormatError(f"{where}: expected finite numbers, got NaN or infinity.")
    return vector.astype(np.float32)
