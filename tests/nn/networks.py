"""Small networks of every supported layer, and copies of them with other orders and scales."""

import copy

import torch
from torch import nn
from torch.nn import functional


def dense(*widths, activation=nn.ReLU, bias=True):
    layers = []
    for before, after in zip(widths, widths[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(before, after, bias), activation()]
    return nn.Sequential(*layers[:-1])


class Convolutional(nn.Module):
    def __init__(self, first=6, second=8, hidden=10):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, first, 3, padding=1), nn.BatchNorm2d(first)
        self.deeper = nn.Conv2d(first, second, 3, bias=False)
        self.top = nn.ModuleDict({"a": nn.Linear(4 * second, hidden), "b": nn.Linear(hidden, 3)})
        self.drop = nn.Dropout()

    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.stem(x)).relu(), 2)
        x = functional.leaky_relu(self.deeper(x))
        x = self.drop(torch.relu(self.top["a"](x.view(x.size(0), -1))))
        return functional.log_softmax(self.top["b"](x), dim=1)


class Residual(nn.Module):
    def __init__(self, width=6, inner=7):
        super().__init__()
        self.stem = nn.Conv1d(2, width, 3)
        self.up, self.norm = nn.Conv1d(width, inner, 3, padding=1), nn.BatchNorm1d(inner)
        self.down, self.out = nn.Conv1d(inner, width, 1), nn.Linear(width, 2)

    def forward(self, x):
        x = self.stem(x).relu()
        x = (x + self.down(self.norm(self.up(x)).relu())).relu()
        return self.out(x.mean(2))


def sequence(*layers):
    return lambda: nn.Sequential(*copy.deepcopy(layers))


# Each is a maker, one input's shape and its groups of units: the layers that make them, the batch
# norm or PReLU on them, the layers that read them, and whether they may be rescaled.
CASES = {
    "relu": (
        lambda: dense(5, 9, 7, 3),
        (5,),
        [(["0"], None, ["2"], True), (["2"], None, ["4"], True)],
    ),
    "no-bias": (lambda: dense(5, 9, 3, bias=False), (5,), [(["0"], None, ["2"], True)]),
    **{
        curve.__name__: (
            lambda curve=curve: dense(5, 9, 3, activation=curve),
            (5,),
            [(["0"], None, ["2"], False)],
        )
        for curve in (nn.Tanh, nn.GELU, nn.Sigmoid, nn.SiLU, nn.ELU, nn.Softplus)
    },
    "prelu": (
        sequence(nn.Linear(5, 8), nn.PReLU(8), nn.Linear(8, 2)),
        (5,),
        [(["0"], "1", ["2"], True)],
    ),
    "batch-norm": (
        sequence(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)),
        (5,),
        [(["0"], "1", ["4"], True)],
    ),
    "norm-after": (
        sequence(nn.Linear(5, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Linear(8, 2)),
        (5,),
        [(["0"], "2", ["3"], True)],
    ),
    "conv3d": (
        sequence(nn.Conv3d(1, 5, 2), nn.ReLU(), nn.AvgPool3d(2), nn.Flatten(), nn.Linear(40, 2)),
        (1, 5, 5, 5),
        [(["0"], None, ["4"], True)],
    ),
    "conv2d": (
        Convolutional,
        (2, 8, 8),
        [
            (["stem"], "norm", ["deeper"], True),
            (["deeper"], None, ["top.a"], True),
            (["top.a"], None, ["top.b"], True),
        ],
    ),
    "residual": (
        Residual,
        (2, 12),
        [(["stem", "down"], None, ["up", "out"], True), (["up"], "norm", ["down"], True)],
    ),
}


@torch.no_grad()
def randomized(model):
    """Give every tensor values of its own, since batch norm starts with the same for all units."""
    for name, value in model.double().state_dict().items():
        if value.is_floating_point():
            value.copy_(torch.rand_like(value) + 0.5 if "var" in name else torch.randn_like(value))
            value.mul_(value[0].numel() ** -0.5 if value.ndim > 1 else 0.5)
    return model.eval()


@torch.no_grad()
def disguised(model, groups):
    """Return the same function in other weights, and each group's order."""
    twin, orders = copy.deepcopy(model), []
    for makers, through, readers, is_free in groups:
        width = len(twin.get_submodule(makers[0]).weight)
        orders.append(order := torch.randperm(width))
        scale = torch.randn(width).mul(is_free).exp().double()
        middle = through and twin.get_submodule(through)
        is_norm = hasattr(middle, "running_var")
        for value in (v for name in makers for v in twin.get_submodule(name).parameters()):
            moved = value[order].movedim(0, -1) * (1 if is_norm else scale)
            value.copy_(moved.movedim(-1, 0))
        for name, value in middle.state_dict().items() if middle else ():
            if value.ndim:
                value.copy_(value[order] * (scale if is_norm and "running" not in name else 1))
        for weight in (twin.get_submodule(name).weight for name in readers):
            by_unit = weight.view(len(weight), width, -1)
            by_unit.copy_(by_unit[:, order] / scale[:, None])
    return twin, orders


def trained(model, x, y, steps=150, loss=functional.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


def quadrants(count, held=range(4)):
    x = torch.randn(count, 2)
    y = (x > 0).long() @ torch.tensor([1, 2])
    kept = torch.isin(y, torch.tensor(held)) | (torch.rand(count) < 0.03)
    return x[kept], y[kept]
