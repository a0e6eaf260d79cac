"""Agreeing on one input space, since inducing points are comparable only within one."""

from typing import Any

import torch

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import WIDTH, Moments, from_total, to_summand
from torch_spahm._columns import column_names, read_names, write_names
from torch_spahm.aggregation import Arrays, Policy, Program, Site, Sum
from torch_spahm.gp._rows import as_inputs


def _statistics(site: tuple[torch.Tensor, list[str] | None], shared: Arrays) -> Arrays:
    x, names = site
    columns = [*map(Moments.of, x.numpy(force=True).T)]
    return {"moments": to_summand(columns), **write_names(names)}


def _check(shared: Arrays, statistics: Arrays) -> None:
    width = statistics.get("moments", torch.zeros(0)).numel() // WIDTH
    require_shapes(statistics, {"moments": (max(width, 1), WIDTH)})


def _finish(state: Arrays, total: Arrays) -> Arrays:
    found = [(column.mean, column.scale) for column in from_total(total["moments"])]
    mean, scale = torch.tensor(found, dtype=torch.float64).T.contiguous()
    return {"mean": mean, "scale": scale, **write_names(read_names(total))}


_STAGES = [Sum("moments", statistics=_statistics, check=_check, finish=_finish)]


class ScalingAggregator(Program):
    """Finds each feature's mean and standard deviation over all the clients' rows, in one round.

    The result holds ``"mean"`` and ``"scale"``, both (D,): clients use ``(x - mean) / scale``.
    A constant feature has a scale of 1. Its clients are `ScalingClient`s.
    """

    def __init__(self) -> None:
        super().__init__(_STAGES)


class ScalingClient(Site):
    """Answers a `ScalingAggregator` with sums over its inputs `x`, (N, D)."""

    def __init__(self, x: Any, *, policy: Policy | None = None) -> None:
        inputs = as_inputs(x, "x").detach()
        super().__init__(_STAGES, (inputs, column_names(x)), num_rows=len(inputs), policy=policy)
