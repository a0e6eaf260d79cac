import copy
from pathlib import Path

import gpytorch
import pytest
import torch
from gpytorch import kernels, means, variational

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments, snapshot
from torch_spahm import gp
from torch_spahm.errors import FormatError, InputError

X = grid(0.1, 5.9, 31)
FILES = Path(__file__).parent / "files"


def halves(make, **options):
    """Two clients that each know half of the curve, with different counts and lengthscales."""
    return [
        make(0, 3, 8, seed=0, kernel=m.rbf(0.7), **options),
        make(3, 6, 7, seed=1, kernel=m.rbf(0.9), **options),
    ]


def error(prediction):
    return float((prediction.mean.detach().cpu() - m.curve(X)).abs().max())


@pytest.fixture(scope="module")
def fused():
    return gp.fuse_models(halves(m.sgpr))


@pytest.mark.parametrize("mode", ["posterior", "paper", "exact"])
def test_the_fused_gp_knows_both_halves(mode, device):
    models = [model.to(device) for model in halves(m.sgpr)]
    before = [snapshot(model) for model in models]
    fused = gp.fuse_models(models, mode=mode)
    assert error(fused.predict(X.to(device))) < 0.25 < error(models[0](X.to(device)))
    assert before == [snapshot(model) for model in models]


def test_posteriors_at_common_points_fuse_to_the_pooled_posterior():
    points, parts = grid(0, 6, 10), [m.rows(0, 4, seed=0), m.rows(2, 6, seed=1)]
    models = [m.SGPR(*parts[0], points), m.train_exactly(m.SVGP(points, m.UNWHITENED), *parts[1])]
    fused = gp.fuse_models(models, points=points, likelihoods=[None, m.gaussian()])
    pooled = m.train_exactly(m.SVGP(points), *map(torch.cat, zip(*parts, strict=True)))
    assert_close(fused.predict(X).mean, pooled(X).mean, 1e-4)
    assert_close(fused.predict(X).covariance_matrix, pooled(X).covariance_matrix, 1e-4)


def test_one_model_fuses_to_itself():
    model = m.svgp()
    assert_close(moments(gp.fuse_models([model]).predict(X)), moments(model(X)), 1e-3)


def test_the_order_of_the_models_does_not_matter():
    models = [*halves(m.svgp), m.svgp(2, 4, 5, seed=2)]
    forward, backward = (gp.fuse_models(order).predict(X) for order in (models, models[::-1]))
    assert_close(moments(forward), moments(backward), 1e-8)


@pytest.mark.filterwarnings("ignore:.*VariationalDistribution")
@pytest.mark.parametrize("distribution", [m.NATURAL, m.TRIL_NATURAL, m.MEAN_FIELD, m.DELTA])
@pytest.mark.parametrize("strategy", [m.WHITENED, m.UNWHITENED])
def test_each_strategy_and_distribution(strategy, distribution):
    models = halves(m.svgp, strategy=strategy, distribution=distribution)
    fused = gp.fuse_models(models)
    fused.apply_to(models[0])
    assert error(fused.predict(X)) < 0.3
    assert_close(moments(models[0](X)), moments(fused.predict(X)), 1e-3)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-4), (torch.float32, 2e-3)])
@pytest.mark.parametrize("make", [m.sgpr, m.svgp])
def test_a_model_takes_the_fused_posterior_and_keeps_it(fused, make, dtype, atol, device):
    model, x = make(kernel=m.rbf(2.0)).to(device, dtype), X.to(device, dtype)
    model(x)
    fused.apply_to(model)
    fresh = make().to(device, dtype)
    gp.load_state_dict(fresh, model.state_dict())
    expected = fused.predict(x)
    assert expected.mean.dtype == expected.variance.dtype == dtype
    for holder in (copy.deepcopy(model.train().eval()), model, fresh):
        assert_close(holder(x).mean, expected.mean, atol)
        assert_close(holder(x).covariance_matrix, expected.covariance_matrix, atol)


