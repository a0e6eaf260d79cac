"""Networks that were trained apart: one round, sums, and many rounds."""

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from tests.nn.networks import dense, quadrants, trained
from torch_spahm import UnmatchedWarning, run_rounds
from torch_spahm.nn import FusedNetwork, NetworkAggregator, NetworkClient, fuse_models
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

HELD = [[0, 1], [1, 2], [2, 3], [3, 0], [0, 2], [1, 3]]


def accuracy(model, x, y):
    return float((model(x).argmax(1) == y).double().mean())


def test_the_fused_network_beats_every_client_within_its_budget():
    data, test = [quadrants(400, held) for held in HELD], quadrants(2000)
    models = [trained(dense(2, 14 + j, 20 - j, 4), *rows, 40) for j, rows in enumerate(data)]
    alone = fuse_models(models, [y.bincount(minlength=4) for _, y in data]).model
    refitted = fuse_models(models, data=data).model
    assert accuracy(alone, *test) > max(accuracy(model, *test) for model in models)
    assert cross_entropy(refitted(test[0]), test[1]) < cross_entropy(alone(test[0]), test[1])
    size, *sizes = (sum(p.numel() for p in own.parameters()) for own in (alone, *models))
    assert size <= sum(sizes) / 2


def test_one_round_of_sums_is_discriminant_analysis_of_the_pooled_rows():
    data = [quadrants(3000, held) for held in HELD[:3]]
    models = [trained(dense(2, 5, 4, activation=nn.Tanh), *rows, 5) for rows in data]
    fused = fuse_models(models, data=data, width=5, refinement_rounds=1).model.requires_grad_(False)
    x, y = map(torch.cat, zip(*data, strict=True))
    oracle = LinearDiscriminantAnalysis().fit(fused[:-1](x).double(), y).predict(fused[:-1](x))
    assert accuracy(fused, x, torch.tensor(oracle)) > 0.99


@pytest.mark.parametrize("bias", [True, False])
def test_sums_solve_least_squares_for_regression(bias):
    data = [(x := torch.randn(2000, 3) + j, x[:, :2].sin()) for j in range(2)]
    models = [trained(dense(3, 6, 2, bias=bias), *rows, 20, mse_loss) for rows in data]
    fused = fuse_models(models, data=data).model
    x, y = map(torch.cat, zip(*data, strict=True))
    h = nn.functional.pad(fused[:-1](x).detach().double(), (0, int(bias)), value=1)
    best = mse_loss(h @ torch.linalg.lstsq(h, y.double(), driver="gelsd").solution, y)
    assert mse_loss(fused(x), y).item() == pytest.approx(best.item(), rel=0.02)


def test_one_output_with_integer_labels_is_a_logit():
    def loss(logits, y):
        return binary_cross_entropy_with_logits(logits[:, 0], y.float())

    data = [(x := torch.randn(500, 2) + j / 2, (x.prod(1) > 0).long()) for j in range(-1, 2)]
    models = [trained(dense(2, 12, 1), *rows, 60, loss) for rows in data]
    x, y = map(torch.cat, zip(*data, strict=True))
    alone, refitted = fuse_models(models).model, fuse_models(models, data=data).model
    assert loss(refitted(x), y) < loss(alone(x), y) < 0.4


def test_training_rounds_keep_each_width_and_improve_in_flower_as_here():
    data, test, seen = [quadrants(400, held) for held in HELD[:4]], quadrants(2000), []

    def client(j, model):
        def train(own):
            seen.append((j, own[0].out_features))
            trained(own, *data[j], 8)

        return NetworkClient(model, *data[j], train=train)

    clients = [client(j, dense(2, 8 + j, 8, 4)) for j in range(4)]
    once, often = (
        FusedNetwork.from_arrays(run_rounds(NetworkAggregator(training_rounds=rounds), clients))
        for rounds in (0, 5)
    )
    assert set(seen) == {(j, 8 + j) for j in range(4)}
    assert accuracy(often.model, *test) > max(0.85, accuracy(once.model, *test))
    app = client_app(lambda context, shared: clients[context.node_config["partition-id"]])
    result = simulate(SPAHMStrategy(aggregator=NetworkAggregator(training_rounds=5)), app, 4)
    assert accuracy(FusedNetwork.from_arrays(result.arrays).model, *test) > 0.85


def test_a_fusion_that_loses_the_function_warns():
    models = [dense(30, 4, 3) for _ in range(8)]
    with pytest.warns(UnmatchedWarning, match="raise width"):
        fuse_models(models, width=4)
