"""Options that several commands share, so that each is spelled and explained once."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

Seed = Annotated[
    int, Option(min=0, max=2**31 - 1, metavar="N", help="The first repetition's seed.")
]
Repeats = Annotated[
    int, Option(min=1, metavar="N", help="Repetitions, each with the next seed in turn.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder for results.json and the plots.")]
Methods = Annotated[
    str | None,
    Option(metavar="NAMES", help="Comma-separated. 'default' and 'all' stand for those sets."),
]
Engine = Annotated[
    Literal["embedded", "ray"],
    Option(case_sensitive=False, help="Run the clients in this process, or in Flower on Ray."),
]
DateOrder = Annotated[
    str | None, Option(metavar="dmy|mdy|ymd", help="How to read a date such as 01/02/2024.")
]
Decimal = Annotated[
    str | None, Option(metavar=".|,", help="The decimal mark in a number such as 1,234.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a first row of numbers names the columns."),
]
