"""A federated Gaussian process on a 1-D curve.

Four clients each see a stretch of one simulated curve. Each trains a sparse GP, which sums up its
rows in a few inducing points. The clients' points differ in number and order, so averaging them
would be meaningless. `SPAHMStrategy` instead works out which points describe the same place, and
returns one GP that knows the whole curve. No client sends a row.

    python examples/federated_curve.py --out results
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from torch_spahm import gp
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the picture")
out = parser.parse_args().out

# 1. The data. Neighbouring clients overlap, but none sees more than half of the curve.

STRETCHES = [(0, 5), (2, 7), (5, 10), (7, 12)]
NUM_INDUCING = [8, 7, 9, 8]


def curve(x):
    return torch.sin(x[:, 0]) + 0.5 * torch.cos(2.3 * x[:, 0])


random = torch.Generator().manual_seed(0)
rows = []
for low, high in STRETCHES:
    x = low + (high - low) * torch.rand(100, 1, generator=random, dtype=torch.float64)
    rows.append((x, curve(x) + 0.1 * torch.randn(len(x), generator=random)))

# 2. Each client trains alone. `fit_sparse_gp` returns an ordinary GPyTorch model; one of your own
#    would do as well.

models = [gp.fit_sparse_gp(x, y, size) for (x, y), size in zip(rows, NUM_INDUCING, strict=True)]

# 3. The client side. `train` returns the object that answers the server for this client's model.
#    `receive` gets the result, with this client's assignment: the fused point that each of its own
#    points became.

assignments = {}


def train(context, shared):
    client = context.node_config["partition-id"]
    return gp.GPClient(models[client], *rows[client])


def receive(context, shared):
    assignments[context.node_config["partition-id"]] = shared["assignment"]


# 4. The server side. The aggregator tells the strategy what kind of model it is fusing, and
#    `simulate` runs both sides in this process. One round is enough.

strategy = SPAHMStrategy(aggregator=gp.GPAggregator("posterior"))
result = simulate(strategy, client_app(train, receive=receive), num_nodes=len(models))
fused = gp.FusedGP.from_arrays(result.arrays)

# 5. What was gained? Score every model against the noise-free curve, over all of it.

grid = torch.linspace(0, 12, 400, dtype=torch.float64)[:, None]
with torch.no_grad():
    local_means = [model(grid).mean for model in models]
prediction = fused.predict(grid)


def rmse(mean):
    return (mean - curve(grid)).square().mean().sqrt().item()


sent = result.train_metrics_clientapp[1]["upload-bytes"]
print(f"{sum(NUM_INDUCING)} local points became {len(fused.inducing_points)} fused points.")
print(f"Each client sent about {sent:.0f} bytes.")
for client, mean in enumerate(local_means):
    print(f"Client {client} alone: RMSE {rmse(mean):.3f}")
print(f"Fused: RMSE {rmse(prediction.mean):.3f}")

# 6. The picture: the local models, the matching, and the fused model.

figure = Figure(figsize=(8, 6.5), layout="constrained")
alone, matching, together = figure.subplots(3, sharex=True, height_ratios=[3, 1.6, 3])
fused_x = fused.inducing_points[:, 0]
for client, model in enumerate(models):
    colour, (x, y) = f"C{client}", rows[client]
    alone.plot(x, y, ".", color=colour, alpha=0.3, markersize=3)
    alone.plot(grid, local_means[client], color=colour, label=f"client {client}")
    local_x = gp.get_inducing_points(model)[:, 0]
    matching.plot(local_x, [client] * len(local_x), "o", color=colour, markersize=5)
    ends = torch.stack([local_x, fused_x[assignments[client]]])
    matching.plot(ends, [client, len(models) + 0.5], color=colour, linewidth=0.7)
matching.plot(fused_x, [len(models) + 0.5] * len(fused_x), "kD", markersize=4)
matching.set_yticks([*range(len(models)), len(models) + 0.5], [*range(len(models)), "fused"])
matching.invert_yaxis()
together.fill_between(grid[:, 0], *prediction.confidence_region(), color="0.85", label="± 2 sd")
together.plot(grid, prediction.mean, "k", label="fused GP")
together.plot(fused_x, fused.predict(fused.inducing_points).mean, "kD", markersize=4)
together.plot(grid, curve(grid), "--", color="C3", linewidth=1, label="true curve")
for axes in (alone, together):
    axes.set(ylim=(-2, 2.6), ylabel="y")
    axes.legend(loc="upper center", ncols=4, frameon=False)
alone.set_title("Alone, each client knows only its own stretch (simulated data)")
matching.set_title("SPAHM matches their inducing points")
together.set(title="The fused GP knows the whole curve", xlabel="x")

out.mkdir(parents=True, exist_ok=True)
figure.savefig(out / "federated_curve.png", dpi=90)
print(f"Wrote {out / 'federated_curve.png'}")
