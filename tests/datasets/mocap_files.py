"""Made-up recordings in both layouts of the motion-capture data."""

import numpy as np
import pandas as pd
from scipy.io import savemat

from torch_spahm.datasets._mocap import CHANNELS

ACTIONS = ["Wave", "Hop", "Bow"]


def recordings(run=70):
    """Return each sequence's frames and labels. The two subjects share one action of three."""
    rng = np.random.default_rng(0)
    made = {}
    for name, order in {"1_01": [1, 2], "1_02": [2, 1], "2_01": [2, 3], "2_02": [3, 2]}.items():
        labels = np.repeat(order, run)
        is_moving = np.arange(len(CHANNELS)) % 3 + 1 == labels[:, None]
        made[name] = rng.normal(0, np.where(is_moving, 20, 1)).round(3), labels
    return made


def write_csv(folder, made):
    folder.mkdir()
    for name, (frames, labels) in made.items():
        table = pd.DataFrame(frames, columns=CHANNELS).assign(label=labels)
        table.to_csv(folder / f"{name}.csv", index=False)
    pd.DataFrame({"label": [1, 2, 3], "name": ACTIONS}).to_csv(folder / "labels.csv", index=False)
    return folder


def write_matlab(path, made):
    rows = [(x, x, z[:, None].astype(np.uint8), name) for name, (x, z) in made.items()]
    fields = [(name, object) for name in ("X", "Xprev", "TrueZ", "filename")]
    content = {
        "DataBySeq": np.array(rows, dtype=fields)[:, None],
        "ChannelNames": np.array(CHANNELS, dtype=object),
        "ActionNames": np.array(ACTIONS, dtype=object),
    }
    savemat(path, content, do_compression=True)
    return path
