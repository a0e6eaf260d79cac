"""Each node's data: the file that its node config names, or points from some of six blobs."""

import numpy as np
from flwr.app import Context

from torch_spahm.datasets import read_rows

_ANGLES = np.arange(6) * np.pi / 3
CENTRES = 8 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


def load_data(context: Context, split: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return points (N, D) and, if simulated, their blobs (N,), which serve only for scoring.

    A node trains on three of the blobs, and is tested on all of them. With a file, it is tested on
    every fifth row.
    """
    if "data" in context.node_config:
        x = read_rows(str(context.node_config["data"]), str(context.run_config["features"]))
        return x[(np.arange(len(x)) % 5 == 4) == (split == "test")], None
    index = int(context.node_config["partition-id"])
    rng = np.random.default_rng(2 * index + (split == "test"))
    blobs = rng.choice(6 if split == "test" else (2 * index + np.arange(3)) % 6, size=300)
    return rng.normal(CENTRES[blobs]), blobs
