"""The traced structure must compute what the user's own `forward` does."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.nn.networks import dense, quadrants, randomized, trained
from torch_spahm import InputError, run_rounds
from torch_spahm.nn import FusedNetwork, NetworkAggregator, NetworkClient, fuse_models


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.c, self.b = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


def keeps_a_clone(m, x):
    h = m.a(x)
    return m.b(h.clone() + m.c(functional.relu(h, inplace=True)))


def adds_through_another_name(m, x):
    h = alias = m.a(x).relu()
    alias += m.c(h).relu()
    return m.b(h)


def changes_a_view(m, x):
    h = m.a(x)
    h.flatten(1).relu_()
    return m.b(h)


FORWARDS = {
    "clone": keeps_a_clone,
    "augmented": adds_through_another_name,
    "in-place-view": lambda m, x: m.b(m.a(x).flatten(1).relu_()),
    "last-view": lambda m, x: m.b(m.a(x).relu()).view(-1, 2),
    "width-as-a-number": lambda m, x: m.b(m.a(x).relu()) / m.b.in_features,
    "keywords": lambda m, x: m.b(torch.relu(input=m.a(torch.reshape(x, shape=(-1, 4))))),
}


@pytest.mark.parametrize("case", FORWARDS)
def test_at_full_width_it_is_the_ensemble_with_or_without_the_class(case, tmp_path):
    models, x = [Custom(FORWARDS[case]) for _ in range(2)], torch.randn(9, 4)
    fused = fuse_models(models, width=12)
    fused.save(tmp_path / "fused")
    for model in (fused.model, FusedNetwork.load(tmp_path / "fused").model):
        torch.testing.assert_close(model(x), (models[0](x) + models[1](x)) / 2, atol=1e-4, rtol=0)
    assert isinstance(fused.model, Custom) == (case != "width-as-a-number")


class Subclass(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Custom(changes_a_view), "relu_, which changes a view in place"),
        (lambda: Custom(lambda m, x: m.b(torch.add(h := m.a(x), m.c(h), alpha=2))), "'add'"),
        (lambda: nn.Sequential(Subclass(4, 5), dense(5, 6, 2)), "'0.weight'.*subclass"),
    ],
)
def test_what_would_be_misread_is_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        fuse_models([make(), make()])


@pytest.mark.parametrize(
    "prepare", [lambda x, n: x[:, n : n + 4], lambda x, n: n - x, lambda x, n: x * -n]
)
def test_clients_must_prepare_their_inputs_with_the_same_constants(prepare):
    def network(n):
        return Custom(lambda m, x: m.b(m.a(prepare(x, n)).relu()))

    fuse_models([network(1), network(1)], width=12)
    with pytest.raises(InputError, match="Client 1"):
        fuse_models([network(1), network(2)], width=12)


def test_training_rounds_leave_shared_and_frozen_layers_alone():
    model, seen = dense(2, 3, 5, 5, 4), []
    model[4].requires_grad_(False)

    def train(own):
        seen.append({name[0] for name, value in own.named_parameters() if value.requires_grad})
        trained(own, *quadrants(20), 1)

    client = NetworkClient(model, train=train, shared=["0"])
    run_rounds(NetworkAggregator(training_rounds=1), [client])
    assert seen == [{"2", "6"}] * 2


def test_behind_a_batch_norm_the_units_of_the_columns_do_not_matter():
    models = [randomized(nn.Sequential(nn.BatchNorm1d(3, 1e-12), dense(3, 8, 2))) for _ in range(3)]
    scale, shift = torch.tensor([[0.01, 1, 300], [5, -40, 2000]]).double()
    raw = copy.deepcopy(models)
    for norm, _ in raw:
        norm.running_mean.mul_(scale).add_(shift)
        norm.running_var.mul_(scale**2)
    x = torch.randn(50, 3).double()
    got, wanted = (fuse_models(own, width=20).model for own in (raw, models))
    torch.testing.assert_close(got(x * scale + shift), wanted(x), atol=1e-4, rtol=0)
