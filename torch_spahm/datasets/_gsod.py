"""NOAA's Global Surface Summary of the Day, from any of its forms to one clean table."""

import io
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from torch_spahm._storage import PathLike
from torch_spahm.datasets import _files
from torch_spahm.datasets._gsod_formats import (
    COLUMNS,
    PLACE,
    UNPLACED,
    ForeignFileError,
    read_delimited,
    read_legacy,
    read_stations,
)
from torch_spahm.datasets._placing import place_by_neighbours
from torch_spahm.datasets._table import Spelling
from torch_spahm.errors import InputError

_DATA_FILE = re.compile(r".*\.(csv|tsv|txt|op|tar|tgz)(\.(gz|bz2|xz))?", re.IGNORECASE)
_LEGACY_FILE = re.compile(r".*\.op(\.gz)?", re.IGNORECASE)
_ACCESS_HEADER = b'"STATION","DATE","LATITUDE","LONGITUDE","ELEVATION","NAME","TEMP",'
_ACCESS_ROW = re.compile(rb'"[0-9A-Z]{11}","[0-9]{4}-[0-9]{2}-[0-9]{2}",')
_BATCH_BYTES = 1 << 24
_ELSEWHERE = "with no station in the fifty states"


def read_gsod(
    path: PathLike | Iterable[PathLike],
    *,
    stations: PathLike | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    progress: Callable[[str], object] | None = None,
) -> pd.DataFrame:
    """Read daily mean temperatures in the fifty US states. A warning counts what is left out.

    Args:
        path: A file, a folder, or several of either. A file is a table with the columns below,
            a CSV of GSOD, SSOD v2, GHCN-daily, GSODR or BigQuery, a legacy ``.op`` file, or a tar
            archive of those. Any of them may be compressed. Folders are searched to any depth,
            but for hidden files and READMEs. Of a station's repeated day, a row with its own
            coordinates is kept, and else the colder. GHCN-daily's flagged values are dropped, and
            its exports in whole °F, which look like tenths of °C, are refused.
        stations: NOAA's ``isd-history.csv``, for files that give no state or coordinates.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates that leave it open.
        decimal: ``"."`` or ``","``, for numbers that leave it open.
        progress: Called with each file's name before it is read.

    Returns:
        The columns station, state, date, latitude, longitude, elevation_m and temp_f, with one
        row for each station and day, sorted by state, station and date. No value is missing.
    """
    paths = [Path(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise InputError("Expected a file or a folder to read, got an empty list.")
    spelling = Spelling(date_order, decimal)
    places = None if stations is None else read_stations(stations, spelling)
    reader = _Reader(spelling, places, progress)
    for each in paths:
        reader.add_path(each.expanduser())
    reader.flush()
    dropped: Counter[str] = Counter()
    frames = list(reader.frames())
    place_by_neighbours(frames, places)
    frames = [_usable(frames.pop(), dropped) for _ in range(len(frames))]
    table = _one_row_a_day(frames, dropped) if frames else pd.DataFrame()
    losses = [f"{count:,} row(s) {reason}" for reason, count in dropped.items() if count]
    losses += [f"{count:,} file(s) {reason}" for reason, count in reader.skipped.items()]
    source = ", ".join(map(str, paths))
    if table.empty:
        got = "; ".join(losses) or "no rows"
        raise InputError(f"{source}: expected daily temperatures in US states, got {got}.")
    if losses:
        warnings.warn(
            f"{source}: kept {len(table):,} row(s); dropped {'; '.join(losses)}.", stacklevel=2
        )
    return table


@dataclass
class _Reader:
    """Gathers the rows of many files, and counts the files that it skips."""

    spelling: Spelling
    stations: pd.DataFrame | None
    progress: Callable[[str], object] | None
    skipped: Counter[str] = field(default_factory=Counter)
    _delimited: list[pd.DataFrame] = field(default_factory=list)
    _legacy: list[pd.DataFrame] = field(default_factory=list)
    _batch: dict[str, bytes] = field(default_factory=dict)

    def frames(self) -> Iterator[pd.DataFrame]:
        """Hand over the rows, marking those whose place comes from the station table."""
        for legacy, frames in enumerate([self._delimited, self._legacy]):
            while frames:
                yield frames.pop().assign(legacy=bool(legacy))

    def add_path(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        if not path.is_dir():
            with path.open("rb") as file:
                return self._add_file(file, str(path))
        for child in sorted(path.rglob("*")):
            if _looks_like_data(child.relative_to(path)) and child.is_file():
                with child.open("rb") as file:
                    self._add_found_file(file, str(child))
        return None

    def flush(self) -> None:
        """Parse the waiting access files as one table, which is many times quicker than singly."""
        batch, self._batch = self._batch, {}
        bodies: dict[bytes, list[bytes]] = {}
        for content in batch.values():
            header, _, body = content.partition(b"\n")
            bodies.setdefault(header, []).append(body)
        try:
            tables = (b"\n".join([header, *rows]) for header, rows in bodies.items())
            self._delimited += [
                read_delimited(io.BytesIO(t), "", self.spelling, self.stations) for t in tables
            ]
        except InputError:  # read them singly, so that the error names its file and line
            for name, content in batch.items():
                self._delimited.append(
                    read_delimited(io.BytesIO(content), name, self.spelling, self.stations)
                )

    def _add_found_file(self, file: IO[bytes], name: str) -> None:
        try:
            self._add_file(file, name)
        except ForeignFileError:
            self.skipped["of another kind"] += 1

    def _add_file(self, packed: IO[bytes], name: str) -> None:
        if self.progress:
            self.progress(name)
        with _files.reporting_damage(name):
            file = _files.decompressed(packed)
            head = _files.peek(file, 1024)
            if _files.is_tar(file):
                for member, content in _files.tar_members(file):
                    if _looks_like_data(member):
                        self._add_found_file(content, f"{name}/{member}")
            elif head.startswith(b"STN---") or _LEGACY_FILE.fullmatch(name):
                self._add_legacy(file, name)
            elif head.startswith(_ACCESS_HEADER) and _ACCESS_ROW.match(head.partition(b"\n")[2]):
                self._add_access(file.read(), name)
            else:
                self._delimited.append(read_delimited(file, name, self.spelling, self.stations))

    def _add_legacy(self, file: IO[bytes], name: str) -> None:
        if (frame := read_legacy(file, name, self.stations)) is None:
            self.skipped[_ELSEWHERE] += 1
        else:
            self._legacy.append(frame)

    def _add_access(self, content: bytes, name: str) -> None:
        """Queue a file that is as NOAA wrote it. Most are foreign, and are never parsed."""
        if b" US" not in content and b" us" not in content.lower():
            self.skipped[_ELSEWHERE] += 1
            return
        self._batch[name] = content
        if sum(map(len, self._batch.values())) > _BATCH_BYTES:
            self.flush()


def _looks_like_data(relative: Path | PurePosixPath) -> bool:
    if relative.name.lower().startswith("readme"):  # one that lists the columns passes for a table
        return False
    return bool(_DATA_FILE.fullmatch(relative.name)) and not _files.is_hidden(relative)


def _usable(frame: pd.DataFrame, dropped: Counter[str]) -> pd.DataFrame:
    # The ranges exclude NOAA's marks for a missing value: 9999.9, -999.9 and -999.0.
    requirements = {
        "with no readable date": frame["date"].notna(),
        "with no station id": frame["station"] != "",
        "outside the fifty states": frame["state"] != "",
        "with no coordinates": frame["latitude"].abs().le(90) & frame["longitude"].abs().le(180),
        "of US stations that name no state, and that no neighbours place (NOAA's station table, "
        "given as --stations, places most)": frame["state"] != UNPLACED,
        "with no elevation": frame["elevation_m"].between(-500, 9000),
        "with no temperature": frame["temp_f"].abs().le(200),
    }
    keep = np.ones(len(frame), dtype=bool)
    for reason, met in requirements.items():
        dropped[reason] += int((keep & ~met).sum())
        keep &= met.to_numpy()
    return frame if keep.all() else frame[keep]


def _one_row_a_day(frames: list[pd.DataFrame], dropped: Counter[str]) -> pd.DataFrame:
    labels = ["station", "state"]
    table = pd.concat([frame.drop(columns=labels) for frame in frames], ignore_index=True)
    for label in labels:
        table[label] = union_categoricals([frame[label] for frame in frames], sort_categories=True)
    day = ["station", "date"]
    # Repeats are ranked by content, so that the order of rows and files does not matter.
    repeats = table[table.duplicated(day, keep=False)]
    ranked = repeats.sort_values(["legacy", "temp_f", *PLACE, "state"])
    surplus = ranked.index[ranked.duplicated(day)]
    dropped["that repeat a station's day"] += len(surplus)
    table = table.drop(index=surplus)[COLUMNS].sort_values(["state", *day], ignore_index=True)
    for label in labels:  # taken from the categories, the rows share their strings
        table[label] = (
            table[label].cat.categories.astype(str).take(table[label].cat.codes.to_numpy())
        )
    return table.astype({"date": "datetime64[ns]"})
