"""One run of `SPAHMStrategy`, with a node for each state, and what it cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from rich.progress import Progress

from torch_spahm import gp
from torch_spahm.aggregation import Arrays
from torch_spahm.experiments.noaa._settings import Engine
from torch_spahm.experiments.noaa._task import Rows
from torch_spahm.strategies import Shared, SPAHMStrategy, client_app, simulate

if TYPE_CHECKING:
    from flwr.app import Context


@dataclass(frozen=True)
class Federated:
    """The arrays that the states were sent at the end, and the costs of getting there."""

    arrays: Arrays
    costs: dict[str, float]


def federate(
    aggregator: gp.GPAggregator,
    models: Sequence[gp.SparseGP],
    rows: Sequence[Rows],
    engine: Engine,
    progress: Progress,
) -> Federated:
    def train(context: "Context", shared: Shared) -> gp.GPClient:
        state = int(context.node_config["partition-id"])
        return gp.GPClient(models[state], rows[state].x, rows[state].y)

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
    sent = sum(cast(float, metrics["upload-bytes"]) for metrics in rounds)
    costs = {"num_inducing": len(arrays["atoms"]), "rounds": len(rounds), "bytes_per_client": sent}
    return Federated(arrays, costs)
