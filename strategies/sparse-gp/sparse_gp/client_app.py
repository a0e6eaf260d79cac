"""A node trains one sparse GP, answers the server with it, and scores the fused one."""

import torch
from flwr.app import Context

from sparse_gp.task import load_data
from torch_spahm import gp
from torch_spahm.strategies import Shared, client_app, load_tensors, save_tensors


def train(context: Context, shared: Shared) -> gp.GPClient:
    x, y = load_data(context, "train")
    if (saved := load_tensors(context, "model")) is None:
        model = gp.fit_sparse_gp(x, y, int(context.run_config["num-inducing"]))
        save_tensors(context, "model", model.state_dict())
    else:
        model = gp.SparseGP(torch.zeros(1, x.shape[1]))
        gp.load_state_dict(model, saved)
    return gp.GPClient(model, x, y)


def evaluate(context: Context, shared: Shared) -> dict[str, float]:
    x, y = load_data(context, "test")
    error = train(context, shared).predictor(shared).predict(x).mean - y
    return {"rmse": error.square().mean().sqrt().item(), "num-examples": len(y)}


app = client_app(train, evaluate)
