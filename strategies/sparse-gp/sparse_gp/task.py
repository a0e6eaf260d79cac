"""Each node's data: a simulated curve. Replace `load_data` to use your own."""

import torch
from flwr.app import Context
from torch import Tensor


def load_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    """Return inputs (N, 1) and targets (N,).

    A node trains on its own stretch of the curve, and is tested on all of it.
    """
    index, count = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    random = torch.Generator().manual_seed(2 * index + (split == "test"))
    where = torch.rand(200, generator=random, dtype=torch.float64)
    x = 12 * (where if split == "test" else (index + 2 * where) / (count + 1))
    noise = 0.1 * torch.randn(len(x), generator=random, dtype=torch.float64)
    return x[:, None], torch.sin(x) + 0.5 * torch.cos(2.3 * x) + noise
