"""The prediction task: its features, and one random split into training and test rows."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.experiments.noaa._nearby import nearby_changes

FEATURES = ("day", "month", "year", "latitude", "longitude", "elevation_m", "previous_temp_f")
PLACE = [FEATURES.index("longitude"), FEATURES.index("latitude")]

HoldOut = Literal["rows", "stations", "future"]

MIN_STATE_ROWS = 20
_MOST_HELD_OUT = 0.1  # of a state's rows, for each of the two test sets


@dataclass(frozen=True)
class Rows:
    """Features (N, D), temperatures (N,), the previous day's (N,), and its `nearby_changes`."""

    x: Tensor
    y: Tensor
    previous: Tensor
    nearby: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def parts(self) -> list[Tensor]:
        return [part for part in vars(self).values() if part is not None]

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(*(part[index] for part in self.parts))

    def dates(self) -> np.ndarray:
        """Return each row's date as the number YYYYMMDD, (N,)."""
        return self.x[:, :3].numpy() @ [1, 100, 10_000]


def pool(parts: Sequence[Rows]) -> Rows:
    return Rows(*map(torch.cat, zip(*(rows.parts for rows in parts), strict=True)))


@dataclass(frozen=True)
class Task:
    """Every usable row, and the positions among them of each state's."""

    rows: Rows
    states: dict[str, np.ndarray]

    def stations(self) -> dict[str, np.ndarray]:
        """Return the longitude and latitude, (S, 2), of each state's stations."""
        places = self.rows.x[:, PLACE].numpy()
        return {
            state: pd.DataFrame(places[index]).drop_duplicates().to_numpy()
            for state, index in self.states.items()
        }


@dataclass(frozen=True)
class Split:
    """Each state's training and test rows, and a test set from all states. No two share a row."""

    states: list[str]
    train: list[Rows]
    test_self: list[Rows]
    test_usa: Rows


def make_task(weather: pd.DataFrame, *, lag: bool, nearby: bool = False) -> Task:
    """Keep the rows that have a previous day, even without `lag`, so both tasks have one set."""
    station = pd.factorize(weather["station"])[0]
    day = weather["date"].to_numpy().astype("datetime64[D]").astype(np.int64)
    temperature = weather["temp_f"].to_numpy()
    # A missing day is an absent row, so the row before is not always the day before.
    index = pd.MultiIndex.from_arrays([station, day])
    before = index.get_indexer(pd.MultiIndex.from_arrays([station, day - 1]))
    usable = before >= 0
    counts = (
        weather["state"][usable].value_counts().reindex(weather["state"].unique(), fill_value=0)
    )
    small = sorted(counts.index[counts < MIN_STATE_ROWS])
    if len(counts) - len(small) < 2:
        raise InputError(
            f"Expected at least 2 states with {MIN_STATE_ROWS} rows that follow another day's, "
            f"got {len(counts) - len(small)}. Give data from more stations or more days."
        )
    if small:
        message = f"Left out {', '.join(small)}: fewer than {MIN_STATE_ROWS} usable rows."
        warnings.warn(message, stacklevel=2)
        usable &= ~weather["state"].isin(small).to_numpy()

    kept, previous = weather[usable], temperature[before[usable]]
    dates, longitude = kept["date"].dt, kept["longitude"]
    west = longitude.where(longitude <= 0, longitude - 360)  # the Aleutians cross 180°
    columns = [dates.day, dates.month, dates.year, kept["latitude"], west, kept["elevation_m"]]
    x = np.column_stack([*columns, previous] if lag else columns)
    parts = [x, temperature[usable], previous]
    if nearby:
        parts.append(nearby_changes(x[:, PLACE], day[usable], temperature[usable] - previous))
    rows = Rows(*map(torch.from_numpy, parts))
    groups = kept.groupby("state").indices
    return Task(rows, {str(state): np.asarray(index) for state, index in groups.items()})


def split_task(
    task: Task, train_rows: int | None, test_rows: int, seed: int, hold_out: HoldOut = "rows"
) -> Split:
    """Draw `test_rows` for the USA, as many again split evenly among the states, then the rest.

    Each state trains on `train_rows`, or on all that it has left. A state's share of the USA
    test set is its share of all rows. The test rows are any rows, or only those of a tenth of each
    state's stations or of the last tenth of the days, none of whose rows are then trained on.
    """
    dates = task.rows.dates()
    last_seen = np.quantile(np.unique(dates), 1 - _MOST_HELD_OUT, method="lower")
    random = np.random.default_rng(seed)
    train, test_self, test_usa = [], [], []
    for state, index in task.states.items():
        shares = np.array([len(index) / len(task.rows), 1 / len(task.states)])
        sizes = np.clip(np.round(test_rows * shares), 1, _MOST_HELD_OUT * len(index)).astype(int)
        index = random.permutation(index)
        if hold_out == "rows":
            usa, own, rest = np.split(index, sizes.cumsum())
        else:
            unseen = dates[index] > last_seen
            if hold_out == "stations":
                unseen = _some_stations(task.rows.take(index), random)
            if not 2 <= unseen.sum() < len(index):
                raise InputError(
                    f"--split {hold_out} leaves {state} without training or test rows. "
                    "Give data from more stations or more days, or use --split rows."
                )
            sizes = np.minimum(sizes, unseen.sum() // 2)
            (usa, own, _), rest = np.split(index[unseen], sizes.cumsum()), index[~unseen]
        test_usa.append(usa)
        test_self.append(task.rows.take(own))
        train.append(task.rows.take(rest[:train_rows]))
    return Split(list(task.states), train, test_self, task.rows.take(np.concatenate(test_usa)))


def _some_stations(rows: Rows, random: np.random.Generator) -> np.ndarray:
    """Flag all the rows, (N,), of a tenth of the stations, and of one at least."""
    station = np.unique(rows.x[:, PLACE].numpy() @ [1, 1j], return_inverse=True)[1]
    count = station.max() + 1
    return random.permutation(count)[station] < max(1, round(_MOST_HELD_OUT * count))