@pytest.mark.filterwarnings("ignore:The input matches")
def test_sgpr_holds_the_fused_posterior_until_training_changes_it(fused):
    model, (x, y) = m.sgpr(), m.rows(0, 3)
    fused.apply_to(model)
    noisy = fused.predict(x, observation_noise=True)
    assert_close(moments(model.likelihood(model(x))), moments(noisy), 1e-6)
    assert model(X.expand(2, -1, -1)).variance.shape == (2, len(X))
    gp.set_inducing_points(model, grid(0, 6, 14))
    assert error(model(X)) < 0.25

    optimiser = torch.optim.Adam(model.train().parameters(), lr=0.01)
    (-gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)).backward()
    optimiser.step()
    with pytest.warns(UserWarning, match="own rows again"):
        assert (model.eval()(x).mean - m.curve(x)).abs().max() < 0.25


def test_sgpr_notices_that_only_its_mean_has_been_trained(fused):
    model = m.sgpr()
    fused.apply_to(model)
    twin = copy.deepcopy(model)
    twin.trend.constant = 5.0
    with pytest.warns(UserWarning, match="own rows again"):
        got = twin(X)
    parts = twin.sparse.base_kernel, twin.trend, twin.likelihood
    expected = m.SGPR(*m.rows(0, 3), fused.inducing_points, *parts).eval()(X)
    assert_close(moments(got), moments(expected), 1e-8)
    assert_close(moments(model(X)), moments(fused.predict(X)), 1e-4)


@pytest.mark.parametrize(
    ("kernel", "mean"),
    [
        (lambda: kernels.ScaleKernel(kernels.MaternKernel(1.5)), means.ZeroMean),
        (lambda: kernels.RQKernel() + kernels.LinearKernel(), lambda: means.LinearMean(1)),
        (lambda: kernels.PeriodicKernel() * kernels.RBFKernel(active_dims=[0]), m.constant),
        (lambda: kernels.SpectralMixtureKernel(2) + kernels.PolynomialKernel(2), m.constant),
    ],
)
def test_gpytorchs_kernels_and_means_are_stored_without_a_template(kernel, mean, tmp_path):
    model = m.svgp(kernel=kernel().double(), mean=mean().double())
    gp.fuse_models([model]).save(tmp_path / "fused.safetensors")
    loaded = gp.FusedGP.load(tmp_path / "fused.safetensors")
    assert_close(moments(loaded.predict(X)), moments(model(X)), 2e-2)


class Stretched(m.SVGP):
    def __init__(self, points):
        super().__init__(points)
        self.stretch = torch.nn.Parameter(torch.tensor(1.2, dtype=torch.float64))

    def forward(self, x):
        return super().forward(x * self.stretch)


def test_a_custom_forward_is_respected_and_needs_a_template_to_load(tmp_path):
    models = [m.train_exactly(Stretched(grid(a, a + 3, 8)), *m.rows(a, a + 3)) for a in (0, 3)]
    fused = gp.fuse_models(models)
    fused.apply_to(models[0])
    assert error(models[0](X)) < 0.25
    fused.save(tmp_path / "fused")
    with pytest.raises(InputError, match="like="):
        gp.FusedGP.load(tmp_path / "fused")
    loaded = gp.FusedGP.load(tmp_path / "fused", like=Stretched(grid(0, 1, 2)))
    assert_close(moments(loaded.predict(X)), moments(models[0](X)), 1e-4)


@pytest.mark.parametrize("own_points", [False, True])
def test_independent_multitask_models(own_points):
    def make(low):
        x, y = m.rows(low, low + 3)
        points = grid(low, low + 3, 7)
        model = m.SVGP(
            torch.stack([points, points + 0.1]) if own_points else points,
            kernel=m.rbf(0.8 + low / 30, batch=(2,)),
            batch=(2,),
            wrap=lambda base: variational.IndependentMultitaskVariationalStrategy(base, 2),
        )
        return m.train_exactly(model, x, torch.stack([y, 4 - y])), (x, torch.stack([y, 4 - y], 1))

    models, data = zip(make(0), make(3), strict=True)
    likelihoods = [gpytorch.likelihoods.MultitaskGaussianLikelihood(2).double() for _ in models]
    for likelihood in likelihoods:
        likelihood.noise, likelihood.task_noises = 0.01, torch.tensor([0.02, 0.04])
    truth = torch.stack([m.curve(X), 4 - m.curve(X)], dim=1)
    for options in ({}, {"mode": "paper"}, {"mode": "exact", "refinement_rounds": 1}):
        fused = gp.fuse_models(models, likelihoods=likelihoods, data=data, **options)
        assert_close(fused.predict(X).mean, truth, 0.3)
    personal = gp.PersonalGP.fit(fused, *data[0], num_inducing=3).predict(X)
    assert_close(personal.mean, truth, 0.3)
    assert_close(personal.covariance_matrix.diagonal().view(-1, 2), personal.variance, 1e-8)
    fused.apply_to(models[0], likelihoods[0])
    expected = fused.predict(X, observation_noise=True)
    assert_close(moments(likelihoods[0](models[0](X))), moments(expected), 1e-3)


