"""Where a table lies in a text file: its separator, its header and its first row of data."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import dropwhile
from typing import NamedTuple

from torch_spahm.datasets._cells import is_number, is_whole, name_key, tidy
from torch_spahm.errors import InputError

# On a tie the earlier one wins, since commas and spaces also occur inside numbers.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+(,[0-9]+)?([eE][+-]?[0-9]+)?")
_COMMENT = re.compile(r"^[#%] ")

Rows = list[list[str]]


class Layout(NamedTuple):
    """`names` is None without a header. `sample` has the rows from line `start`, counted from 0."""

    separator: str
    names: list[str] | None
    start: int
    sample: Rows


def layout_by_names(lines: Sequence[str], known: Collection[str]) -> Layout:
    """Take as the header the line with most of the `known` name keys, or else with most words."""

    def hits(row: list[str]) -> int:
        return len({*map(name_key, _filled(row))}.intersection(known))

    def fit(rows: Rows) -> tuple[int, int]:
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(map(hits, rows)), max(widths.values(), default=0)

    splits = _splits(lines or [""])
    separator = max(splits, key=lambda sep: fit(splits[sep]))
    rows = splits[separator]
    names = max(
        rows, key=lambda row: (hits(row), len({*filter(_is_word, row)} | {row[0]}), len(row))
    )
    start = rows.index(names) + 1
    return Layout(separator, names, start, rows[start:])


def layout_by_numbers(lines: Sequence[str], header: bool | None, decimal: str | None) -> Layout:
    """Find a block of numbers, and its header if it has one. `header` overrides the guess."""
    # NumPy writes its header as a comment. A comment with a figure in it is only a remark.
    lines = ["" if re.match(r"[#%] (.*[ =:])?[+-]?[0-9]", line) else line for line in lines]
    splits = _splits([_COMMENT.sub("", line) for line in lines])
    if len(splits) > 1 and _is_one_column_with_commas(lines, decimal):
        splits = {";": splits[";"]}
    separator = max(splits, key=lambda sep: _tidiness(splits[sep]))
    rows = splits[separator]
    counts = [sum(map(is_number, row)) for row in rows]
    if not any(counts):
        return layout_by_names(lines, ())  # at best, a header with nothing under it
    usual = max(filter(None, counts), key=counts[::-1].count)
    start = next(at for at, count in enumerate(counts) if 2 * count >= usual)
    # A line such as "Year,2024" is a title, but "1.5,oops" is data with a mistake in it.
    while start < len(rows) - 1 and len(_filled(rows[start])) < usual and _is_word(rows[start][0]):
        start += 1
    above = [
        at
        for at, row in enumerate(rows[:start])
        if len(_filled(row)) + (row[0] == "" or _names_all_but_rows(lines[at], row, usual)) >= usual
        and not (_COMMENT.match(lines[at]) and len(row) != len(rows[start]))
    ]
    if header is not False and (_is_labels(lines[start:], rows[start]) or (header and not above)):
        return Layout(separator, rows[start], start + 1, rows[start + 1 :])
    # Rows of units or of group names repeat themselves; names do not.
    distinct = [at for at in above if len(set(_filled(rows[at]))) == len(_filled(rows[at]))]
    at = max(reversed(distinct or above), key=lambda at: len(_filled(rows[at])), default=None)
    start = start if at is None else at + 1
    return Layout(separator, None if at is None else rows[at], start, rows[start:])


def with_row_names(layout: Layout, lines: Sequence[str]) -> Layout:
    """Give the header a cell for the rows' names, which R's write.table quotes or counts from 1."""
    names, rows = layout.names, [row for row in layout.sample if any(row)]
    if not names or not any(any(row[len(names) :]) for row in rows):
        return layout
    is_quoted = all(line.startswith('"') for line in lines[layout.start - 1 :][:2])
    is_counted = [row[0] for row in rows] == [str(number + 1) for number in range(len(rows))]
    is_named = is_quoted and all(len(row) > len(names) for row in rows)
    return layout._replace(names=["", *names]) if is_counted or is_named else layout


def _names_all_but_rows(line: str, row: list[str], width: int) -> bool:
    """Whether a header is one name short, as R's write.table leaves it above the rows' names."""
    return len(row) == width - 1 > 1 and all(map(_is_word, row)) and not _COMMENT.match(line)


def _is_labels(lines: Sequence[str], row: list[str]) -> bool:
    """Whether numbers name the columns: R quotes them, and pandas puts its index's name first."""
    if [line.rstrip().endswith('"') for line in lines[:2]] == [True, False] and "," not in row[-1]:
        return lines[0].startswith('"') and bool(lines[1].strip())
    counts_up = row[1:] == [*map(str, range(len(row) - 1))] and _is_word(row[0]) and len(row) > 2
    return counts_up or (row[0] == "" and len(row) > 1 and all(map(is_whole, row[1:])))


def _is_one_column_with_commas(lines: Sequence[str], decimal: str | None) -> bool:
    """Whether lines such as ``1,5`` hold one number each, rather than two whole ones."""
    filled = [line for line in map(tidy, lines) if line]
    body = list(dropwhile(lambda line: not _COMMA_NUMBER.fullmatch(line), filled))
    if not all(map(_COMMA_NUMBER.fullmatch, body)) or not any("," in line for line in body):
        return False
    above = filled[: -len(body)]
    if above and "," in above[-1]:  # it names two columns
        return False
    if above and decimal is None:
        raise InputError(
            f"the lines under {above[-1]!r} could be one column with decimal commas, or two "
            "columns. Say which mark is the decimal one with --decimal (decimal= in Python)."
        )
    return decimal == ","


def _splits(lines: Sequence[str]) -> dict[str, Rows]:
    declared = re.fullmatch(r'"?sep=([\t;|, ])"?\s*', lines[0], re.IGNORECASE) if lines else None
    separators = declared.groups() if declared else _SEPARATORS
    return {sep: [_split(line, sep) for line in lines] for sep in separators}


def _split(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line.rstrip("\n")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [""]
    return [tidy(cell) for cell in cells] or [""]


def _tidiness(rows: Rows) -> tuple[int, int]:
    """Rank a split by its rows that hold only numbers, labels aside, then by any numbers."""
    split = [row for row in rows if len(row) > 1]
    numeric = [row for row in split if any(row[1:]) and not any(map(_is_word, row[1:]))]
    whole = [row for row in numeric if not re.search(r"[0-9][;|\t]", row[0])]
    return len(whole), sum(any(map(is_number, row)) for row in split)


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_number(cell)
