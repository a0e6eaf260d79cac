"""What cannot be fused is named, and what is shared must be the same."""

import copy

import pytest
import torch
from torch import nn

from tests.nn.networks import dense
from torch_spahm import InputError, run_rounds
from torch_spahm.nn import FusedNetwork, NetworkAggregator, NetworkClient, fuse_models


class Custom(nn.Module):
    def __init__(self, forward, middle=None):
        super().__init__()
        self.a, self.middle, self.b, self.steps = nn.Linear(4, 6), middle, nn.Linear(6, 2), forward

    def forward(self, x):
        return self.steps(self, x)


def between(middle):
    return Custom(lambda m, x: m.b(m.middle(m.a(x))), middle)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (between(nn.LayerNorm(6)), "'middle' .LayerNorm"),
        (between(nn.Softmax(1)), "softmax between two layers"),
        (between(nn.TransformerEncoderLayer(6, 2, 8)), "TransformerEncoderLayer"),
        (between(nn.MaxPool1d(1)), "max_pool1d"),
        (Custom(lambda m, x: m.b(m.a(x).flip(1))), "flip"),
        (Custom(lambda m, x: m.b(m.a(x) * m.a(x))), "mul"),
        (Custom(lambda m, x: m.b(m.a(x) if x.sum() > 0 else -m.a(x))), "cannot trace"),
        (Custom(lambda m, x: (m.b(h := m.a(x)), h)), "way round"),
        (Custom(lambda m, x: m.b(m.middle(m.middle(m.a(x)))), nn.Linear(6, 6)), "more than once"),
        (nn.Sequential(nn.Conv1d(2, 4, 1, groups=2), nn.Conv1d(4, 1, 1)), "groups"),
        (nn.Sequential(nn.Embedding(9, 4), dense(4, 5, 2)), r"shared=\['0'\]"),
        (nn.Sequential(nn.Linear(4, 2)), "hidden layer"),
        (dense(4, 5, 2).state_dict(), "torch.nn.Module"),
    ],
)
def test_the_error_names_what_cannot_be_fused(model, cause):
    with pytest.raises(InputError, match=f"Client 0.*{cause}"):
        fuse_models([model, copy.deepcopy(model)])


@pytest.mark.parametrize(
    "other", [dense(4, 5, 2, activation=nn.Tanh), dense(3, 5, 2), dense(4, 5, 3), dense(4, 5, 5, 2)]
)
def test_another_structure_is_refused(other):
    with pytest.raises(InputError, match="Client 1: expected"):
        fuse_models([dense(4, 6, 2), other])


@pytest.mark.parametrize("frozen", [True, False])
def test_a_shared_backbone_is_kept_and_must_be_the_same(frozen, tmp_path):
    backbone = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten())
    backbone.requires_grad_(not frozen)
    models = [nn.Sequential(copy.deepcopy(backbone), dense(12, 5, 2)).eval() for _ in range(2)]
    options, x = {"width": 10, "shared": [] if frozen else ["0"]}, torch.randn(7, 3, 4)
    fused = fuse_models(models, **options)
    torch.testing.assert_close(fused.model(x), (models[0](x) + models[1](x)) / 2, atol=1e-4, rtol=0)
    fused.save(tmp_path / "fused")
    with pytest.raises(InputError, match="like="):
        _ = FusedNetwork.load(tmp_path / "fused").model
    next(models[1].parameters()).data += 0.1
    with pytest.raises(InputError, match="Client 1"):
        fuse_models(models, **options)


X, Y = torch.arange(24.0).view(6, 4), torch.arange(6) % 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"width": 3}, "expected 5 to 10 for '0'"),
        ({"width": [5, 5]}, "one for each of the layers"),
        ({"width": {"hidden": 5}}, "one for each of the layers"),
        ({"class_counts": [[1, 2, 3]] * 2}, "minlength=2"),
        ({"class_counts": [[1, 2]]}, "one for each of 2"),
        ({"data": [(X, Y), (X, Y + 1)]}, "Client 1: y: expected one label from 0 to 1"),
        ({"data": [(X, Y), (X[:, :3], Y)]}, "Client 1: x: the network cannot read"),
        ({"data": [(X, Y), (X.log(), Y)]}, r"Client 1: x.*\[0, 0\]"),
        ({"data": [(X, Y.float())] * 2}, "labels as integers"),
        ({"data": [X, X]}, "a pair"),
        ({"refinement_rounds": 1}, "needs rows"),
    ],
)
def test_a_bad_argument_is_named(options, cause):
    with pytest.raises(InputError, match=cause):
        fuse_models([dense(4, 5, 2), dense(4, 5, 2)], **options)


def test_sums_do_not_refit_through_a_curve():
    models = [nn.Sequential(dense(4, 5, 1), nn.Tanh()) for _ in range(2)]
    with pytest.raises(InputError, match="ends in tanh"):
        fuse_models(models, data=[(X, X[:, 0] / 30)] * 2)


def test_a_last_layer_too_wide_to_refit_is_refused_before_any_training():
    wide = torch.nn.Sequential(torch.nn.Linear(1, 8193), torch.nn.ReLU(), torch.nn.Linear(8193, 1))
    clients = [
        NetworkClient(wide, torch.ones(9, 1), y, train=pytest.fail) for y in torch.randn(2, 9)
    ]
    with pytest.raises(InputError, match="8193 inputs, and sums can refit at most 8192"):
        run_rounds(NetworkAggregator(refinement_rounds=1), clients)