def test_max_inducing_keeps_the_points_that_cover_the_inputs():
    crowded = [m.svgp(0, 1 + seed / 9, 12, seed=seed) for seed in range(3)]
    fused = gp.fuse_models([*crowded, m.svgp(1, 6, 11)], max_inducing=10)
    assert fused.inducing_points.shape == (10, 1)
    assert error(fused.predict(X)) < 0.35


def test_predictions_are_full_distributions(fused):
    x = X[:5].clone().requires_grad_()
    prediction = fused.predict(x, observation_noise=True)
    dense = torch.distributions.MultivariateNormal(prediction.mean, prediction.covariance_matrix)
    assert_close(prediction.log_prob(m.curve(x)), dense.log_prob(m.curve(x)), 1e-8)
    assert_close(prediction.variance - fused.predict(x).variance, torch.full((5,), m.NOISE), 1e-8)
    assert prediction.rsample(torch.Size([3])).shape == (3, 5)
    assert torch.autograd.grad(prediction.variance.sum(), x)[0].abs().sum() > 0


def test_a_version_1_file_still_loads():
    loaded = gp.FusedGP.load(FILES / "fused-gp-v1.safetensors")
    assert error(loaded.predict(X, observation_noise=True)) < 0.25


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "cut").write_bytes((FILES / "fused-gp-v1.safetensors").read_bytes()[:-9])
    with pytest.raises(FormatError, match="damaged"):
        gp.FusedGP.load(tmp_path / "cut")


def narrow():
    bounds = gpytorch.constraints.Interval(2.0, 3.0)
    return kernels.ScaleKernel(kernels.RBFKernel(lengthscale_constraint=bounds))


@pytest.mark.parametrize(("kernel", "cause"), [(kernels.MaternKernel, "Matern"), (narrow, "Widen")])
def test_a_model_that_cannot_take_the_fused_prior_is_left_alone(fused, kernel, cause):
    model = m.svgp(kernel=kernel())
    before = snapshot(model)
    with pytest.raises(InputError, match=cause):
        fused.apply_to(model)
    assert snapshot(model) == before


def diverged():
    model = m.svgp()
    model.similarity.raw_outputscale.data.fill_(torch.nan)
    return model


def mixed():
    return m.SVGP(
        grid(0, 3, 4), batch=(2,), wrap=lambda s: variational.LMCVariationalStrategy(s, 3, 2)
    )


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (lambda: m.svgp(kernel=kernels.MaternKernel()), {}, "MaternKernel"),
        (lambda: m.SVGP(grid(0, 3, 4)), {}, "trained model"),
        (diverged, {}, "finite"),
        (mixed, {}, "LMC"),
        (lambda: "model", {}, "got str"),
        (m.svgp, {"mode": "exact"}, "Gaussian likelihood"),
        (m.svgp, {"mode": "exact", "likelihoods": [None, m.gaussian()]}, "pass x and y"),
    ],
)
def test_errors_name_the_client_and_the_cause(make, options, cause):
    with pytest.raises(InputError, match=f"Client 1: .*{cause}"):
        gp.fuse_models([m.sgpr(), make()], **options)


def test_models_without_a_known_noise_fuse_but_predict_only_the_latent_function():
    fused = gp.fuse_models(halves(m.svgp))
    assert error(fused.predict(X)) < 0.25
    with pytest.raises(InputError, match="likelihoods="):
        fused.predict(X, observation_noise=True)


def test_sending_raw_rows_as_inducing_points_warns():
    x, y = m.rows(0, 3)
    model = m.SGPR(x, y, torch.cat([x[:3].float().double(), grid(-1, 4, 2)]))
    with pytest.warns(gp.PrivacyWarning, match="3 of this model's 5"):
        gp.fuse_models([model])


def test_fusing_works_in_inference_mode(fused):
    models = halves(m.sgpr)
    with torch.inference_mode():
        got = gp.fuse_models(models)
    assert_close(moments(got.predict(X)), moments(fused.predict(X)), 1e-10)
