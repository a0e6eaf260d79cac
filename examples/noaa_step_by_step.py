"""The NOAA experiment, step by step.

Each state trains a sparse GP of daily temperature on its own stations. It predicts well at home
and badly elsewhere. The states then fuse their GPs through `SPAHMStrategy`, and each ends up with
a model of the whole country. This is `torch-spahm noaa` at a size that runs in seconds.

    python examples/noaa_step_by_step.py                # on simulated weather
    python examples/noaa_step_by_step.py --data PATH    # on NOAA's: see docs/noaa-data.md
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

from torch_spahm import gp
from torch_spahm.datasets import read_gsod, simulate_weather
from torch_spahm.plots import plot_fusion_map
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, help="a GSOD table, folder or archive")
parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the picture")
options = parser.parse_args()

# 1. The data: one row for each station and day. Ten states keep this quick.

STATES = ["AZ", "CA", "CO", "FL", "GA", "IL", "MN", "NY", "TX", "WA"]
source = "NOAA's weather" if options.data else "Simulated weather"
weather = read_gsod(options.data) if options.data else simulate_weather()
weather = weather[weather["state"].isin(STATES)]

# 2. The features. A missing day is an absent row, so yesterday's temperature comes from a join on
#    the date and not from the row above. Inducing points are comparable only in one input space.
#    Here every state keeps the raw units; if yours standardise, agree on one scaling first, with
#    `gp.ScalingAggregator`.

FEATURES = ["longitude", "latitude", "elevation_m", "day", "month", "year", "yesterday"]
yesterday = weather[["station", "date"]].assign(yesterday=weather["temp_f"])
yesterday["date"] += pd.Timedelta(days=1)
table = weather.merge(yesterday, on=["station", "date"])
table = table.assign(day=table.date.dt.day, month=table.date.dt.month, year=table.date.dt.year)


def tensors(rows):
    return torch.tensor(rows[FEATURES].to_numpy(float)), torch.tensor(rows["temp_f"].to_numpy())


# 3. The split. Each state holds out some rows. Together these are the test "across the USA".

shuffled = dict(list(table.sample(frac=1, random_state=0).groupby("state")))
test = {state: tensors(rows[:200]) for state, rows in shuffled.items()}
train = {state: tensors(rows[200:700]) for state, rows in shuffled.items()}
states = list(shuffled)
usa = tuple(map(torch.cat, zip(*test.values(), strict=True)))

# 4. Each state trains alone. Its 20 inducing points sum up its 500 rows.

models = {state: gp.fit_sparse_gp(*train[state], num_inducing=20) for state in states}

# 5. The federation: a node for each state. In the first round each sends its points and posterior,
#    and the server matches the points. In the next few each sends sums over its rows, from which
#    the server learns the kernel and the points. The result is the sparse GP on everyone's rows,
#    though no row has moved.


def local_client(context, shared):
    state = states[context.node_config["partition-id"]]
    return gp.GPClient(models[state], *train[state])


aggregator = gp.GPAggregator("exact")
strategy = SPAHMStrategy(aggregator=aggregator, min_available_nodes=len(states))
result = simulate(strategy, client_app(local_client), len(states), num_rounds=aggregator.num_rounds)
fused = gp.FusedGP.from_arrays(result.arrays)

# 6. The scores, beside the simplest forecast there is: that today will be like yesterday.


@torch.no_grad()
def rmse(predict, x, y):
    return (predict(x) - y).square().mean().sqrt().item()


predictors = {
    "persistence": lambda state: lambda x: x[:, FEATURES.index("yesterday")],
    "local": lambda state: lambda x: models[state](x).mean,
    "fused": lambda state: lambda x: fused.predict(x).mean,
}
at_home, abroad = (
    pd.DataFrame(
        {name: {s: rmse(of(s), *rows[s]) for s in states} for name, of in predictors.items()}
    )
    for rows in (test, dict.fromkeys(states, usa))
)
print(f"{source}: RMSE in degrees F, averaged over {len(states)} states")
print(pd.DataFrame({"own state": at_home.mean(), "across the USA": abroad.mean()}).round(2))

# 7. The map. The first two features are longitude and latitude. A fused point is an estimate from
#    local points that were matched on every feature, so it need not lie in any of their states.

figure = plot_fusion_map(
    {state: rows[FEATURES[:2]].drop_duplicates() for state, rows in shuffled.items()},
    local_points={state: gp.get_inducing_points(model)[:, :2] for state, model in models.items()},
    fused_points=fused.inducing_points[:, :2],
    errors={f"{name}: error across the USA": abroad[name].to_dict() for name in ("local", "fused")},
    title=source,
)
options.out.mkdir(parents=True, exist_ok=True)
figure.savefig(options.out / "noaa_step_by_step.png")
