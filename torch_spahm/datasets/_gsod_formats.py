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
from torch_spahm.datasets._temperatures import TEMPERATURE_NAMES, has_temperature, read_fahrenheit
from torch_spahm.errors import FormatError, InputError

PLACE = ["latitude", "longitude", "elevation_m"]
COLUMNS = ["station", "state", "date", *PLACE, "temp_f"]
UNPLACED = "US"
"""The state of a station that is in the United States, by a file that does not say where."""

_PLACE_NAMES = {
    "latitude": ["lat"],
    "longitude": ["lon", "long", "lng"],
    "elevation_m": ["elevation", "elev_m", "elev"],
}
_TABLE_NAMES = {
    "station": ["station_id", "stnid"],
    "usaf": ["stn", "station_number"],
    "wban": ["wban_number"],
    "state": [],
    "ctry": [],
    "name": ["station_name"],
    "date": ["yearmoda"],
    "year": [],
    "month": ["mo"],
    "day": ["da"],
    **_PLACE_NAMES,
    **TEMPERATURE_NAMES,
}
_STATION_NAMES = {"usaf": [], "wban": [], "ctry": [], "state": ["st"], **_PLACE_NAMES}
_TERRITORY = "territory"
_STATE_CODES = {name_key(key): code for code, state in STATES.items() for key in (code, state.name)}


class ForeignFileError(FormatError):
    """A file with no sign of being daily weather, which a folder may well hold."""


def read_delimited(
    file: IO[bytes], name: str, spelling: Spelling, stations: pd.DataFrame | None
) -> pd.DataFrame:
    """Read the table, or a CSV of GSOD, SSOD, GHCN-daily, GSODR or BigQuery."""
    table = read_columns(file, name, _TABLE_NAMES, spelling)
    _require_columns(table, stations)
    found = table.cells.columns
    if "station" in found:
        ids = table.text("station", _station_id)
    else:
        ids = _categorical((_padded(table, "usaf", 6) + _padded(table, "wban", 5)).tolist())
    if "date" in found:
        days = table.times("date").astype("datetime64[D]")
    else:
        parts = pd.DataFrame({part: table.numbers(part) for part in ("year", "month", "day")})
        days = pd.to_datetime(parts, errors="coerce").to_numpy().astype("datetime64[D]")
    listed = pd.DataFrame(columns=["state", *PLACE]) if stations is None else stations
    listed = listed.reindex(ids.categories)
    frame = pd.DataFrame({"station": ids, "state": _states(table, ids, listed), "date": days})
    for column in PLACE:
        own = column in found
        frame[column] = table.numbers(column) if own else listed[column].to_numpy()[ids.codes]
    frame["temp_f"] = read_fahrenheit(table, frame)
    return frame


def _require_columns(table: Table, stations: pd.DataFrame | None) -> None:
    found = set(table.cells.columns)
    implied = {
        "station": {"usaf", "wban"} <= found,
        "date": {"year", "month", "day"} <= found,
        "state": "name" in found,
        "temp_f": has_temperature(table),
    }
    found |= {column for column, is_there in implied.items() if is_there}
    missing = [each for each in COLUMNS if each not in found]
    is_only_places = {*missing} <= {"state", *PLACE}
    if missing and (stations is None or not is_only_places):
        # Many of GHCN-daily's stations measure only rain.
        is_weather = {"station", "date"} <= found and not ("prcp" in found and "temp_f" in missing)
        raise (FormatError if is_weather else ForeignFileError)(
            f"{table.name}: expected the columns {', '.join(COLUMNS)}, or one of NOAA's GSOD "
            f"files, but found no {', '.join(missing)}."
            + " NOAA's station table has them: --stations isd-history.csv (stations= in Python)."
            * is_only_places
        )


def _states(table: Table, ids: pd.Categorical, listed: pd.DataFrame) -> pd.Categorical:
    """Take each row's state from its own column, from its name, or from the station table."""
    found = table.cells.columns
    by_id = np.where(ids.categories.str.fullmatch("US[A-Z0-9]{9}"), UNPLACED, "")
    sources = [
        np.asarray(table.text(column, read), dtype=object)
        for column, read in {"state": _state_or_unplaced, "name": _state_in_name}.items()
        if column in found
    ]
    sources.append(listed["state"].fillna(pd.Series(by_id, listed.index)).to_numpy()[ids.codes])
    states = sources[0]
    for source in sources[1:]:
        # A name that ends in a territory's code is no reason to look further.
        is_open = (states == UNPLACED) | ((states == "") & ("state" not in found))
        states = np.where(is_open & (source != ""), source, states)
    if "ctry" in found:  # other countries' provinces share codes with states
        states = np.where(table.text("ctry", str.upper).isin(["US", "USA", ""]), states, "")
    return _categorical(np.where(states == _TERRITORY, "", states).tolist())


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
            "state": np.asarray(table.text("state", _state_or_unplaced)),
            **{column: table.numbers(column) for column in PLACE},
        }
    )
    # Other countries' provinces share codes with states: WA is also Western Australia.
    stations = stations[(table.text("ctry", str.upper) == "US") & (stations["state"] != "")]
    # GHCN-daily and SSOD know an airport by its WBAN number.
    ghcn = stations.assign(station="USW000" + stations["station"].str[6:])
    stations = pd.concat([stations, ghcn[ghcn["station"] != "USW00099999"]])
    stations["is_unplaced"] = stations["state"] == UNPLACED
    stations = stations.sort_values(["is_unplaced", *PLACE]).drop_duplicates("station")
    return stations.set_index("station")[["state", *PLACE]]


def _categorical(values: list[str]) -> pd.Categorical:
    return pd.Categorical(values, categories=pd.Index(sorted(set(values)), dtype=object))


def _padded(table: Table, column: str, width: int) -> np.ndarray:
    return np.asarray(table.text(column, lambda cell: _station_id(cell).zfill(width)), dtype=object)


def _state(cell: str) -> str:
    return _STATE_CODES.get(name_key(cell), "")


def _state_or_unplaced(cell: str) -> str:
    return UNPLACED if cell in ("", "NA") else _state(cell)


def _state_in_name(cell: str) -> str:
    if found := re.search(r"\b([A-Z]{2}) US$", cell.upper()):
        return _state(found[1]) or _TERRITORY
    return UNPLACED if cell.upper().endswith(", US") else ""


def _station_id(cell: str) -> str:
    """Undo what a spreadsheet does to an id that looks like a number."""
    cell = re.sub(r"^(\w{6})-(\d{5})$", r"\1\2", cell.upper())  # GSODR's hyphen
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
