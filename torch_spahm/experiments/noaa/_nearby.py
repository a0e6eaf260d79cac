"""What the weather did the day before around each station, which says what is on its way."""

import numpy as np
from scipy.spatial import KDTree

_EARTH_KM = 6371.0
_CUT = 2  # widths, past which a station is not read
_SLANT = 800 / 2**0.5  # a fast weather system goes 800 km in a day
_REGIONS_KM = (  # east, north and width
    *((0, 0, width) for width in (30, 150)),
    *((east, north, 150) for east, north in ((-300, 0), (0, 300), (300, 0), (0, -300))),
    *((east, north, 200) for east in (-_SLANT, _SLANT) for north in (-_SLANT, _SLANT)),
)
"""No region reaches past 1,200 km. The best of ten layouts for a line, in four test periods."""


def nearby_changes(places: np.ndarray, days: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Average the previous day's changes in ten regions around each row.

    Args:
        places: Longitudes and latitudes, (N, 2).
        days: Whole numbers, (N,).
        changes: Each row's own change since the day before, (N,). No row reads its own day's.

    Returns:
        (N, 10). Where no station reported, as at sea, the mean shrinks to 0.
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
    for *offset, width in _REGIONS_KM:
        centres = KDTree(tree.data + axes @ offset)
        weights = centres.sparse_distance_matrix(tree, _CUT * width, output_type="coo_matrix")
        weights.data = np.exp(-0.5 * (weights.data / width) ** 2)
        weights = weights.tocsr()
        columns.append((weights @ totals / (weights @ counts + 0.1))[spot, day])
    return np.column_stack(columns)
