"""Each node's data and network. Put your own here."""

import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from torch import Tensor, nn

from torch_spahm.datasets import read_rows


def load_data(context: Context, split: str) -> tuple[Tensor, Tensor]:
    """Return inputs, (N, D), and labels, (N,). Every fifth row is held out for the test.

    With no file, a node trains on half of scikit-learn's ten kinds of digit, and is tested on all.
    """
    config = context.run_config
    if "data" in context.node_config:
        path = str(context.node_config["data"])
        x = torch.tensor(read_rows(path, str(config["features"]))).float()
        labels = torch.tensor(read_rows(path, str(config["target"])))[:, 0]
        if not (labels == (y := labels.long())).all():
            raise ValueError(f"Expected whole numbers as the labels in {config['target']!r}.")
        is_own = torch.ones_like(y, dtype=torch.bool)
    else:
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        x, index = x.float() / 16, int(context.node_config["partition-id"])
        is_own = ((y + 5 * index + index // 2) % 10 < 5) | (split == "test")
    kept = is_own & ((torch.arange(len(y)) % 5 == 4) == (split == "test"))
    return x[kept], y[kept]


def make_network(context: Context, inputs: int) -> nn.Module:
    """Nodes may differ in every width. Here `width` in a node's config sets its own."""
    width, classes = int(context.node_config.get("width", 48)), int(context.run_config["classes"])
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, classes))


def fit(model: nn.Module, x: Tensor, y: Tensor, epochs: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
