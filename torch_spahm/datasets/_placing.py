"""The state of a US station whose files name none, from the stations around it."""

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from torch_spahm.datasets._gsod_formats import UNPLACED

_NEIGHBOURS, _REACH_KM, _EARTH_KM = 3, 100, 6371
_SPOT = ["latitude", "longitude"]


def place_by_neighbours(frames: list[pd.DataFrame], stations: pd.DataFrame | None) -> None:
    """Give each unplaced row the state of its nearest stations, if they are near and agree."""
    if not (open_frames := [frame for frame in frames if (frame["state"] == UNPLACED).any()]):
        return
    sources = [*frames, *([] if stations is None else [stations])]
    known = pd.concat([each[["state", *_SPOT]].drop_duplicates() for each in sources]).dropna()
    known = known[~known["state"].isin(["", UNPLACED])].drop_duplicates()
    for frame in open_frames:
        is_open = (frame["state"] == UNPLACED) & frame[_SPOT].notna().all(axis=1)
        states = frame["state"].to_numpy(object, copy=True)
        states[is_open] = states_near(frame[is_open], known)
        frame["state"] = pd.Categorical(states, pd.Index(sorted(set(states)), dtype=object))


def states_near(spots: pd.DataFrame, known: pd.DataFrame) -> np.ndarray:
    tree = KDTree(_in_space(known))
    _, nearest = tree.query(_in_space(spots), _NEIGHBOURS, distance_upper_bound=_REACH_KM)
    states = np.append(known["state"].to_numpy(object), UNPLACED)[nearest]  # past the end: too far
    return np.where((states == states[:, :1]).all(1), states[:, 0], UNPLACED)


def _in_space(spots: pd.DataFrame) -> np.ndarray:
    north, east = np.radians(spots[_SPOT].to_numpy(float)).T
    ring = np.cos(north)
    return _EARTH_KM * np.column_stack([ring * np.cos(east), ring * np.sin(east), np.sin(north)])
