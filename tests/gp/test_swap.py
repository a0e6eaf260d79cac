import copy

import gpytorch
import pytest
import torch
from gpytorch import variational

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments, snapshot
from torch_spahm import gp
from torch_spahm.errors import InputError

X = grid(0.05, 2.95, 23)
STRATEGIES = [m.WHITENED, m.UNWHITENED]
FULL = [m.CHOLESKY, m.NATURAL, m.TRIL_NATURAL]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("distribution", FULL)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_variational_model_keeps_what_it_knew(strategy, distribution, dtype, device):
    model = m.svgp(strategy=strategy, distribution=distribution).to(device, dtype)
    x = X.to(device, dtype)
    before = moments(model(x))
    gp.set_inducing_points(model, grid(-0.2, 3.2, 11))
    assert type(model.variational_strategy._variational_distribution) is distribution
    assert {(p.dtype, p.device.type) for p in model.parameters()} == {(dtype, device.type)}
    assert_close(moments(model(x)), before, 4e-3)


@pytest.mark.parametrize("distribution", [m.MEAN_FIELD, m.DELTA])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_distributions_too_small_for_the_covariance_are_widened(strategy, distribution):
    model = m.svgp(strategy=strategy, distribution=distribution)
    before = moments(model(X))
    with pytest.warns(UserWarning, match=distribution.__name__):
        gp.set_inducing_points(model, grid(-0.2, 3.2, 13))
    assert_close(moments(model(X)), before, 2e-3)
    fresh = m.SVGP(grid(0, 3, 7), strategy, distribution).eval()
    gp.load_state_dict(fresh, model.state_dict())
    assert_close(moments(fresh(X)), moments(model(X)), 1e-12)


def test_reordering_adding_and_repeating_points_loses_nothing():
    model = m.svgp(count=20)
    before, old = moments(model(X)), gp.get_inducing_points(model)
    gp.set_inducing_points(model, torch.cat([old.flip(0), grid(4, 5, 3), old[:2]]))
    assert_close(moments(model(X)), before, 1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("training", [True, False])
def test_values_are_function_values_in_either_mode(strategy, training):
    model = m.svgp(strategy=strategy)
    expected = model(grid(0, 3, 7)).mean
    before = snapshot(model.train(training))
    assert_close(gp.get_inducing_values(model), expected, 1e-4)
    assert snapshot(model) == before


def test_a_swap_in_train_mode_keeps_the_whole_covariance_and_the_mode():
    model = m.svgp()
    before = model(X).covariance_matrix
    gp.set_inducing_points(model.train(), grid(-0.2, 3.2, 13))
    assert all(module.training for module in model.modules())
    assert_close(model.eval()(X).covariance_matrix, before, 1e-3)


def test_fixed_points_stay_a_buffer_and_frozen_ones_frozen():
    fixed, frozen = m.svgp(learn=False), m.svgp()
    frozen.variational_strategy.inducing_points.requires_grad_(False)
    for model in (fixed, frozen):
        gp.set_inducing_points(model, grid(0, 3, 9).numpy())
    assert "variational_strategy.inducing_points" in dict(fixed.named_buffers())
    assert not frozen.variational_strategy.inducing_points.requires_grad


def test_an_untrained_model_stays_at_its_prior_and_draws_no_random_numbers():
    model = m.SVGP(grid(0, 3, 7)).eval()
    random_state = torch.get_rng_state()
    gp.set_inducing_points(model, grid(0, 3, 4))
    assert_close(moments(model(X)), moments(model.forward(X)), 1e-5)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("count", [7, 9])
def test_sgpr_predicts_as_if_built_with_the_new_points(count, device):
    model, x, points = m.sgpr().to(device), X.to(device), grid(0.3, 3.4, count)
    model(x)  # fills the caches
    gp.set_inducing_points(model, points)
    expected = m.SGPR(*m.rows(0, 3), points).to(device).eval()
    assert_close(moments(model(x)), moments(expected(x)), 1e-10)


def test_sgpr_values_are_titsias_not_the_diagonal_corrections():
    model, points = m.sgpr(count=3), grid(0, 3, 3)
    values = gp.get_inducing_values(model)
    with gpytorch.settings.sgpr_diagonal_correction(False):
        assert_close(values, m.sgpr(count=3)(points).mean, 1e-8)
    assert (values - model(points).mean).abs().max() > 1e-2


def test_sgpr_with_a_noise_for_each_row():
    x, y = m.rows(0, 3)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0.01 + x[:, 0] / 5)
    model = m.SGPR(x, y, grid(0, 3, 5), likelihood=likelihood).eval()
    with gpytorch.settings.sgpr_diagonal_correction(False):
        assert_close(gp.get_inducing_values(model), model(grid(0, 3, 5)).mean, 1e-7)


