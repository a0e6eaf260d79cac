"""Ten clients' networks fused in one round, and with sums, beside the controls.

python -m benchmarks.networks --pfnm CHECKOUT [--shapes 1 2 3 conv] [--seeds 5]
"""

import argparse
import contextlib
import io
import runpy
import time
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from rich.progress import track
from sklearn.cluster import AgglomerativeClustering

from benchmarks.networks_task import Task, average, network, train
from torch_spahm import nn

EPOCHS, TUNING_SEED = 5, 100
PFNM_GRID = list(product([1.0, 0.1, 0.5], [1.0, 10.0], [1.0, 1e-3, 50.0]))  # its authors' own


def local_networks(task, shape, seed, shared_start=False):
    torch.manual_seed(seed)
    start, models = network(shape, 28).state_dict(), [network(shape, 28) for _ in task.clients]
    for model, rows in zip(models, task.clients, strict=True):
        if shared_start:
            model.load_state_dict(start)
        train(model, rows, EPOCHS)
    return models


def pfnm(checkout, models, task, settings):
    """Run `layer_group_descent` of github.com/IBM/probabilistic-federated-neural-matching."""
    descend = runpy.run_path(str(Path(checkout, "matching", "pfnm.py")))["layer_group_descent"]
    weights = [[p.detach().numpy().T for p in model.parameters()] for model in models]
    np.random.seed(0)  # noqa: NPY002  It draws from the global generator.
    with contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
        fused = descend(weights, list(task.class_counts.numpy()), *settings, it=5)
    model = network(str(len(fused) // 2 - 1), 28)
    for parameter, values in zip(model.parameters(), fused, strict=True):
        parameter.data = torch.tensor(values.T).float()
    return model


@cache
def pfnm_settings(checkout, shape):
    task = Task.deal("mnist", 0.5, TUNING_SEED)
    models = local_networks(task, shape, TUNING_SEED)
    best = max(PFNM_GRID, key=lambda own: task.score(pfnm(checkout, models, task, own)))
    print(f"PFNM's sigma, sigma0 and gamma for {shape} hidden layers: {best}", flush=True)
    return best


def ward(local, *_, num_atoms, **__):
    """Stand in for the matcher, so that the rest of the fusion is the same."""
    atoms = torch.cat(local)[:, :-1]
    labels = torch.tensor(AgglomerativeClustering(num_atoms).fit_predict(atoms))
    return SimpleNamespace(assignments=labels.split([len(own) for own in local]))


@cache
def pooled(shape, seed):
    torch.manual_seed(seed)
    return train(network(shape, 28), Task.deal("mnist", 0.5, seed).pooled, EPOCHS, 1e-3)


def trial(shape, concentration, seed, checkout):
    task = Task.deal("mnist", concentration, seed)
    models, counts = local_networks(task, shape, seed), task.class_counts
    total = sum(p.numel() for model in models for p in model.parameters())
    rows = []

    def run(method, make):
        started = time.process_time()
        model = make()
        seconds, size = time.process_time() - started, sum(p.numel() for p in model.parameters())
        rows.append([method, task.score(model), size / total, seconds])
        return model

    def widths(model):
        return [len(p) for p in model.parameters() if p.ndim > 1][:-1]

    rows.append(["A client alone", np.mean([*map(task.score, models)]), 0.1, 0])
    outputs = torch.stack([task.outputs(model) for model in models])
    rows.append(["Ensemble", task.accuracy(outputs.softmax(2).mean(0)), 1, 0])
    shares = (counts + 1e-6).sqrt() / (counts + 1e-6).sqrt().sum(0)
    rows.append(
        ["Ensemble, by class counts", task.accuracy((outputs * shares[:, None]).sum(0)), 1, 0]
    )
    run("Pooled", lambda: pooled(shape, seed))
    run("FedAvg, one round", lambda: average(local_networks(task, shape, seed, True), task))
    ours = run("One round", lambda: nn.fuse_models(models, counts).model)
    run("One round, no class counts", lambda: nn.fuse_models(models).model)
    run("With sums", lambda: nn.fuse_models(models, data=task.clients).model)
    with patch("torch_spahm.nn._matching._fuse", ward):
        run("Ward's clustering", lambda: nn.fuse_models(models, counts, width=widths(ours)).model)
    if checkout and shape != "conv":
        settings = pfnm_settings(checkout, shape)
        theirs = run("PFNM", lambda: pfnm(checkout, models, task, settings))
        if shape == "1":
            width = widths(theirs)
            run(
                "One round, at PFNM's width",
                lambda: nn.fuse_models(models, counts, None, width).model,
            )
    table = pd.DataFrame(rows, columns=["method", "accuracy", "parameters", "seconds"])
    return table.assign(shape=shape, concentration=concentration, seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfnm", help="a checkout of IBM/probabilistic-federated-neural-matching")
    parser.add_argument("--shapes", nargs="+", default=["1", "2", "3", "conv"])
    parser.add_argument("--concentrations", nargs="+", type=float, default=[0.5, 0.1])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("results/networks.csv"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    nn.fuse_models([network("1", 8), network("1", 8)])  # loads the compiled loops
    tables = []
    trials = [*product(options.concentrations, options.shapes, range(options.seeds))]
    for share, shape, seed in track(trials):
        tables.append(trial(shape, share, seed, options.pfnm))
        pd.concat(tables).to_csv(options.out, index=False)
    for value in ("accuracy", "parameters", "seconds"):
        print(pd.concat(tables).pivot_table(value, "method", ["concentration", "shape"]).round(2))


if __name__ == "__main__":
    main()
