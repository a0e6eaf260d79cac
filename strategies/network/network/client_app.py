"""A node trains its own network, or its slice of the fused one, and scores the result."""

from functools import partial

from flwr.app import Context

from network.task import fit, load_data, make_network
from torch_spahm import nn
from torch_spahm.strategies import Shared, client_app


def train(context: Context, shared: Shared) -> nn.NetworkClient:
    x, y = load_data(context, "train")
    epochs = 1 if "atoms" in shared else int(context.run_config["epochs"])
    model = make_network(context, x.shape[1])
    return nn.NetworkClient(model, x, y, train=partial(fit, x=x, y=y, epochs=epochs))


def evaluate(context: Context, shared: Shared) -> dict[str, float]:
    x, y = load_data(context, "test")
    right = nn.FusedNetwork.from_arrays(shared).model(x).argmax(1) == y
    return {"accuracy": float(right.float().mean()), "num-examples": len(y)}


app = client_app(train, evaluate)
