"""Five clients train networks of differing width on a few digits each, and one round fuses them.

The data are scikit-learn's copy of UCI's handwritten digits (Alpaydin and Kaynak 1998).

Run: python federated_networks.py --out DIR
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import torch_spahm.nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("."), help="folder for the picture")
out = parser.parse_args().out
torch.manual_seed(0)

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels, is_test = pixels.float() / 16, torch.rand(len(labels)) < 0.3
# Each digit goes to two neighbouring clients, so each client sees four of the ten.
owner = (labels // 2 + torch.randint_like(labels, 2)) % 5
data = [(pixels[~is_test & (owner == j)], labels[~is_test & (owner == j)]) for j in range(5)]


def train(width, x, y):
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


networks = [train(24 + 4 * j, *rows) for j, rows in enumerate(data)]

# One round needs only the weights, and how many rows of each class every client has.
fused = torch_spahm.nn.fuse_models(networks, [y.bincount(minlength=10) for _, y in data])
# With `data`, each client also sends sums over its rows, and the last layer is refitted.
refitted = torch_spahm.nn.fuse_models(networks, data=data)


def accuracy(model):
    return (model(pixels[is_test]).argmax(1) == labels[is_test]).float().mean().item()


accuracies = {
    "Best client": max(map(accuracy, networks)),
    "Ensemble": accuracy(lambda x: sum(model(x).softmax(1) for model in networks)),
    "One round": accuracy(fused.model),
    "With sums": accuracy(refitted.model),
}
print(f"{sum(map(len, fused.assignments))} local units became {fused.widths['0']}.")
for name, share in accuracies.items():
    print(f"{name}: {share:.1%} right")

# `assignments` says which fused unit each local one became. Draw the most shared, by their weights.
figure = plt.figure(figsize=(10, 4), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[3, 2])
grid = left.subplots(6, 8, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
everyone = torch.arange(len(fused.counts))
for row, model, units in zip(
    grid, [*networks, fused.model], [*fused.assignments, everyone], strict=True
):
    row[0].set_ylabel("Fused" if model is fused.model else f"{len(units)} units", size=8)
    for axes, unit in zip(row, fused.counts.argsort(descending=True), strict=False):
        for weights in model[0].weight.detach()[units == unit]:
            limit = weights.abs().max()
            axes.imshow(weights.view(8, 8), cmap="RdBu", vmin=-limit, vmax=limit)
left.suptitle("Each column is one fused unit and the clients' copies of it")
axes = right.subplots()
axes.bar_label(axes.bar(accuracies.keys(), accuracies.values()), fmt="{:.0%}")
axes.set_ylabel("Share of test digits right")
out.mkdir(parents=True, exist_ok=True)
figure.savefig(out / "federated_networks.png", dpi=100)
