"""Folders of plain-text books, as Project Gutenberg ships them."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from torch_spahm._storage import PathLike
from torch_spahm.datasets._files import is_hidden
from torch_spahm.datasets._texts import open_text_file
from torch_spahm.datasets._word_vectors import looks_like_vectors
from torch_spahm.errors import FormatError, InputError

_SUFFIX = re.compile(r"(\.txt(\.utf-?8)?(\.(gz|bz2|xz|zip))?|(?<!\.\w{3})\.(gz|zip))$", re.I)
_START = re.compile(
    r"^\*+ ?START OF TH(E|IS) PROJECT GUTENBERG[^*]{0,300}\*+|^\*END\W*THE SMALL PRINT.*",
    re.I | re.M,
)
_END = re.compile(r"^(\*+ ?)?END OF (TH(E|IS) )?PROJECT GUTENBERG", re.I | re.M)
_TITLE = re.compile(r"^Title:[ \t]*(\S.*)", re.M)


class Book(NamedTuple):
    """A file's name without endings, the title in its header or else that name, and its text."""

    name: str
    title: str
    text: str


def read_books(folder: PathLike) -> list[Book]:
    """Read every ``.txt`` file under a folder, in the order of their names.

    Each may be compressed, and in UTF-8 or Latin-1. Project Gutenberg's header and footer are
    removed. Hidden files and files of word vectors are passed over.

    Raises:
        InputError: If there is no such folder, or no book in it.
        FormatError: If a file is damaged, or is not text.
    """
    folder = Path(folder)
    if not folder.is_dir():
        found = "a file" if folder.exists() else "nothing"
        raise InputError(f"Expected a folder of books at {folder}, found {found}.")
    books = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or is_hidden(relative) or not _SUFFIX.search(path.name):
            continue
        with open_text_file(path, announce=False) as file:
            head = file.read(1 << 16)
            if not looks_like_vectors(head):
                name = _SUFFIX.sub("", relative.as_posix())
                books.append(_book(name, _decode(head + file.read(), path)))
    if not books:
        raise InputError(
            f"Expected books in {folder}, found no .txt, .txt.gz or .zip file of text."
        )
    return books


def _decode(data: bytes, path: Path) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    if text.count("\0") > len(text) / 1000:
        raise FormatError(f"{path}: expected text in UTF-8 or Latin-1, got binary data.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _book(name: str, text: str) -> Book:
    # Some releases put their small print after the book's end, so that is cut first.
    if end := _END.search(text):
        text = text[: end.start()]
    start = _START.search(text)
    title = _TITLE.search(text[: (start.end() if start else 0) + 2000])
    return Book(
        name, title[1].strip() if title else name, text[start.end() if start else 0 :].strip()
    )
