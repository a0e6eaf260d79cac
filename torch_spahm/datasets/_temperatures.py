"""A table's daily mean temperatures in °F, from whichever unit its publisher uses."""

import warnings

import numpy as np
import pandas as pd

from torch_spahm.datasets._table import Table
from torch_spahm.errors import InputError

TEMPERATURE_NAMES = {
    "temp_f": ["temperature_f", "mean_temp_f", "tavg_f"],
    "temp_c": ["temperature_c", "mean_temp_c", "tavg_c"],
    "temp": ["temperature", "mean_temp"],
    "mean_temperature": [],
    "tavg": [],
    "tmax": [],
    "tmin": [],
    # These tell who wrote the file.
    "ssod": ["mean_temperature_measurement_code"],
    "gsodr": ["stnid", "ea", "es"],
    "gsod": ["temp_attributes", "frshtt", "count_temp", "num_mean_temp_samples"],
    "prcp": [],
    **{f"{element}_attributes": [] for element in ("tavg", "tmax", "tmin")},
}
# No reading on Earth has been above 57 °C (135 °F), and none in the USA below -80 °F.
_MOST_CELSIUS, _MOST_FAHRENHEIT, _LEAST_FAHRENHEIT = 57, 135, -80
_RENAME = "Rename the column to temp_c or temp_f, whichever it holds."


def has_temperature(table: Table) -> bool:
    found = set(table.cells.columns)
    return bool(found & {"temp_c", "temp", "mean_temperature", "tavg"}) or {"tmax", "tmin"} <= found


def read_fahrenheit(table: Table, rows: pd.DataFrame) -> np.ndarray:
    """Return the temperatures, (N,). `rows` has their dates and places, to check a unit against."""
    found = table.cells.columns
    if "temp_f" in found:
        return table.numbers("temp_f")
    if "temp_c" in found:
        return _from_celsius(table.numbers("temp_c"))
    if "mean_temperature" in found:
        if "ssod" not in found and not rows["station"].str.fullmatch("[A-Z]{2}.{9}").all():
            raise InputError(f"{table.name}: mean_temperature names no unit. {_RENAME}")
        return _from_celsius(table.numbers("mean_temperature"))
    if "temp" not in found:
        return _read_ghcn(table)
    degrees = table.numbers("temp")
    if "gsodr" in found:
        return _from_celsius(degrees)
    known = degrees[np.abs(degrees) < 200]
    if "gsod" not in found and len(known) and known.max() <= _MOST_CELSIUS:
        is_warm = rows["date"].dt.month.between(6, 8) & (rows["latitude"] < 50)
        if (is_warm & (rows["elevation_m"] < 1500) & (degrees < 32)).any():  # a July frost
            raise InputError(f"{table.name}: the temperatures are too low to be °F. {_RENAME}")
        message = f"{table.name}: the temperatures are read as °F, but could be °C. {_RENAME}"
        warnings.warn(message, stacklevel=2)
    return degrees


def _read_ghcn(table: Table) -> np.ndarray:
    """NOAA's own files are in tenths of °C, and its web exports in whole °F or in °C."""
    mean, high, low = elements = np.stack([_checked(table, e) for e in ("tavg", "tmax", "tmin")])
    if (np.isnan(mean) & ~np.isnan(high + low)).any():
        message = "Where GHCN-daily has no TAVG, the mean of TMAX and TMIN stands in for it."
        warnings.warn(message, stacklevel=2)
    degrees, known = np.where(np.isnan(mean), (high + low) / 2, mean), elements[~np.isnan(elements)]
    if not len(known) or ((known % 1).any() and known.max() <= _MOST_CELSIUS):
        return _from_celsius(degrees)
    if (known % 1).any() or (known.min() >= _LEAST_FAHRENHEIT and known.max() <= _MOST_FAHRENHEIT):
        order = [each for each in table.cells.columns if each in ("date", "latitude", "name")]
        if (known % 1).any() or order != ["date", "latitude", "name"]:
            raise InputError(f"{table.name}: TAVG could be in °F, °C or tenths of °C. {_RENAME}")
        message = "TAVG is read as tenths of °C, as in NOAA's own files, but could be °F."
        warnings.warn(f"{table.name}: {message} {_RENAME}", stacklevel=2)
    return _from_celsius(degrees / 10)


def _checked(table: Table, element: str) -> np.ndarray:
    """Return an element, with NaN where it is absent or has failed a check of NOAA's."""
    if element not in table.cells:
        return np.full(len(table.cells), np.nan)
    values = table.numbers(element)
    if (flags := f"{element}_attributes") in table.cells:
        values[table.text(flags, lambda cell: "".join(cell.split(",")[1:2]).strip()) != ""] = np.nan
    return np.where(values == -9999, np.nan, values)


def _from_celsius(degrees: np.ndarray) -> np.ndarray:
    return (1.8 * degrees + 32).round(6)
