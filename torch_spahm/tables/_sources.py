"""From what a user passes to one named table a site."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torch_spahm.datasets._frames import is_parquet, load_table
from torch_spahm.datasets._names import require, resolve
from torch_spahm.datasets._table import Spelling, Table, respelled
from torch_spahm.datasets._totals import without_totals
from torch_spahm.errors import InputError
from torch_spahm.tables._agreement import MOST_INPUTS
from torch_spahm.tables._blanks import with_blanks
from torch_spahm.tables._columns import labels, take
from torch_spahm.tables._settings import Settings

MOST_SITES = 500
_MOST_COLUMNS = 2 * MOST_INPUTS  # as the survey may yet drop some


def read_sites(
    sources: Any, site_column: str | None, settings: Settings, spelling: Spelling, notes: list[str]
) -> dict[str, Table]:
    """Return the tables by name, and add to `notes` what was left out."""
    named, literal = _named(sources), [*filter(None, [site_column])]
    tables = {k: open_table(v, k, spelling, settings, notes, literal) for k, v in named.items()}
    everything = {name for table in tables.values() for name in table.cells.columns}
    columns = [mark.rpartition("=")[0] for mark in settings.missing]
    for unwanted in filter(None, [*settings.ignore, *settings.categorical, *columns]):
        require(unwanted, sorted(everything), "The data")
    if site_column is not None:
        tables = _split(list(tables.values()), site_column, notes)
    if not 2 <= len(tables) <= MOST_SITES:
        hint = "Give one file a site, or the column of sites as --site-column (site_column=)."
        raise InputError(f"Expected from 2 to {MOST_SITES} sites, got {len(tables):,}. {hint}")
    return dict(sorted(tables.items()))


def open_table(
    source: Any,
    name: str,
    spelling: Spelling,
    settings: Settings,
    notes: list[str],
    literal: Collection[str] = (),
) -> Table:
    """Read a table to train on: without its totals, and with blanks where codes stood for them."""
    table = load_table(source, name, spelling, *settings.named, literal)
    present = [*table.cells.columns]
    unused = resolve([*literal, *settings.ignore, *filter(None, [settings.group_column])], present)
    used = [name for name in present if name not in unused.values()]
    if settings.features is not None:
        used = [*resolve([*settings.features, *filter(None, [settings.target])], present).values()]
    if len(used) > _MOST_COLUMNS:
        raise InputError(
            f"{table.name}: expected at most {MOST_INPUTS} inputs, got {len(used):,} columns. "
            "Choose some with --features (features= in Python)."
        )
    if isinstance(source, pd.DataFrame) or is_parquet(source):  # text files have lost theirs
        table = without_totals(table)
    table, guessed = with_blanks(table, used, settings.missing)
    notes += guessed
    return table


def _named(sources: Any) -> dict[str, Any]:
    if isinstance(sources, Mapping):
        return {str(name): source for name, source in sources.items()}
    is_one = isinstance(sources, str | os.PathLike | pd.DataFrame) or not isinstance(
        sources, Iterable
    )
    listed = [sources] if is_one else list(sources)
    paths = [Path(each).expanduser() for each in listed if isinstance(each, str | os.PathLike)]
    if is_one and not paths:
        return {"The table": sources}
    if len(paths) < len(listed):
        return {f"site {number}": source for number, source in enumerate(listed)}
    seen = set()
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder. List its files, as in {path / '*.csv'}.")
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, so its rows would count twice.")
        seen.add(path.resolve())
    stems = [Path(path.name.removesuffix(".gz")).stem for path in paths]
    for names in (stems, [path.resolve().parent.name for path in paths], [*map(str, paths)]):
        if len({name.casefold() for name in names}) == len(paths):
            break
    return dict(zip(names, paths, strict=True))


def _split(tables: list[Table], site_column: str, notes: list[str]) -> dict[str, Table]:
    sites: dict[str, Table] = {}
    for table in tables:
        names = _site_names(table, site_column)
        if len(names.categories) > MOST_SITES + 1:
            raise InputError(
                f"Expected at most {MOST_SITES} sites, got {len(names.categories):,} names."
            )
        for name in names.categories:
            rows = np.flatnonzero(names == name)
            if not name:
                notes.append(f"Dropped {len(rows):,} row(s) with no {site_column!r}.")
            elif name in sites:
                raise InputError(f"The site {name!r} is in two files. Join them into one.")
            else:
                sites[name] = replace(take(table, rows), name=f"{table.name} ({name})")
    return sites


def _site_names(table: Table, site_column: str) -> pd.Categorical:
    """Return each row's site, in the commonest of its letter cases."""
    typed = pd.Series(labels(table, require(site_column, table.cells.columns, table.name)))
    usual = {str(name).casefold(): str(name) for name in typed.value_counts().index[::-1]}
    return respelled(typed, lambda name: usual[name.casefold()])
