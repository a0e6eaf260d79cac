"""Made-up federations in which each client sees some of the same Gaussian blobs."""

import numpy as np

CENTRES = np.array([[0.0, 0, 0], [12, 0, 3], [0, 12, -3], [12, 12, 0], [24, 6, 6]])
HOLDINGS = [(0, 1), (1, 2, 3), (3, 0, 4, 2), (4, 1)]
_SHEAR = np.array([[1.0, 0.5, 0], [0, 1, 0.3], [0, 0, 0.7]])


def draw(holdings=HOLDINGS, scale=1.0, seed=0):
    """Return each client's rows and their blobs. The blobs' sizes differ between clients."""
    rng = np.random.default_rng(seed)
    blobs = [np.repeat(held, rng.integers(40, 120, len(held))) for held in holdings]
    rows = [CENTRES[own] + scale * rng.normal(size=(len(own), 3)) @ _SHEAR for own in blobs]
    return rows, blobs


def blob_of(means):
    return np.linalg.norm(means[:, None] - CENTRES, axis=2).argmin(1)
