"""Copies of one network must fuse into that network."""

import copy

import pytest
import torch

from tests.nn.networks import CASES, Convolutional, Residual, dense, disguised, randomized
from torch_spahm import run_rounds
from torch_spahm.nn import FusedNetwork, NetworkAggregator, NetworkClient, fuse_models


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_permuted_and_rescaled_copies_give_the_function_and_the_widths_back(case, copies):
    make, shape, groups = CASES[case]
    model, x = randomized(make()), torch.randn(50, *shape).double()
    twins, orders = zip(*(disguised(model, groups) for _ in range(copies)), strict=True)
    torch.testing.assert_close(twins[0](x), model(x))
    before = copy.deepcopy(model.state_dict())

    fused = fuse_models([model, *twins], input_shape=shape)
    assert type(fused.model) is type(model)
    assert {k: v.shape for k, v in fused.model.state_dict().items()} == {
        k: v.shape for k, v in before.items()
    }
    torch.testing.assert_close(fused.model(x), model(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    own = fused.assignments[0].split(list(fused.widths.values()))
    wanted = torch.cat([rows[order] for rows, order in zip(own, orders[0], strict=True)])
    assert fused.assignments[1].tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("makers", "shape"),
    [
        ([lambda: dense(4, 5, 6, 2), lambda: dense(4, 8, 3, 2)], (4,)),
        ([Residual, lambda: Residual(4, 3)], (2, 12)),
    ],
)
def test_at_full_width_it_is_the_ensemble(makers, shape):
    models, x = [randomized(make()) for make in makers], torch.randn(50, *shape).double()
    widths = zip(
        *(fuse_models([m], input_shape=shape).widths.values() for m in models), strict=True
    )
    fused = fuse_models(models, [9, 1], width=[*map(sum, widths)], input_shape=shape)
    wanted = 0.75 * models[0](x) + 0.25 * models[1](x)
    torch.testing.assert_close(fused.model(x), wanted, rtol=1e-4, atol=1e-4)


def test_dead_units_are_dropped_and_do_not_disturb_the_rest():
    model, x = randomized(dense(5, 8, 3)), torch.randn(50, 5).double()
    padded = randomized(dense(5, 10, 3))
    other = randomized(dense(5, 10, 3))
    with torch.no_grad():
        for own in (padded, other):
            own[0].weight[:8], own[0].bias[:8] = model[0].weight, model[0].bias
            own[2].weight[:, :8], own[2].bias[:] = model[2].weight, model[2].bias
            own[2].weight[:, 8:] = 0
    fused = fuse_models([model, padded, other])
    torch.testing.assert_close(fused.model(x), model(x), rtol=1e-3, atol=1e-3)
    assert fused.widths == {"0": 10}
    assert (fused.assignments[1][8:] == -1).all()


def test_a_slice_of_copies_is_the_client_itself():
    make, shape, groups = CASES["conv2d"]
    model, x = randomized(make()), torch.randn(20, *shape).double()
    twin, orders = disguised(model, groups)
    clients = [NetworkClient(own, x) for own in (model, twin)]
    result = run_rounds(NetworkAggregator(), clients)
    first, second = ({**result, "assignment": own} for own in result.assignments)
    assert clients[1].units(second)["top.a"].equal(clients[0].units(first)["top.a"][orders[2]])
    sliced = clients[1].slice(second)
    torch.testing.assert_close(sliced(x), model(x), rtol=1e-4, atol=1e-4)
    cosines = torch.cosine_similarity(sliced.stem.weight.flatten(1), twin.stem.weight.flatten(1))
    assert cosines.abs().min() > 0.999


def test_the_result_trains_saves_and_loads_with_or_without_its_class(tmp_path):
    models = [randomized(Convolutional(*widths)).float() for widths in [(6, 8, 10), (4, 9, 5)]]
    x = torch.randn(9, 2, 8, 8)
    fused = fuse_models(models, width={"stem": 10, "deeper": 17, "top.a": 14})
    assert fused.widths == {"stem": 10, "deeper": 17, "top.a": 14}
    fused.save(tmp_path / "fused")
    torch.save(fused.model, tmp_path / "whole")
    rebuilt = Convolutional(10, 17, 14).eval()
    rebuilt.load_state_dict(fused.model.state_dict())
    for again in (
        rebuilt,
        FusedNetwork.load(tmp_path / "fused").model,
        FusedNetwork.load(tmp_path / "fused", like=Convolutional()).model,
        torch.load(tmp_path / "whole", weights_only=False),
    ):
        torch.testing.assert_close(again(x), fused.model(x))
    fused.model.train()(x)[:, 0].sum().backward()
    assert all(parameter.grad is not None for parameter in fused.model.parameters())


def test_it_runs_on_each_device(device):
    make, shape, groups = CASES["relu"]
    model, x = randomized(make()), torch.randn(5, *shape).double()
    result = run_rounds(
        NetworkAggregator(device=device),
        [*map(NetworkClient, [model, disguised(model, groups)[0]])],
    )
    fused = FusedNetwork.from_arrays({name: value.cpu() for name, value in result.items()})
    torch.testing.assert_close(fused.model(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", ["relu", "prelu", "norm-after", "conv2d", "residual"])
def test_rounds_in_which_nothing_is_learned_lose_nothing(case):
    make, shape, _ = CASES[case]
    x = torch.randn(20, *shape).double()
    clients = [NetworkClient(randomized(make()), x, train=lambda _: None) for _ in range(3)]
    once, often = (
        FusedNetwork.from_arrays(run_rounds(NetworkAggregator(training_rounds=rounds), clients))
        for rounds in (0, 2)
    )
    assert often.widths == once.widths
    torch.testing.assert_close(often.model(x), once.model(x), rtol=1e-4, atol=1e-4)
