"""Made-up daily temperatures, for trying things out without NOAA's data."""

import numpy as np
import pandas as pd

from torch_spahm.datasets._states import STATES
from torch_spahm.errors import InputError

_SPELL_MEMORY = 0.7  # correlation of the weather from one day to the next
_WAVES = 24
_DRIFT = 7  # degrees of longitude a day


def simulate_weather(*, stations: int = 8, days: int = 730, seed: int = 0) -> pd.DataFrame:
    """Return simulated weather for the fifty states, with the columns of `read_gsod`.

    A station's temperature is a climate set by its latitude and height, a yearly cycle, and warm
    and cold spells that drift eastward across its neighbours. None of it is a measurement: station
    ids start with ``SIM``, and ``frame.attrs["simulated"]`` is true.

    Args:
        stations: Stations in each state.
        days: Consecutive days, from 1 January 2022. About 1% are missing, as in real records.
        seed: The same seed gives the same weather.
    """
    if stations < 1 or days < 1:
        raise InputError(f"Expected at least 1 station and 1 day, got {stations} and {days}.")
    random = np.random.default_rng(seed)
    geography = np.repeat([state[1:] for state in STATES.values()], stations, axis=0)
    latitude, longitude, elevation, radius = geography.T
    north, east, up = random.uniform(-1, 1, (3, len(geography)))
    longitude = longitude + east * radius / np.cos(np.radians(latitude))
    latitude = latitude + north * radius
    elevation = elevation * (1 + 0.6 * up)

    climate = 73 - 1.35 * (latitude - 27) - 0.0035 * elevation
    inland = np.exp(-(((longitude + 95) / 22) ** 2))
    swing = np.clip(0.55 * (latitude - 15) + 6 * inland, 3, None)
    summer = np.cos(2 * np.pi * (np.arange(days) - 200) / 365.25)
    spells = _spells(latitude, longitude, days, random) * (1 - 0.25 * summer)
    temperature = climate[:, None] + swing[:, None] * (summer + 0.35 * spells)
    temperature += random.normal(0, 1, temperature.shape)

    codes = np.repeat(list(STATES), stations)
    station, day = np.nonzero(random.random(temperature.shape) > 0.01)
    frame = pd.DataFrame(
        {
            "station": np.array([f"SIM{number:08}" for number in range(len(codes))])[station],
            "state": codes[station],
            "date": (np.datetime64("2022-01-01") + day).astype("datetime64[ns]"),
            "latitude": latitude.round(3)[station],
            "longitude": longitude.round(3)[station],
            "elevation_m": elevation.round(1)[station],
            "temp_f": temperature.round(1)[station, day],
        }
    )
    frame.attrs["simulated"] = True
    return frame


def _spells(
    latitude: np.ndarray, longitude: np.ndarray, days: int, random: np.random.Generator
) -> np.ndarray:
    """A (stations, days) field of about unit variance: waves that move east, wax and wane."""
    wavenumbers = random.normal(0, 1 / 10, (2, _WAVES))
    waves = np.exp(1j * (np.column_stack([latitude, longitude]) @ wavenumbers)) / np.sqrt(_WAVES)
    shocks = random.normal(0, np.sqrt(1 - _SPELL_MEMORY**2), (_WAVES, days, 2)) @ [1, 1j]
    travel = np.exp(-1j * _DRIFT * np.outer(wavenumbers[1], np.arange(days)))
    for day in range(1, days):
        shocks[:, day] += _SPELL_MEMORY * shocks[:, day - 1]
    return (waves @ (shocks * travel)).real
