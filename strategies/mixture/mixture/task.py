"""Each node's data: points from some of six blobs. Replace `load_data` to use your own."""

import numpy as np
from flwr.app import Context

_ANGLES = np.arange(6) * np.pi / 3
CENTRES = 8 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


def load_data(context: Context, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return points (N, 2) and their blobs (N,), which serve only for scoring.

    A node trains on three of the blobs, and is tested on all of them.
    """
    index = int(context.node_config["partition-id"])
    rng = np.random.default_rng(2 * index + (split == "test"))
    blobs = rng.choice(6 if split == "test" else (2 * index + np.arange(3)) % 6, size=300)
    return rng.normal(CENTRES[blobs]), blobs
