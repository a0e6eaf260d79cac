"""Each of GSOD's file formats, read into rows with the table's columns and nothing dropped yet."""

import re
from decimal import Decimal
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from torch_spahm._storage import PathLike
from torch_spahm.datasets._cells import name_key
from torch_spahm.datasets._files import as_text, decompressed, reporting_damage
from torch_spahm.datasets._states import STATES
from torch_spahm.datasets._table import Spelling, Table, read_columns
from torch_spahm.errors import FormatError, InputError

PLACE = ["latitude", "longitude", "elevation_m"]
COLUMNS = ["station", "state", "date", *PLACE, "temp_f"]

_PLACE_NAMES = {
    "latitude": ["lat"],
    "longitude": ["lon", "long", "lng"],
    "elevation_m": ["elevation", "elev_m", "elev"],
}
_TABLE_NAMES = {
    "station": ["station_id"],
    "state": [],
    "name": ["station_name"],
    "date": [],
    **_PLACE_NAMES,
    "temp_f": ["temperature_f", "temp", "temperature"],
}
_STATION_NAMES = {"usaf": [], "wban": [], "ctry": [], "state": ["st"], **_PLACE_NAMES}
_STATE_CODES = {name_key(key): code for code, state in STATES.items() for key in (code, state.name)}


class ForeignFileError(FormatError):
    """A file with no sign of being daily weather, which a folder may well hold."""


def read_delimited(file: IO[bytes], name: str, spelling: Spelling) -> pd.DataFrame:
    """Read the table, or NOAA's access CSV, whose state is at the end of the station's name."""
    table = read_columns(file, name, _TABLE_NAMES, spelling)
    found = set(table.cells.columns)
    if missing := [each for each in COLUMNS if each not in found | _implied(found)]:
        error = FormatError if {"station", "date"} <= found else ForeignFileError
        raise error(
            f"{name}: expected the columns {', '.join(COLUMNS)}, or one of NOAA's GSOD files, "
            f"but found no {', '.join(missing)}."
        )
    state = table.text("state", _state) if "state" in found else table.text("name", _state_in_name)
    return pd.DataFrame(
        {
            "station": table.text("station", _station_id),
            "state": state,
            "date": table.dates("date"),
            **{column: table.numbers(column) for column in [*PLACE, "temp_f"]},
        },
        copy=False,
    )


def read_legacy(file: IO[bytes], name: str, stations: pd.DataFrame | None) -> pd.DataFrame | None:
    """Read a fixed-width .op file. Return None if none of its stations is in the fifty states."""
    if stations is None:
        raise InputError(
            f"{name} is a legacy GSOD file, which holds no coordinates. Give NOAA's station table "
            "with --stations isd-history.csv (stations= in Python)."
        )
    with as_text(file, name) as text:
        lines = [line for line in text.read().upper().split("\n") if line[:3].strip() not in "STN"]
    ids = [line[:6] + line[7:12] for line in lines]
    if not any(station in stations.index for station in set(ids)):
        return None
    days = pd.to_datetime([line[14:22] for line in lines], format="%Y%m%d", errors="coerce")
    degrees = [line[24:30] if len(line) >= 30 else "" for line in lines]
    places = stations.reindex(ids)
    return pd.DataFrame(
        {
            "station": _categorical(ids),
            "state": _categorical(places["state"].fillna("").tolist()),
            "date": days.to_numpy().astype("datetime64[D]"),
            **{column: places[column].to_numpy() for column in PLACE},
            "temp_f": np.asarray(pd.to_numeric(degrees, errors="coerce"), dtype=float),
        }
    )


def read_stations(path: PathLike, spelling: Spelling) -> pd.DataFrame:
    """Read isd-history.csv into the state and place of each US station, indexed by its id."""
    with Path(path).expanduser().open("rb") as file, reporting_damage(str(path)):
        table = read_columns(decompressed(file), str(path), _STATION_NAMES, spelling)
    if missing := [column for column in _STATION_NAMES if column not in table.cells]:
        raise FormatError(
            f"{path}: expected NOAA's station table, isd-history.csv, "
            f"but found no column for {', '.join(missing)}."
        )
    stations = pd.DataFrame(
        {
            "station": _padded(table, "usaf", 6) + _padded(table, "wban", 5),
            "state": np.asarray(table.text("state", _state)),
            **{column: table.numbers(column) for column in PLACE},
        }
    )
    # Other countries' provinces share codes with states: WA is also Western Australia.
    stations = stations[(table.text("ctry", str.upper) == "US") & (stations["state"] != "")]
    return stations.sort_values(PLACE).drop_duplicates("station").set_index("station")


def _implied(found: set[str]) -> set[str]:
    return {"state"} if "name" in found else set()


def _categorical(values: list[str]) -> pd.Categorical:
    return pd.Categorical(values, categories=pd.Index(sorted(set(values)), dtype=object))


def _padded(table: Table, column: str, width: int) -> np.ndarray:
    return np.asarray(table.text(column, lambda cell: _station_id(cell).zfill(width)), dtype=object)


def _state(cell: str) -> str:
    return _STATE_CODES.get(name_key(cell), "")


def _state_in_name(cell: str) -> str:
    found = re.search(r"\b([A-Z]{2}) US$", cell.upper())
    return _state(found[1]) if found else ""


def _station_id(cell: str) -> str:
    """Undo what a spreadsheet does to an id that looks like a number."""
    cell = cell.upper()
    if re.fullmatch(r"[0-9][.,][0-9]+E\+?[0-9]{1,2}", cell):
        number = Decimal(cell.replace(",", "."))
        if len(number.as_tuple().digits) <= number.adjusted():
            raise InputError(
                f"the station id {cell!r} was rounded by a spreadsheet, so stations cannot be "
                "told apart. Save the file again with that column formatted as text."
            )
        cell = f"{number:f}"
    if whole := re.fullmatch(r"([0-9]+|[0-9]{1,3}(?:[,. ][0-9]{3})+)(?:[.,]0{1,2})?", cell):
        digits = re.sub("[^0-9]", "", whole[1])
        return digits.zfill(11) if len(digits) > 6 else digits
    return cell
