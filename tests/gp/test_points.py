import pytest
import torch

from tests.gp import models as m
from tests.gp.models import assert_close, grid
from torch_spahm import Gaussian, fuse, gp
from torch_spahm.gp._maths import points as _points
from torch_spahm.gp._maths.metric import lengthscales
from torch_spahm.gp._models import open_model


def test_each_fused_atom_is_the_plain_average_of_its_copies(device):
    generator = torch.Generator().manual_seed(0)
    truth = 10 * torch.randn(6, 2, generator=generator, dtype=torch.float64)
    held = [[0, 1, 2], [3, 1, 0, 4], [5, 0]]
    atoms = [
        (truth[rows] + 0.1 * torch.randn(len(rows), 2, generator=generator)).to(device)
        for rows in held
    ]
    fusion = fuse(atoms, family=Gaussian(prior_variance=100.0, noise_variance=0.01))
    got = _points.member_means(fusion, atoms)
    assert sorted(fusion.counts.tolist()) == [1, 1, 1, 1, 2, 3]
    for row, mean in enumerate(got):
        copies = [own[at == row] for own, at in zip(atoms, fusion.assignments, strict=True)]
        assert_close(mean, torch.cat(copies).mean(0), 1e-12)


def greedy(covariances, weights, limit):
    """Try every next point, and condition on the chosen ones from scratch by a dense solve."""

    def variance_left(chosen):
        total = 0.0
        for k in covariances:
            explained = k[:, chosen] @ torch.linalg.solve(k[chosen][:, chosen], k[chosen])
            total += weights @ (k - explained).diagonal() / k.diagonal().mean()
        return total

    chosen = []
    for _ in range(limit):
        others = [i for i in range(len(weights)) if i not in chosen]
        chosen.append(min(others, key=lambda i: variance_left([*chosen, i])))
    return sorted(chosen)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_thinning_takes_the_point_that_removes_most_variance(batch, stride, device, monkeypatch):
    generator = torch.Generator().manual_seed(1)
    points = 12 * torch.rand(30, 1, generator=generator, dtype=torch.float64)
    counts = torch.randint(1, 20, (30,), generator=generator)
    kernel = m.rbf(batch=batch)
    if batch:
        kernel.base_kernel.lengthscale = torch.tensor([0.5, 1.5]).view(2, 1, 1)
        kernel.outputscale = torch.tensor([0.1, 50.0])
    covariances = kernel(points).to_dense().detach().reshape(-1, 30, 30)
    weights = counts.double() * (torch.arange(30) % stride == 0)
    prior = open_model(m.SVGP(grid(0, 1, 3), kernel=kernel, batch=batch).to(device)).prior()
    monkeypatch.setattr(_points, "_MOST_PROBES", 30 // stride)
    for limit in (1, 7):
        got = _points.most_informative(prior, points.to(device), counts.to(device), limit)
        assert got.tolist() == greedy(covariances, weights, limit)


def test_after_thinning_assignments_name_the_kept_points_or_none():
    models = [m.svgp(0, 3, 7), m.svgp(6, 9, 6)]
    family = Gaussian(prior_variance=100.0, noise_variance=1e-4)
    aggregator = gp.GPAggregator(max_inducing=5, family=family)
    request = aggregator.request("match", {})
    replies = [gp.GPClient(model).reply("match", request) for model in models]
    outcome = aggregator.aggregate("match", {}, replies)
    rows = torch.cat(list(outcome.assignments))
    own = torch.cat([gp.get_inducing_points(model) for model in models])
    assert sorted(rows.tolist()) == [-1] * 8 + list(range(5))
    assert (outcome.state["atoms"][rows[rows >= 0], :1] - own[rows >= 0]).abs().max() < 1


def test_points_are_copies_only_if_the_kernel_can_hardly_tell_them_apart():
    models = [m.train_exactly(m.SVGP(grid(0, 24, 5) + s), *m.rows(0, 24)) for s in (0, 0.01, 2)]
    fused = gp.fuse_models(models)
    assert torch.equal(fused.assignments[0], fused.assignments[1])
    assert sorted(fused.counts.tolist()) == [1] * 5 + [2] * 5


@pytest.mark.parametrize("count", [4, 12])
def test_num_inducing_may_be_fewer_or_more_than_the_match_finds(count):
    fused = gp.fuse_models([m.svgp(seed=0), m.svgp(seed=1)], num_inducing=count)
    assert len(fused.inducing_points.unique()) == count
    assert fused.counts.tolist() == [2] * min(count, 7) + [0] * (count - 7)


def test_lengthscales_are_read_off_any_kernel():
    kernel = m.kernels.ScaleKernel(m.kernels.RBFKernel(ard_num_dims=3)).double()
    kernel.base_kernel.lengthscale = torch.tensor([0.2, 1.5, 1e3])
    points = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).double()
    got = lengthscales(open_model(m.SVGP(points, kernel=kernel)).prior(), points)
    expected = torch.tensor([0.2, 1.5, 2 * points[:, 2].std(correction=0)])
    torch.testing.assert_close(got, expected, rtol=0.15, atol=0)
