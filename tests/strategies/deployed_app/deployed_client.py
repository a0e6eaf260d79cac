"""A match and a masked sum. Site 2 stalls in the sum, so that it can be killed there."""

import time
from pathlib import Path

import numpy as np

from torch_spahm.aggregation import Match, Site, Sum
from torch_spahm.strategies import client_app

STAGES = [
    Match(upload=lambda atoms, shared: atoms),
    Sum(
        "total",
        statistics=lambda atoms, shared: {"sum": atoms.sum(0)},
        finish=lambda state, total: total,
    ),
]


def train(context, shared):
    folder, site = Path(context.run_config["folder"]), context.node_config["site"]
    if (site, shared.config["stage"]) == (2, "total"):
        (folder / "stalled").touch()
        time.sleep(600)
    return Site(STAGES, np.load(folder / f"upload-{site}.npy"))


app = client_app(train)
