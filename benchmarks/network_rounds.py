"""Accuracy against rounds and bytes, beside FedAvg, for two hidden layers on MNIST.

python -m benchmarks.network_rounds [--rows N] [--rounds N] [--out docs/images/network-rounds.png]
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from rich.progress import track

from benchmarks.networks import EPOCHS, TUNING_SEED, local_networks
from benchmarks.networks_task import CLIENTS, Task, average, network, train
from torch_spahm import Policy, nn, run_rounds

FEDAVG_GRID = [(1, 1e-3), (1, 3e-3), (1, 1e-2), (3, 1e-3), (3, 3e-3)]  # epochs a round, and rate
SLICE_ROUNDS = 10


class Watched(nn.NetworkAggregator):
    """Records the accuracy after each round, and the bytes that a client has sent and got."""

    def __init__(self, task, **options):
        super().__init__(**options)
        self.task, self.curve = task, [(0, 0)]

    def aggregate(self, stage, state, replies):
        step = super().aggregate(stage, state, replies)
        sent = sum(value.nbytes for reply in replies for value in reply.values()) / CLIENTS
        got = sum(value.nbytes for value in self.result(step.state).values())
        accuracy = np.nan  # the inputs' moments come before any network
        if "structure" in step.state:
            accuracy = self.task.score(nn.FusedNetwork.from_arrays(step.state).model)
        self.curve.append((self.curve[-1][0] + sent + got, accuracy))
        return step


def fused(task, seed, training_rounds=0, refinement_rounds=0):
    def client(model, rows):
        later = partial(train, rows=rows, epochs=1, rate=1e-3) if training_rounds else None
        return nn.NetworkClient(model, *rows, train=later, policy=Policy.open())

    aggregator = Watched(task, training_rounds=training_rounds, refinement_rounds=refinement_rounds)
    run_rounds(aggregator, map(client, local_networks(task, "2", seed), task.clients))
    return aggregator.curve[1:]


def fedavg(task, seed, rounds, epochs, rate):
    torch.manual_seed(seed)
    model, curve = network("2", 28), []
    size = sum(parameter.nbytes for parameter in model.parameters())
    for done in range(1, rounds + 1):
        model = average(
            [train(copy.deepcopy(model), own, epochs, rate) for own in task.clients], task
        )
        curve.append((2 * size * done, task.score(model)))
    return curve


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results/network-rounds.png"))
    options = parser.parse_args()
    figure, axes = plt.subplots(2, 2, figsize=(9, 6), sharey="row", layout="constrained")
    for concentration, (by_round, by_bytes) in zip([0.5, 0.1], axes, strict=True):
        tuning = Task.deal("mnist", concentration, TUNING_SEED, options.rows)
        grid = track(FEDAVG_GRID, "Tuning FedAvg")
        best = max(grid, key=lambda own: fedavg(tuning, TUNING_SEED, EPOCHS, *own)[-1][1])
        task = Task.deal("mnist", concentration, options.seed, options.rows)
        curves = {
            "Matching, then training slices": fused(task, options.seed, SLICE_ROUNDS - 1),
            "Matching, then sums": fused(task, options.seed, refinement_rounds=2),
            "FedAvg": fedavg(task, options.seed, options.rounds, *best),
        }
        for name, curve in curves.items():
            sent, accuracy = np.array(curve).T
            print(concentration, best, name, accuracy.round(1), (sent / 1e6).round(1), flush=True)
            by_round.plot(1 + np.arange(len(sent)), accuracy, ".-", label=name)
            by_bytes.plot(sent / 1e6, accuracy, ".-")
        label = f"Test accuracy (%), Dirichlet({concentration})"
        by_round.set(xlabel="Round", ylabel=label, ylim=(85 if concentration > 0.1 else 70, 98))
        by_round.set_xscale("log")
        by_bytes.set(xlabel="Megabytes that a client has sent and received", xscale="log")
    axes[0, 0].legend(loc="lower right")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=100)


if __name__ == "__main__":
    main()
