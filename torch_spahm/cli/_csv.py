"""The one writer of CSV files, in which users' text stays text."""

import csv
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from torch_spahm._atomic import atomic_path


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_inert, row) for row in chain([header], rows))


def _inert(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula. -1 is not one."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(tuple("=+-@＝＋－＠")):
        return cell
    return cell if cell[0] == "-" and cell[1:].replace(".", "", 1).isdecimal() else f"'{cell}"
