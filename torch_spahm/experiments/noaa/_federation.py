"""One run of `SPAHMStrategy`, with a node for each state, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from rich.progress import Progress

from torch_spahm import gp
from torch_spahm.aggregation import Arrays, Policy
from torch_spahm.experiments.noaa._settings import Engine
from torch_spahm.experiments.noaa._task import Rows
from torch_spahm.strategies import Shared, SPAHMStrategy, client_app, simulate

if TYPE_CHECKING:
    from flwr.app import Context


@dataclass(frozen=True)
class Federated:
    """The arrays that the states were sent at the end, and the bytes that one sent by round."""

    arrays: Arrays
    sent: list[float]

    @property
    def costs(self) -> dict[str, float]:
        points = len(self.arrays["atoms"]) + len(self.arrays.get("atoms/fine", ()))
        return {
            "num_inducing": points,
            "rounds": len(self.sent),
            "bytes_per_client": sum(self.sent),
        }

    def before_fine_layer(self) -> "Federated":
        """Return what a run of the exact mode would have."""
        shared = {name: value for name, value in self.arrays.items() if not name.endswith("/fine")}
        return Federated(shared, self.sent[: -2 if "share/fine" in self.arrays else -1])


def federate(
    aggregator: gp.GPAggregator,
    models: Sequence[gp.SparseGP],
    rows: Sequence[Rows],
    engine: Engine,
    progress: Progress,
) -> Federated:
    # The data are public, so the study may ask for less than a site's default floor.
    policy = Policy() if aggregator.min_rows >= Policy.min_rows else Policy.open()

    def train(context: "Context", shared: Shared) -> gp.GPClient:
        state = int(context.node_config["partition-id"])
        return gp.GPClient(models[state], rows[state].x, rows[state].y, policy=policy)

    # A figure from fewer states than it claims would mislead, so a round needs every one.
    count = len(models)
    strategy = SPAHMStrategy(
        fraction_evaluate=0, min_available_nodes=count, min_replies=count, aggregator=aggregator
    )
    result = simulate(
        strategy,
        client_app(train),
        count,
        num_rounds=aggregator.num_rounds,
        engine=engine,
        progress=progress,
    )
    rounds = list(result.train_metrics_clientapp.values())
    if any(metrics["num-rejected"] for metrics in rounds):
        raise RuntimeError("A state's client failed, for the reason logged above.")
    arrays = {name: torch.from_numpy(array.numpy()) for name, array in result.arrays.items()}
    return Federated(arrays, [cast(float, metrics["upload-bytes"]) for metrics in rounds])
