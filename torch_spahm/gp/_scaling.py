"""Agreeing on one input space, since inducing points are comparable only within one."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from torch_spahm._arrays import pack_words
from torch_spahm._checks import require_shapes
from torch_spahm._moments import pool_moments
from torch_spahm.aggregation import Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._agreement import require_same_columns
from torch_spahm.gp._messages import on_device
from torch_spahm.gp._rows import as_inputs, column_names

_MOMENTS = "moments"


class ScalingAggregator(Aggregator):
    """Finds each feature's mean and standard deviation over all the clients' rows, in one round.

    The result holds ``"mean"`` and ``"scale"``, both (D,): clients use ``(x - mean) / scale``.
    A constant feature has a scale of 1. Its clients are `ScalingClient`s.
    """

    num_rounds = 1

    def __init__(self) -> None:
        super().__init__()

    def next_stage(self, state: Arrays) -> str | None:
        return None if "scale" in state else _MOMENTS

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        width = (max(reply["mean"].numel(), 1) if "mean" in reply else 1,)
        require_shapes(reply, {"count": (), "mean": width, "scatter": width})
        if reply["count"] < 1 or (reply["scatter"] < 0).any():
            raise InputError("expected a count of at least 1 and no negative scatter")

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        return tuple(reply["mean"].shape)  # a client need not name its columns

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        require_same_columns(replies)
        counts, means, scatters = (
            torch.stack([on_device(reply, "cpu")[name] for reply in replies])
            for name in ("count", "mean", "scatter")
        )
        as_one = torch.zeros(len(replies), dtype=torch.int64)
        _, (mean,), (variance,) = pool_moments(counts, means, [scatters / counts[:, None]], as_one)
        deviation = variance.sqrt()
        scale = torch.where(deviation > 1e-13 * mean.abs(), deviation, 1.0)
        return Aggregate({"mean": mean, "scale": scale})


class ScalingClient:
    """Answers a `ScalingAggregator` with the count, mean and scatter of inputs `x`, (N, D)."""

    def __init__(self, x: Any) -> None:
        self._x = as_inputs(x, "x").detach()
        self._names = {"feature_names": pack_words(names)} if (names := column_names(x)) else {}

    def reply(self, stage: str, shared: Arrays) -> Arrays:
        """Answer the server's request for `stage`."""
        if stage != _MOMENTS:
            raise InputError(f"Expected the stage {_MOMENTS!r}, got {stage!r}.")
        # Centred sums, because raw ones cancel on features such as timestamps.
        mean = self._x.mean(0)
        scatter = (self._x - mean).square().sum(0)
        return {
            "count": torch.tensor(len(self._x)),
            "mean": mean,
            "scatter": scatter,
            **self._names,
        }
