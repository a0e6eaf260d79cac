import pytest
import torch
from gpytorch.kernels import InducingPointKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments, snapshot
from torch_spahm import gp

botorch = pytest.importorskip("botorch")
transforms = botorch.models.transforms

pytestmark = pytest.mark.filterwarnings("ignore:Using an .* transform")

X = 10 * grid(0.1, 5.9, 21)


def make(low, high, trained=True, **options):
    """A model whose inputs are in tens and targets in hundreds, with transforms of its own."""
    x, y = m.rows(low, high)
    options = {
        "input_transform": transforms.Normalize(1),
        "outcome_transform": transforms.Standardize(1),
    } | options
    model = botorch.models.SingleTaskVariationalGP(
        10 * x, 100 * y[:, None], inducing_points=grid(0, 1, 8), **options
    )
    if trained:
        model.model.covar_module.lengthscale = 0.8 / (high - low)
        model.likelihood.noise = 0.08
        m.train_exactly(model.model, model.model.train_inputs[0], model.model.train_targets, 0.08)
    return model.eval()


def predict(model, **options):
    return moments(model.posterior(X, **options))[..., 0]


def test_points_and_values_are_in_the_users_units():
    model = make(0, 3)
    points, before = gp.get_inducing_points(model), predict(model)
    assert_close(points, 10 * grid(0, 3, 8), 1.0)
    assert_close(gp.get_inducing_values(model), model.posterior(points).mean[:, 0], 1e-6)
    gp.set_inducing_points(model, torch.cat([points, 10 * grid(4, 6, 3)]))
    assert_close(predict(model), before, 1e-3)


def test_clients_with_different_transforms_fuse_save_and_train_on():
    model = make(0, 2.5)
    fused = gp.fuse_models([model, make(2.5, 6)])
    assert_close(fused.predict(X).mean, 100 * m.curve(X / 10), 25)
    fused.apply_to(model)
    expected = moments(fused.predict(X, observation_noise=True))
    fresh = make(0, 2.5, trained=False)
    gp.load_state_dict(fresh, model.state_dict())

    x, y = m.rows(0, 2.5)
    for holder in (model, fresh):
        holder.train()(10 * x)  # would learn the bounds again, were they not frozen
        assert_close(predict(holder, observation_noise=True), expected, 0.1)
        stored_x = holder.input_transform.untransform(holder.model.train_inputs[0])
        stored_y = holder.outcome_transform.untransform(holder.model.train_targets[:, None])[0]
        assert_close(stored_x, 10 * x, 1e-8)
        assert_close(stored_y[:, 0], 100 * y, 1e-8)


@pytest.mark.parametrize(
    ("name", "transform"),
    [("outcome_transform", transforms.Log), ("input_transform", lambda: transforms.Warp(1, [0]))],
)
def test_transforms_that_are_not_affine_are_refused(name, transform):
    model = make(0, 3, trained=False, **{name: transform()})
    before = snapshot(model)
    with pytest.raises(gp.UnsupportedModelError, match=type(transform()).__name__):
        gp.set_inducing_points(model, X)
    assert snapshot(model) == before


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mode", ["posterior", "exact"])
def test_a_single_task_gp_with_an_inducing_point_kernel(mode, training):
    def sgpr(low, high):
        (x, y), noise = m.rows(low, high), m.gaussian(0.08)
        kernel = InducingPointKernel(m.rbf(0.8 / (high - low)), grid(0, 1, 8), noise)
        options = {"covar_module": kernel, "input_transform": transforms.Normalize(1)}
        model = botorch.models.SingleTaskGP(10 * x, 100 * y[:, None], likelihood=noise, **options)
        return model.train(training)

    model = sgpr(0, 2.5)
    fused = gp.fuse_models([model, sgpr(2.5, 6)], mode=mode)
    assert_close(fused.predict(X).mean, 100 * m.curve(X / 10), 25)
    fused.apply_to(model)
    assert_close(predict(model), moments(fused.predict(X)), 0.01)
    assert_close(gp.get_inducing_values(model), fused.predict(fused.inducing_points).mean, 0.01)


def test_sample_paths_follow_the_fused_posterior():
    def lab(low, high):
        x, y = m.rows(low, high, 20)
        return botorch.models.SingleTaskGP(10 * x, 100 * y[:, None], covar_module=m.rbf(8.0))

    gp.fuse_models([model := lab(0, 2), lab(2, 6)]).apply_to(model)
    model.posterior(X)
    model = model.condition_on_observations(X[-1:], X.new_zeros(1, 1))
    torch.manual_seed(0)
    paths = botorch.sampling.pathwise.draw_matheron_paths(model, torch.Size([300]))(X)
    wanted = model.posterior(X).distribution
    assert_close((paths.mean(0) - wanted.mean) / wanted.stddev, 0 * wanted.mean, 0.3)
    assert_close(paths.std(0) / wanted.stddev, torch.ones_like(wanted.mean), 0.2)


@pytest.mark.parametrize("mode", ["posterior", "exact"])
def test_labs_of_known_noise_whose_levels_differ(mode):
    def lab(j):
        x, y = m.rows(0, 6, 30, seed=j)
        y = y[:, None] + j - 1.5
        return botorch.models.SingleTaskGP(x / 6, y, 0 * y + 0.01, covar_module=m.rbf(0.2))

    model, x = gp.fuse_models(map(lab, range(4)), mode=mode).to_botorch(), X / 60
    found, noisy = (model.posterior(x, observation_noise=each) for each in (False, True))
    assert ((found.mean - m.curve(6 * x)[:, None]).square() / found.variance).mean() < 2
    assert_close(noisy.variance - found.variance, torch.full_like(x, 1.25), 0.3)
    assert botorch.acquisition.qKnowledgeGradient(model, num_fantasies=2)(x[None, :3]).isfinite()


def test_a_noise_learned_on_top_of_the_known_one_counts_once():
    def lab(scale):
        x, y = m.rows(0, 6, 20)
        noise = FixedNoiseGaussianLikelihood(torch.full_like(y, 0.1), learn_additional_noise=True)
        return botorch.models.SingleTaskGP(x / 6, scale * y[:, None], likelihood=noise).eval()

    model, x = lab(1), X[:2] / 60
    before = model.likelihood.noise * model.outcome_transform.stdvs**2
    gp.fuse_models([model, lab(2)]).apply_to(model)
    assert_close(model.likelihood.noise * model.outcome_transform.stdvs**2, before, 1e-6)
    model.posterior(x)
    model = model.condition_on_observations(x, 0 * x, noise=0.1 + 0 * x)
    cached = moments(model.posterior(x))
    assert_close(moments(model.train().posterior(x)), cached, 1e-6)
