"""All that the commands print. Nothing is read as markup, so users' text stays text."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table
from rich.text import Text

from torch_spahm.experiments._study import Summary

_WIDEST_TABLE = 200


class Column(NamedTuple):
    metric: str
    heading: str
    format: str = ".3f"


def printable(text: object) -> str:
    """Spell out control characters, which could break a line or command the terminal."""
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in str(text)
    )


def say(text: object = "") -> None:
    """Print one line on standard output."""
    _print_line(text, _console())


def complain(text: object) -> None:
    """Print one line on standard error."""
    _print_line(text, _console(stderr=True))


def progress_bars() -> Progress:
    """Return bars for a ``with`` block. Where there is no terminal, each step is a line instead."""
    console = _console(stderr=True)
    return (Progress if console.is_terminal else _ProgressLog)(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column names the rows. No cell is ever cut short."""
    console = _console(width=_WIDEST_TABLE)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for position, heading in enumerate(headings):
        lines = "\n".join(_text(line, console).plain for line in heading.split("\n"))
        table.add_column(Text(lines), justify="right" if position else "left")
    for row in rows:
        table.add_row(*(_text(cell, console) for cell in row))
    say()
    say(title)
    console.print(table)


def print_scores(
    title: str,
    summary: Summary,
    columns: Sequence[Column],
    beside: Mapping[str, Mapping[str, str]] | None = None,
) -> None:
    """Print mean ± sd for each method. `beside` adds columns of text, by heading and method."""
    beside = beside or {}
    rows = [
        [
            method,
            *(_mean_and_sd(scores, column) for column in columns),
            *(cells.get(method, "") for cells in beside.values()),
        ]
        for method, scores in summary.methods.items()
    ]
    if summary.repeats > 1:
        title += f" (mean ± sd of {summary.repeats} repetitions)"
    print_table(title, ["method", *(column.heading for column in columns), *beside], rows)


def print_files(summary: Summary) -> None:
    say()
    say(f"Wrote {', '.join(map(str, summary.files))}")


class _ProgressLog(Progress):
    def add_task(self, description: str, *args: object, **kwargs: object) -> TaskID:
        if not description.startswith("Round "):  # dozens of these would drown the rest
            complain(f"{description} ...")
        return super().add_task(description)


def _console(*, stderr: bool = False, width: int | None = None) -> Console:
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def _print_line(text: object, console: Console) -> None:
    console.print(_text(text, console), soft_wrap=True)


def _text(text: object, console: Console) -> Text:
    shown = printable(text)
    if not console.encoding.startswith("utf"):
        shown = shown.replace("±", "+/-").replace("°", "")
    return Text(shown.encode(console.encoding, "backslashreplace").decode(console.encoding))


def _mean_and_sd(scores: Mapping[str, float], column: Column) -> str:
    if column.metric not in scores:
        return ""
    mean, sd = scores[column.metric], scores[f"{column.metric}_std"]
    return f"{mean:{column.format}}" + (f" ± {sd:{column.format}}" if sd else "")
