"""The one place where sites' replies are added up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._columns import NAMES, read_names, write_names


def add_up(replies: Sequence[Arrays]) -> dict[str, Tensor]:
    """Return the total in float64, on the first reply's device, with any names of columns."""
    names = sorted(replies[0].keys() - {NAMES})
    # In an order set by content: a search would magnify rounding that depended on who came first.
    ordered = sorted(replies, key=lambda reply: [float(reply[name].sum()) for name in names])
    total = {name: torch.zeros_like(replies[0][name], dtype=torch.float64) for name in names}
    for reply in ordered:
        for name in names:
            total[name] += reply[name].to(total[name])
    return total | write_names(read_names(*replies))
