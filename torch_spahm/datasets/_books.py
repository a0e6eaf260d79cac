"""Folders of plain-text books, as Project Gutenberg ships them."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from torch_spahm._storage import PathLike
from torch_spahm.datasets._files import is_hidden
from torch_spahm.datasets._texts import open_lines, texts_in
from torch_spahm.datasets._word_vectors import looks_like_vectors
from torch_spahm.errors import FormatError, InputError

_SUFFIX = re.compile(r"(\.txt(\.utf-?8)?(\.(gz|bz2|xz|zip))?|(?<!\.\w{3})\.(gz|zip))$", re.I)
_START = re.compile(
    r"^[ \t]*\*+ ?START OF TH(E|IS) PROJECT GUTENBERG[^*]{0,300}\*+|^\*END\W*THE SMALL PRINT.*",
    re.I | re.M,
)
_END = re.compile(r"^([ \t]*\*+ ?)?END OF (TH(E|IS) )?PROJECT GUTENBERG", re.I | re.M)
_TITLE = re.compile(r"^Title:[ \t]*(\S.*)", re.M)


class Book(NamedTuple):
    """A file's name without endings, the title in its header or else that name, and its text."""

    name: str
    title: str
    text: str


def read_books(folder: PathLike) -> list[Book]:
    """Read every ``.txt`` file under a folder, in the order of their names.

    Each may be compressed or in a zip, and in UTF-8, UTF-16, UTF-32, Latin-1 or Windows-1252.
    Project Gutenberg's header and footer are removed. Hidden files and files of word vectors are
    passed over.

    Raises:
        InputError: If there is no such folder, no book in it, or two books of one name.
        FormatError: If a file is damaged, or is not text.
    """
    folder = Path(folder)
    if not folder.is_dir():
        found = "a file" if folder.exists() else "nothing"
        raise InputError(f"Expected a folder of books at {folder}, found {found}.")
    books: dict[str, Book] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or is_hidden(relative) or not _SUFFIX.search(path.name):
            continue
        for book in _books_in(path, _SUFFIX.sub("", relative.as_posix())):
            if book.name in books:
                raise InputError(
                    f"{folder} holds the book {book.name} twice. Remove or rename {relative}."
                )
            books[book.name] = book
    if not books:
        raise InputError(
            f"Expected books in {folder}, found no .txt, .txt.gz or .zip file of text."
        )
    return list(books.values())


def _books_in(path: Path, name: str) -> Iterator[Book]:
    members = texts_in(path)
    for member in sorted(members, key=str):
        with open_lines(path, member) as lines:
            head = list(islice(lines, 3))
            if looks_like_vectors(head):
                continue
            text = "".join(chain(head, lines))
        if text.count("\0") > len(text) / 1000:
            raise FormatError(f"{path}: expected text in UTF-8 or Latin-1, got binary data.")
        yield _book(name if len(members) == 1 else _SUFFIX.sub("", f"{name}/{member}"), text)


def _book(name: str, text: str) -> Book:
    # Some releases put their small print after the book's end, so that is cut first.
    if end := _END.search(text):
        text = text[: end.start()]
    start = _START.search(text)
    title = _TITLE.search(text[: (start.end() if start else 0) + 2000])
    return Book(
        name, title[1].strip() if title else name, text[start.end() if start else 0 :].strip()
    )