def test_training_after_a_swap_never_rewrites_the_rows():
    x, y = m.rows(0, 3)
    original = x.clone()
    model = m.SGPR(x, y, x[:4])
    gp.set_inducing_points(model, x[:5])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    (-gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)).backward()
    optimiser.step()
    assert torch.equal(x, original)
    assert not torch.equal(gp.get_inducing_points(model), x[:5])


def test_a_deep_copied_sgpr_is_tied_to_its_own_likelihood_again():
    model = copy.deepcopy(m.sgpr())
    assert model.sparse.likelihood is not model.likelihood
    gp.set_inducing_points(model, grid(0, 3, 8))
    assert model.sparse.likelihood is model.likelihood
    assert_close(moments(model(X)), moments(m.sgpr(count=8)(X)), 1e-10)


def test_only_a_new_optimiser_moves_the_new_points():
    model, (x, y) = m.svgp().train(), m.rows(0, 3)
    old = torch.optim.Adam(model.parameters(), lr=1e-3)
    gp.set_inducing_points(model, grid(0, 3, 5))
    bound = gpytorch.mlls.VariationalELBO(m.gaussian(), model, len(x))
    (-bound(model(x), y)).backward()
    old.step()
    assert torch.equal(gp.get_inducing_points(model), grid(0, 3, 5))
    torch.optim.Adam(model.parameters(), lr=1e-3).step()
    assert not torch.equal(gp.get_inducing_points(model), grid(0, 3, 5))


@pytest.mark.parametrize("make", [m.sgpr, m.svgp])
def test_a_state_dict_of_another_size_loads_through_the_helper(make):
    model, fresh = make(), make()
    gp.set_inducing_points(model, grid(0.4, 2, 4))
    with pytest.raises(RuntimeError, match="size mismatch"):
        make().load_state_dict(model.state_dict())
    fresh(X)
    gp.load_state_dict(fresh, model.state_dict())
    assert_close(moments(fresh(X)), moments(model(X)), 1e-12)


def test_float32_gets_the_jitter_that_crowded_points_need_and_saves_it():
    def make():
        kernel = m.rbf()
        kernel.outputscale = 900.0
        return m.svgp(kernel=kernel).float()

    model, fresh, x = make(), make(), X.float()
    before = model(x).mean
    gp.set_inducing_points(model, grid(-1, 4, 200))
    assert model.variational_strategy.jitter_val > 1e-4
    assert_close(model(x).mean, before, 2e-2)
    gp.load_state_dict(fresh, model.state_dict())
    assert_close(moments(fresh(x)), moments(model(x)), 1e-6)


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_a_swapped_model_predicts_the_same_in_another_dtype(dtypes):
    first, second = dtypes
    model, fresh = m.svgp().to(first), m.svgp().to(second)
    gp.set_inducing_points(model, grid(-1, 4, 12))
    expected = moments(model(X.to(first)))
    gp.load_state_dict(fresh, model.state_dict())
    for holder in (fresh, model.to(second).train().eval()):
        assert_close(moments(holder(X.to(second))), expected, 3e-4)


