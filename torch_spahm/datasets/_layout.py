"""Where a table lies in a text file: its separator, its header and its first row of data."""

import csv
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from torch_spahm.datasets._cells import is_number, name_key, tidy
from torch_spahm.errors import InputError

# On a tie the earlier one wins, since commas and spaces also occur inside numbers.
_SEPARATORS = ("\t", ";", "|", ",", " ")
_COMMA_NUMBER = re.compile(r"[+-]?[0-9]+(,[0-9]+)?([eE][+-]?[0-9]+)?")

Rows = list[list[str]]


@dataclass(frozen=True)
class Layout:
    """`names` is None without a header. Data starts on line `start`, counted from 0."""

    separator: str
    names: list[str] | None
    start: int
    width: int


def layout_by_names(lines: Sequence[str], known: Collection[str]) -> Layout:
    """Take as the header the line that holds most of the `known` name keys."""
    _, separator, rows, header = max(
        (
            (len({name_key(cell) for cell in row if cell}.intersection(known)), sep, rows, at)
            for sep, rows in _splits(lines).items()
            for at, row in enumerate(rows)
            if not is_number(row[-1])
        ),
        key=lambda candidate: candidate[0],
        default=(0, ",", [[""]], 0),
    )
    return _layout(separator, rows, header, header + 1)


def layout_by_numbers(lines: Sequence[str], header: bool | None, decimal: str | None) -> Layout:
    """Find a block of numbers, and its header if it has one. `header` overrides the guess."""
    lines = [re.sub(r"^# (?=[^0-9+.-])", "", line) for line in lines]  # NumPy's header mark
    splits = _splits(lines)
    if len(splits) > 1 and _is_one_column_with_commas(lines, decimal):
        splits = {";": splits[";"]}
    separator = max(splits, key=lambda sep: _tidiness(splits[sep]))
    rows = splits[separator]
    counts = [sum(map(is_number, row)) for row in rows]
    if not any(counts):  # at best, a header with nothing under it
        separator = next((sep for sep in splits if any(len(row) > 1 for row in splits[sep])), ",")
        names = next((at for at, row in enumerate(splits[separator]) if any(row)), None)
        return _layout(separator, splits[separator], names, 0 if names is None else names + 1)
    usual = max((count for count in counts if count), key=counts[::-1].count)
    start = next(at for at, count in enumerate(counts) if 2 * count >= usual)
    # A line such as "Year,2024" is a title, but "1.5,oops" is data with a mistake in it.
    while start < len(rows) - 1 and counts[start] < usual and _is_word(rows[start][0]):
        if len(_filled(rows[start])) >= usual:
            break
        start += 1
    if start and _has_unnamed_row_numbers(rows[start - 1], rows[start:]):
        rows[start - 1].insert(0, "")
    above = [at for at in range(start) if len(_filled(rows[at])) + (rows[at][:1] == [""]) >= usual]
    if header is not False:
        labels = rows[start][0] == "" and _is_range(rows[start][1:])  # as pandas writes them
        if labels or (header and not above):
            return _layout(separator, rows, start, start + 1)
    # Rows of units or of group names repeat themselves; names do not.
    distinct = [at for at in above if len(set(_filled(rows[at]))) == len(_filled(rows[at]))]
    names = max(reversed(distinct or above), key=lambda at: len(_filled(rows[at])), default=None)
    return _layout(separator, rows, names, start if names is None else names + 1)


def _has_unnamed_row_numbers(names: list[str], data: Rows) -> bool:
    """Whether rows numbered from 1 stand under a header one name short, as R writes them."""
    numbers = [row[0] for row in data if any(row)]
    counting = numbers == [str(number + 1) for number in range(len(numbers))]
    return counting and len(names) == len(data[0]) - 1 > 1 and all(map(_is_word, names))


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


def _layout(separator: str, rows: Rows, header: int | None, start: int) -> Layout:
    names = None if header is None else rows[header]
    width = max(map(len, [names or [""], *rows[start:]]))
    return Layout(separator, names, start, width)


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_number(cell)


def _is_range(row: list[str]) -> bool:
    return bool(row) and row == [str(position) for position in range(len(row))]
