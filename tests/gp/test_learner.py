import gpytorch
import numpy as np
import pytest
import torch

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import gp
from torch_spahm.errors import InputError
from torch_spahm.gp._learners.rbf import Parameters, bound_and_gradient


def test_the_bound_and_its_gradient_are_gpytorchs():
    random = np.random.default_rng(0)
    x, y, z = (torch.tensor(random.normal(size=size)) for size in ((40, 2), 40, (5, 2)))

    def positive():
        return gpytorch.constraints.Positive(torch.exp, torch.log)

    rbf = gpytorch.kernels.RBFKernel(ard_num_dims=2, lengthscale_constraint=positive())
    kernel = gpytorch.kernels.ScaleKernel(rbf, outputscale_constraint=positive())
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=positive())
    model = m.SGPR(x, y, z, kernel, likelihood=likelihood).double()
    rbf.lengthscale, kernel.outputscale, likelihood.noise = torch.tensor([0.7, 1.3]), 1.4, 0.3
    expected = 40 * gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(x), y)
    raw = [model.sparse.inducing_points, rbf.raw_lengthscale, kernel.raw_outputscale]
    raw += [likelihood.raw_noise, model.trend.raw_constant]
    at = Parameters(*(value.detach().squeeze().numpy() for value in raw))
    bound, gradient = bound_and_gradient(at, x.numpy(), y.numpy())
    assert bound == pytest.approx(expected.item(), rel=1e-6)
    for got, wanted in zip(gradient, torch.autograd.grad(expected, raw), strict=True):
        assert_close(torch.tensor(got), wanted.squeeze(), 1e-3)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_it_learns_in_any_units_and_conditions_on_every_row(unit):
    x, y = m.rows(0, 6, 600)
    model, test = gp.fit_sparse_gp(x * unit, y * unit, 10, max_rows=300), grid(0.1, 5.9, 20)
    got = moments(model(test * unit))
    assert_close(got[0] / unit, m.curve(test), 0.1)
    assert model.likelihood.noise.item() / unit**2 == pytest.approx(m.NOISE, rel=0.25)
    fresh = gp.SparseGP(torch.zeros(1, 1))
    gp.load_state_dict(fresh, model.state_dict())
    m.train_exactly(fresh, x * unit, y * unit, model.likelihood.noise.item())
    torch.testing.assert_close(moments(fresh(test * unit)), got, rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("error::torch_spahm.gp.PrivacyWarning")
@pytest.mark.parametrize("count", [1, 2, 12])
def test_it_is_seeded_and_sends_no_raw_row_even_with_few_rows(count):
    x, y = m.rows(0, 3, count)
    first, second = (gp.fit_sparse_gp(x, y, 50, seed=3, max_iterations=1) for _ in range(2))
    assert torch.equal(gp.get_inducing_points(first), gp.get_inducing_points(second))
    assert len(gp.fuse_models([first], data=[(x, y)]).inducing_points) == count


@pytest.mark.parametrize(
    ("x", "y", "count", "cause"),
    [
        ([0, 1], [1], 2, "y:"),
        ([0, np.nan], [1, 2], 2, "finite"),
        ([0], [1], 0, "num_inducing"),
        (np.ma.masked_less([-999, 1], 0), [1, 2], 2, "x:.*masked"),
    ],
)
def test_bad_input(x, y, count, cause):
    with pytest.raises(InputError, match=cause):
        gp.fit_sparse_gp(x, y, count)


def test_a_server_keeps_to_the_limits_that_the_learner_was_given():
    x = torch.linspace(0, 6, 120, dtype=torch.float64)[:, None]
    data = [(own, 10 * (3 * own[:, 0]).sin()) for own in (x[::2], x[1::2])]
    limits = {"min_lengthscales": [0.9], "max_outputscale": 2.0}
    models = [gp.fit_sparse_gp(*rows, 8, **limits) for rows in data]
    found = gp.fuse_models(models, mode="exact", data=data).hyperparameters
    assert 1.5 < found["covar_module.outputscale"] <= 2 + 1e-9
    assert found["covar_module.base_kernel.lengthscale"] >= 0.9 - 1e-9
