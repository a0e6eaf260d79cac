"""What each mode asks of the sites. `GPAggregator` has its program."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError


class Plan(NamedTuple):
    """How a mode refines. Bytes grow as the square of the points, and time with the evaluations."""

    rounds: int  # at most, by default
    spare: float  # points for each fused one
    evaluations: int  # of the bound, in each of the server's searches


class Mode(NamedTuple):
    name: str
    plan: Plan | None = None  # a mode with one reads the rows
    sends_factor: bool = True
    is_exact: bool = False  # it ends with exact sums, and so needs Gaussian noise
    is_personal: bool = False
    is_fine: bool = False

    def write(self) -> dict[str, Tensor]:
        return {"mode": torch.tensor([*MODES].index(self.name))}


_EXACT = Plan(10, 1.45, 80)
MODES = {  # messages and files hold a position here, so the order never changes
    mode.name: mode
    for mode in (
        Mode("paper", sends_factor=False),
        Mode("posterior"),
        Mode("exact", _EXACT, is_exact=True),
        Mode("personal", _EXACT, is_exact=True, is_personal=True),
        Mode("refine", Plan(10, 3.0, 40)),
        Mode("fine", _EXACT, is_exact=True, is_fine=True),
    )
}


def read_mode(shared: Arrays) -> Mode:
    if "mode" not in shared or int(shared["mode"]) not in range(len(MODES)):
        raise InputError(
            f"Expected a message from a GPAggregator, got the arrays {sorted(shared)}. "
            "Give the server's strategy aggregator=GPAggregator(...)."
        )
    return [*MODES.values()][int(shared["mode"])]
