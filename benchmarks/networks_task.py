"""Digits dealt to ten clients with uneven labels, and the networks that they train."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks.problems import data_folder

CLIENTS, BATCH = 10, 64
Rows = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    """Each client's images, (N, 1, H, W), and labels, (N,); and the same for the test."""

    clients: list[Rows]
    test: Rows

    @classmethod
    def deal(cls, name: str, concentration: float, seed: int, rows: int | None = None) -> "Task":
        """Split each class by a Dirichlet draw, until every client has ten rows."""
        (x, y), test = _read(name)
        x, y, random = x[:rows], y[:rows], np.random.default_rng(seed)
        while True:
            shares = random.dirichlet(np.full(CLIENTS, concentration), 10).cumsum(1)
            owners = (random.random((len(y), 1)) > shares[y.numpy(), :-1]).sum(1)
            if np.bincount(owners, minlength=CLIENTS).min() >= 10:
                return cls([(x[owners == j], y[owners == j]) for j in range(CLIENTS)], test)

    @property
    def pooled(self) -> Rows:
        x, y = zip(*self.clients, strict=True)
        return torch.cat(x), torch.cat(y)

    @property
    def class_counts(self) -> Tensor:
        return torch.stack([y.bincount(minlength=10) for _, y in self.clients])

    @torch.no_grad()
    def outputs(self, model: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([model(rows) for rows in self.test[0].split(500)])

    def accuracy(self, outputs: Tensor) -> float:
        return 100 * float((outputs.argmax(1) == self.test[1]).double().mean())

    def score(self, model: nn.Module) -> float:
        return self.accuracy(self.outputs(model.eval()))


def _read(name: str) -> tuple[Rows, Rows]:
    if name == "digits":
        x, y = map(torch.tensor, load_digits(return_X_y=True))
        x, held = (x / 16).float().view(-1, 1, 8, 8), torch.arange(len(x)) % 4 == 0
        return (x[~held], y[~held]), (x[held], y[held])
    file = np.load(data_folder() / "mnist.npz")

    def part(split: str) -> Rows:
        x = torch.tensor(file[f"x_{split}"]).view(-1, 1, 28, 28) / 255
        return (x - 0.13) / 0.31, torch.tensor(file[f"y_{split}"]).long()

    return part("train"), part("test")


def network(shape: str, side: int) -> nn.Module:
    """`shape` is a number of hidden layers of 100 units, or "conv"."""
    if shape != "conv":
        sizes = pairwise([side * side, *[100] * int(shape)])
        hidden = [part for pair in sizes for part in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, 10))
    blocks = [
        part
        for pair in pairwise([1, 8, 16])
        for part in (nn.Conv2d(*pair, 3, 2, 1), nn.BatchNorm2d(pair[1]), nn.ReLU())
    ]
    head = nn.Linear(16 * (side // 4) ** 2, 50), nn.ReLU(), nn.Linear(50, 10)
    return nn.Sequential(*blocks, nn.Flatten(), *head)


def train(model: nn.Module, rows: Rows, epochs: int, rate: float = 3e-3) -> nn.Module:
    optimizer = torch.optim.Adam(model.train().parameters(), rate, weight_decay=1e-5, fused=True)
    x, y = rows
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).tensor_split(-(-len(x) // BATCH)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
    return model.eval()


def average(models: Sequence[nn.Module], task: Task) -> nn.Module:
    """Average the parameters place by place, weighing each client by its rows, as FedAvg does."""
    shares, states = (
        task.class_counts.sum(1) / len(task.pooled[1]),
        [m.state_dict() for m in models],
    )
    mean = copy.deepcopy(models[0])
    mean.load_state_dict(
        {k: sum(w * own[k] for w, own in zip(shares, states, strict=True)) for k in states[0]}
    )
    return mean
