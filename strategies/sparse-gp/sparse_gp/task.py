"""Each node's data: the file that its node config names, or a simulated curve."""

import torch
from flwr.app import Context
from torch import Tensor

from torch_spahm.datasets import read_rows


def load_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    """Return inputs (N, D) and targets (N,).

    A node trains on its own stretch of the curve, and is tested on all of it. With a file, it is
    tested on every fifth row.
    """
    if "data" in context.node_config:
        columns = f"{context.run_config['features']},{context.run_config['target']}"
        rows = torch.from_numpy(read_rows(str(context.node_config["data"]), columns))
        if not context.run_config["target"] or rows.shape[1] < 2:
            raise ValueError("""Name the columns: --run-config "features='a,b' target='y'".""")
        rows = rows[(torch.arange(len(rows)) % 5 == 4) == (split == "test")]
        return rows[:, :-1], rows[:, -1]
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    random = torch.Generator().manual_seed(2 * index + (split == "test"))
    where = torch.rand(200, generator=random, dtype=torch.float64)
    x = 12 * (where if split == "test" else (index + 2 * where) / (count + 1))
    noise = 0.1 * torch.randn(len(x), generator=random, dtype=torch.float64)
    return x[:, None], torch.sin(x) + 0.5 * torch.cos(2.3 * x) + noise
