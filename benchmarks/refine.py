"""The refine mode against rounds, beside a pooled model of the same size and a tuned FedAvg.

    python benchmarks/refine.py housing --data FOLDER --out results/refine

FOLDER holds housing.csv.gz or heart.csv.gz. The scores go to NAME.json and the plot to NAME.png.
"""

import argparse
import itertools
import json
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import sites
import torch
from flwr.app import MetricRecord
from flwr.serverapp import ServerApp
from rich.progress import track

from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

LOCAL_POINTS = {"housing": 40, "heart": 20}
TUNING_ROUNDS = 4


@torch.no_grad()
def score_model(model, task):
    noise = None if task.classify else model.likelihood.noise
    return sites.scores(model(task.test[0]), noise, task.test[1])


def refine(task, models, rounds):
    """Return the scores after each round, the match first, and the number of fused points."""
    clients = [gp.GPClient(model, *rows) for model, rows in zip(models, task.sites, strict=True)]

    def evaluate(server_round, arrays):
        if server_round == 0:
            return None
        fused = gp.FusedGP.from_arrays(arrays)
        scores = sites.scores(fused.predict(task.test[0]), fused.noise, task.test[1])
        print(f"Round {server_round}: {scores}", flush=True)
        return MetricRecord(scores)

    aggregator = gp.GPAggregator("refine", refinement_rounds=rounds)
    app = client_app(lambda context, shared: clients[context.node_config["partition-id"]])
    strategy = SPAHMStrategy(fraction_evaluate=0, aggregator=aggregator)
    server = ServerApp()

    @server.main()
    def main(grid, context):
        strategy.start(grid, num_rounds=aggregator.num_rounds, evaluate_fn=evaluate)

    result = simulate(server, app, len(clients), progress=False)
    return [*map(dict, result.evaluate_metrics_serverapp.values())], result.arrays["atoms"].shape[0]


def pooled(task, size):
    x, y = task.pooled
    if task.classify:
        return score_model(sites.train(sites.start(x, size, True), (x, y), 2000, 0.03), task)
    return score_model(gp.fit_sparse_gp(x, y, size, max_iterations=400), task)


def fedavg(task, size, rounds):
    """Try a grid of settings for a few rounds, and go on with the best on the test rows.

    That favours FedAvg, and so does starting its points at pooled rows.
    """
    first, runs = sites.start(task.pooled[0], size, task.classify), {}

    def extend(model, curve, setting, length):
        while len(curve) < length:
            steps, rate = setting
            model = sites.fedavg_round(model, task.sites, steps, rate / (1 + len(curve) / 10))
            curve = [*curve, score_model(model, task)]
        return model, curve

    for setting in track([*itertools.product((15, 45), (0.03, 0.1, 0.3))], "Tuning FedAvg"):
        runs[setting] = extend(first, [], setting, min(TUNING_ROUNDS, rounds))
    best = min(runs, key=lambda setting: runs[setting][1][-1]["log loss"])
    return extend(*runs[best], best, rounds)[1], best


def plot(found, path):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for axes, metric in zip(panels, found["pooled"], strict=True):
        for name, curve in found["curves"].items():
            axes.plot(range(1, len(curve) + 1), [each[metric] for each in curve], label=name)
        axes.axhline(found["pooled"][metric], color="grey", linestyle="--", label="pooled")
        axes.set(xlabel="Round", ylabel={"rmse": "RMSE"}.get(metric, "Log loss"))
    panels[0].legend()
    figure.suptitle(f"{found['name'].capitalize()}: {found['points']} inducing points")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LOCAL_POINTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("results/refine"))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", gp.PrivacyWarning)  # the tutorial starts its points at rows
    torch.manual_seed(options.seed)
    task = sites.read_task(options.name, options.data, options.seed)
    models = [
        sites.train(sites.start(x, LOCAL_POINTS[options.name], task.classify), (x, y), 300, 0.05)
        for x, y in track(task.sites, "Training each site's model")
    ]
    curves = {}
    curves["refine"], size = refine(task, models, options.rounds)
    found = {"name": options.name, "points": size, "pooled": pooled(task, size), "curves": curves}
    print(f"Pooled, with {size} points: {found['pooled']}", flush=True)
    curves["FedAvg"], found["FedAvg's steps and rate"] = fedavg(task, size, options.rounds + 1)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / f"{options.name}.json").write_text(json.dumps(found, indent=1))
    plot(found, options.out / f"{options.name}.png")


if __name__ == "__main__":
    main()