@pytest.mark.filterwarnings("ignore:.*VariationalDistribution")
@pytest.mark.parametrize("jitter", [None, 1e-3])
@pytest.mark.parametrize("distribution", [m.CHOLESKY, m.MEAN_FIELD, m.DELTA])
def test_a_checkpoint_from_before_a_swap_loads_again(distribution, jitter):
    model, x = m.svgp(distribution=distribution).float(), X.float()
    model.variational_strategy.jitter_val = jitter
    model.similarity.outputscale = 900.0  # so that the swap must raise the jitter
    checkpoint, before = copy.deepcopy(model.state_dict()), moments(model(x))
    gp.set_inducing_points(model, grid(-1, 4, 100))
    assert model.variational_strategy.jitter_val > 1e-3
    gp.load_state_dict(model, checkpoint)
    assert type(model.variational_strategy._variational_distribution) is distribution
    assert torch.equal(moments(model(x)), before)


def test_named_parameters_are_not_mistaken_for_a_state_dict():
    parameters, fresh = dict(m.svgp().named_parameters()), m.SVGP(grid(0, 3, 7))
    before = snapshot(fresh)
    with pytest.raises(InputError, match="not named_parameters"):
        gp.load_state_dict(fresh, parameters)
    assert snapshot(fresh) == before
    with pytest.warns(gpytorch.utils.warnings.OldVersionWarning):
        fresh.load_state_dict(parameters, strict=False)
    with pytest.raises(gp.UnsupportedModelError, match="second time"):
        gp.set_inducing_points(fresh, grid(0, 3, 9))


@pytest.mark.parametrize("own_points", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_multitask_models(own_points, mixed):
    def wrap(strategy):
        if mixed:
            return variational.LMCVariationalStrategy(strategy, num_tasks=3, num_latents=2)
        return variational.IndependentMultitaskVariationalStrategy(strategy, num_tasks=2)

    x, y = m.rows(0, 3)
    points = torch.stack([grid(0, 3, 7), grid(0.1, 2.9, 7)]) if own_points else grid(0, 3, 7)
    model = m.train_exactly(m.SVGP(points, batch=(2,), wrap=wrap), x, torch.stack([y, -y]))
    before = moments(model(X))
    gp.set_inducing_points(model, grid(-0.2, 3.2, 14))
    assert gp.get_inducing_points(model).shape == (*points.shape[:-2], 14, 1)
    assert_close(moments(model(X)), before, 1e-2)


class Warped(m.SGPR):
    def forward(self, x):
        return super().forward(x.tanh())


def nested():
    model = m.sgpr()
    model.sparse = gpytorch.kernels.ScaleKernel(model.sparse)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (m.dense, "no inducing points"),
        (nested, "outermost"),
        (lambda: Warped(*m.rows(0, 3), grid(0, 1, 4)), "feature extractor"),
        (lambda: m.SVGP(grid(0, 3, 5), variational.CiqVariationalStrategy), "CiqVariational"),
        (lambda: m.SVGP(grid(0, 3, 5), variational.BatchDecoupledVariationalStrategy), "Decoupled"),
        (lambda: m.SVGP(grid(0, 3, 5), batch=(2, 3)), "one batch dimension"),
        (lambda: torch.nn.Sequential(m.svgp()), "pass that layer"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_left_alone(make, cause):
    model = make()
    before = snapshot(model)
    with pytest.raises(gp.UnsupportedModelError, match=cause):
        gp.set_inducing_points(model, grid(0, 3, 9))
    assert snapshot(model) == before


def test_a_swap_that_would_predict_wrongly_is_undone():
    class Crowded(m.SVGP):
        def forward(self, x):  # not a valid prior: it depends on how many inputs there are
            return super().forward(x) + float(len(x) > 60)

    model = m.train_exactly(Crowded(grid(0, 3, 7)), *m.rows(0, 3, 20)).float()
    before, predictions = snapshot(model), moments(model(X.float()))
    with pytest.raises(gp.UnsupportedModelError, match=r"model\.double"):
        gp.set_inducing_points(model, grid(0, 12, 30))
    assert snapshot(model) == before
    assert torch.equal(moments(model(X.float())), predictions)


@pytest.mark.parametrize(
    "points", [torch.zeros(4, 2), torch.zeros(0, 1), [[float("nan")]], "far", [[1.0], [1.0, 2.0]]]
)
def test_bad_points_are_refused(points):
    with pytest.raises(InputError, match="points: expected"):
        gp.set_inducing_points(m.svgp(), points)
