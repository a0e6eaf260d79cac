"""Modules as people write them, and columns as they come."""

import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn

from tests.nn.networks import dense, randomized, trained
from torch_spahm import InputError, UnmatchedWarning, run_rounds
from torch_spahm.nn import FusedNetwork, NetworkAggregator, NetworkClient, fuse_models


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x, mask=None, *, features=False, bend=None, **unused):
        h = self.a(x).relu() if bend is None else self.a(x).tanh()
        return h if features else self.b(h if mask is None else h * mask)

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        pass


class TwoFaced(Optional):
    def forward(self, x):
        return super().forward(x, bend=None if isinstance(x, torch.Tensor) else True)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def normed(inputs=4, **options):
    return nn.Sequential(
        nn.Linear(inputs, 16), nn.BatchNorm1d(16, **options), nn.ReLU(), nn.Linear(16, 3)
    )


def without_bias():
    if torch.__version__ < "2.13":
        pytest.skip("This torch's batch norm always has a bias.")
    return normed(bias=False)


@pytest.mark.parametrize(
    "make",
    [
        Optional,
        without_bias,
        lambda: nn.DataParallel(Optional()),
        lambda: nn.Sequential(torch.compile(nn.DataParallel(Optional()), backend="eager")),
    ],
)
def test_at_full_width_an_everyday_module_fuses_to_the_ensemble(make):
    models, x = [make().eval() for _ in range(2)], torch.randn(9, 4)
    fused = fuse_models(models, width=32 if make is without_bias else 16).model
    with torch.compiler.set_stance("force_eager"):
        wanted = (models[0](x) + models[1](x)) / 2
    torch.testing.assert_close(fused(x), wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("front", [nn.Identity(), nn.LayerNorm(4).requires_grad_(False)])
@pytest.mark.parametrize("x", [None, torch.eye(4)])
def test_a_module_that_runs_otherwise_than_it_traces_is_refused(front, x):
    with pytest.raises(InputError, match="other outputs than its traced steps"):
        NetworkClient(nn.Sequential(front, TwoFaced()), x)


@pytest.mark.parametrize("head", [nn.Linear, Adapted])
def test_adapters_are_named_with_the_way_to_merge_them(head):
    with pytest.raises(InputError, match=r"LoRA.*merge_and_unload"):
        NetworkClient(nn.Sequential(Adapted(4, 8), nn.ReLU(), head(8, 3)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtype_and_the_frozen_parameters_come_back(dtype, tmp_path):
    models, frozen = [normed().to(dtype).eval() for _ in range(2)], {"0.weight", "1.bias"}
    for model in models:
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)
    fused = fuse_models(models, data=[(torch.randn(30, 4), torch.arange(30) % 3)] * 2)
    fused.save(tmp_path / "fused")
    for model in (fused.model, FusedNetwork.load(tmp_path / "fused").model):
        assert {name for name, p in model.named_parameters() if not p.requires_grad} == frozen
        assert {p.dtype for p in model.parameters()} == {dtype}


def test_counts_are_used_from_the_clients_that_have_them():
    models, x = [randomized(dense(4, 5, 2)) for _ in range(3)], torch.randn(9, 4).double()
    clients = [
        NetworkClient(models[0], y=torch.zeros(32, dtype=torch.int64)),
        NetworkClient(models[1], class_counts=[0, 32]),
        NetworkClient(models[2]),
    ]
    fused = FusedNetwork.from_arrays(run_rounds(NetworkAggregator(15), clients)).model
    expert = torch.stack([models[j](x)[:, j] for j in range(2)], 1)
    wanted = (2**0.5 * expert + models[2](x)) / (1 + 2**0.5)
    torch.testing.assert_close(fused(x), wanted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("make", [lambda: dense(13, 16, 3), lambda: normed(13)])
def test_on_raw_wine_the_fused_network_is_as_good_as_its_clients(make):
    x, y = map(torch.tensor, load_wine(return_X_y=True))
    data = [(x[j::4].float(), y[j::4]) for j in range(4)]
    test = data.pop()
    models = [trained(make(), *rows, 200).eval() for rows in data]

    def accuracy(model):
        return float((model(test[0]).argmax(1) == test[1]).double().mean())

    alone, with_rows = fuse_models(models), fuse_models(models, data=data)
    assert (
        min(map(accuracy, (alone.model, with_rows.model))) > sum(map(accuracy, models)) / 3 - 0.03
    )
    assert with_rows.widths["0"] < 40
    assert (alone.widths["0"] == 48) == (len(models[0]) == 3)


def test_a_clients_rows_say_whether_its_units_may_be_merged_in_one_round():
    models, x = [dense(4, 8, 3) for _ in range(6)], torch.randn(50, 4)

    def fused(x, counts=(None,) * 6):
        clients = [NetworkClient(m, x, None, n) for m, n in zip(models, counts, strict=True)]
        return FusedNetwork.from_arrays(run_rounds(NetworkAggregator(), clients))

    assert fused(x).widths["0"] <= 24
    wanted = sum(model(x + 90) for model in models) / 6
    torch.testing.assert_close(fused(x + 90).model(x + 90), wanted, atol=1e-3, rtol=0)
    with pytest.warns(UnmatchedWarning, match="uneven classes"):
        fused(x + 90, 50 * torch.eye(3).repeat(2, 1))
