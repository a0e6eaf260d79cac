"""What the weather did the day before around each station, which says what is on its way."""

import numpy as np
from scipy.spatial import KDTree

_EARTH_KM = 6371.0
_STEP_KM = 500.0  # about a day's travel of a weather system, at 6 m/s
_WIDTH_KM = 150.0
_CUT = 2  # widths, past which a station is not read
_DIRECTIONS = ((0, 0), (-1, 0), (0, 1), (1, 0), (0, -1))  # east and north, in steps

REACH_KM = _STEP_KM + _CUT * _WIDTH_KM
"""A state must be able to read the last two days of every station this near to one of its own."""


def nearby_changes(places: np.ndarray, days: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Average the previous day's changes around each row, and to its west, north, east and south.

    Args:
        places: Longitudes and latitudes, (N, 2).
        days: Whole numbers, (N,).
        changes: Each row's own change since the day before, (N,). No row reads its own day's.

    Returns:
        (N, 5). Where no station reported, as at sea, the mean shrinks to 0.
    """
    spots, spot = np.unique(places @ [1, 1j], return_inverse=True)
    east, north = np.radians(spots.real), np.radians(spots.imag)
    up = np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1)
    eastward = np.stack([-np.sin(east), np.cos(east), 0 * east], 1)
    axes, tree = np.stack([eastward, np.cross(up, eastward)], -1), KDTree(_EARTH_KM * up)

    day = days - days.min()
    totals, counts = np.zeros((2, len(spots), day.max() + 2))
    np.add.at(totals, (spot, day + 1), changes)
    np.add.at(counts, (spot, day + 1), 1)
    columns = []
    for direction in _DIRECTIONS:
        centres = KDTree(tree.data + _STEP_KM * axes @ direction)
        weights = centres.sparse_distance_matrix(tree, _CUT * _WIDTH_KM, output_type="coo_matrix")
        weights.data = np.exp(-0.5 * (weights.data / _WIDTH_KM) ** 2)
        weights = weights.tocsr()
        columns.append((weights @ totals / (weights @ counts + 0.1))[spot, day])
    return np.column_stack(columns)
