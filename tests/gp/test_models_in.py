"""Exact GPs, priors on hyperparameters, and sites that disagree."""

import math

import gpytorch
import pytest
import torch
from gpytorch import kernels, priors

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import gp

X = grid(0.2, 5.8, 30)


def federate(models, mode="posterior", **options):
    result = gp.run_rounds(gp.GPAggregator(mode, **options), [*map(gp.GPClient, models)])
    return gp.FusedGP.from_arrays(result)


def test_exact_gps_of_one_prior_fuse_to_the_exact_gp_on_all_the_rows():
    parts = [m.rows(0, 3, 12), m.rows(3, 6, 12, seed=1)]
    with pytest.warns(gp.PrivacyWarning):
        fused = gp.fuse_models([m.Dense(*rows) for rows in parts])
    pooled = m.Dense(*map(torch.cat, zip(*parts, strict=True))).eval()
    assert_close(moments(fused.predict(X)), moments(pooled(X)), 1e-2)


@pytest.mark.parametrize("mode", ["paper", "posterior", "exact", "personal", "refine", "fine"])
def test_an_exact_gp_joins_every_mode_and_shows_no_row(mode):
    models = [m.dense(0, 3), m.dense(3, 6, seed=1)]
    fused = federate(models, mode, refinement_rounds=2 * (mode not in ("paper", "posterior")))
    rows = torch.cat([model.train_inputs[0] for model in models])
    assert torch.cdist(fused.inducing_points, rows).min() > 1e-6
    assert_close(fused.predict(X).mean, m.curve(X), 0.3)
    fused.apply_to(models[0])
    assert_close(moments(models[0](X)), moments(fused.predict(X)), 1e-5)


def test_an_exact_gp_with_a_network_in_its_forward_takes_the_fused_posterior():
    class Warped(m.Dense):
        def forward(self, x):
            return super().forward(x + 0.1 * x.square())

    models = [Warped(*m.rows(3 * j, 3 * j + 3, seed=j)).eval() for j in range(2)]
    with pytest.warns(gp.PrivacyWarning):
        gp.fuse_models(models).apply_to(models[0])
    assert_close(models[0](X).mean, m.curve(X), 0.3)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("knows_noise", [False, True])
def test_a_stock_single_task_gp_fuses_and_takes_another_evaluation(outputs, knows_noise):
    botorch = pytest.importorskip("botorch")

    def lab(j):
        x, y = m.rows(3 * j, 3 * j + 3, 40, seed=j)
        y = 100 * y[:, None] * torch.tensor([1, -2])[:outputs]
        known = 100**2 * m.NOISE * torch.ones_like(y) if knows_noise else None
        scaling = botorch.models.transforms.Normalize(1)
        model = botorch.models.SingleTaskGP(x, y, known, input_transform=scaling)
        if not knows_noise:
            model.likelihood.noise = 0.08
        return model.eval()

    (fused := federate([model := lab(0), lab(1)])).apply_to(model)
    assert "covar_module.lengthscale" in fused.hyperparameters
    assert_close(model.posterior(X).mean[:, 0], 100 * m.curve(X), 30)
    assert_close(model.posterior(X).variance.squeeze(), fused.predict(X).variance, 1e-3)
    if knows_noise:
        scale = model.outcome_transform.stdvs.T
        assert_close(model.likelihood.noise * scale**2, torch.full((outputs, 40), 400.0), 1e-6)
    x, y = grid(9, 9, 1), torch.full((1, outputs), 400.0).double()
    later = model.condition_on_observations(x, y, noise=1e-4 * torch.ones_like(y))
    for holder in (later, later.train().eval()) if knows_noise else (later,):
        assert_close(holder.posterior(x).mean, y, 1)
        assert_close(holder.posterior(X[:20]).mean, model.posterior(X[:20]).mean, 1)


@pytest.mark.parametrize("mode", ["exact", "refine"])
@pytest.mark.parametrize(
    "prior",
    [
        priors.LogNormalPrior(math.log(0.4), 0.02),
        priors.GammaPrior(2500.0, 2500 / 0.4),
        priors.UniformPrior(0.39, 0.41),
        priors.SmoothedBoxPrior(0.39, 0.41, 0.001),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_the_server_keeps_to_a_narrow_prior(prior, mode):
    def site(j):
        base = kernels.RBFKernel(lengthscale_prior=prior).double()
        base.lengthscale = 0.4
        noise = gpytorch.likelihoods.GaussianLikelihood(priors.LogNormalPrior(math.log(0.2), 0.01))
        noise.double().noise = 0.2
        return m.sgpr(3 * j, 3 * j + 3, seed=j, kernel=kernels.ScaleKernel(base), likelihood=noise)

    found = gp.fuse_models([site(0), site(1)], mode=mode, refinement_rounds=3).hyperparameters
    assert found["covar_module.base_kernel.lengthscale"].item() == pytest.approx(0.4, abs=0.02)
    assert found["noise"].item() == pytest.approx(0.2, abs=0.01)


@pytest.mark.slow
def test_a_prior_counts_once_as_it_would_on_the_pooled_rows():
    def make(x, y):
        base = kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(20.0, 50.0))
        model = m.Dense(x, y, kernel=base.double())
        model.trend.requires_grad_(False)
        return model

    parts = [m.rows(0, 6, 25, seed) for seed in range(4)]
    pooled = make(*map(torch.cat, zip(*parts, strict=True)))
    bound = gpytorch.mlls.ExactMarginalLogLikelihood(pooled.likelihood, pooled)
    optimiser = torch.optim.Adam([p for p in pooled.parameters() if p.requires_grad], 0.05)
    for _ in range(150):
        optimiser.zero_grad()
        (-bound(pooled(*pooled.train_inputs), pooled.train_targets)).backward()
        optimiser.step()
    fused = federate([make(*rows) for rows in parts], "refine", points=grid(0, 6, 25))
    expected = pooled.similarity.lengthscale.item()
    assert fused.hyperparameters["covar_module.lengthscale"].item() == pytest.approx(expected, 0.03)


@pytest.mark.parametrize("mode", ["posterior", "exact", "fine"])
@pytest.mark.parametrize("kind", ["level", "slope", "level and ripples"])
def test_intervals_hold_the_targets_of_sites_that_disagree(kind, mode):
    def draw(j, count, seed):
        x, y = m.rows(0, 6, count, seed)
        own = (j - 2) * 0.4 * ((x[:, 0] - 3) / 2 if kind == "slope" else 1)
        return x, y + own + 0.4 * (20 * x[:, 0]).sin() * ("ripples" in kind)

    data = [draw(j, 150, j) for j in range(5)]
    models = [gp.fit_sparse_gp(*rows, 9, max_iterations=30) for rows in data]
    fused = gp.fuse_models(models, mode=mode, data=data, max_inducing=12)
    x, y = map(torch.cat, zip(*(draw(j, 200, 10 + j) for j in range(5)), strict=True))
    found = fused.predict(x, observation_noise=True)
    assert 0.8 < ((found.mean - y).square() / found.variance).mean() < 1.25


def test_refinement_of_an_easy_task_stops_long_before_its_cap():
    aggregator, asked = gp.GPAggregator("exact"), []

    class Counted(gp.GPClient):
        def reply(self, stage, shared):
            asked.append(stage)
            return super().reply(stage, shared)

    result = gp.run_rounds(aggregator, [Counted(m.sgpr()), gp.GPClient(m.sgpr(3, 6, seed=1))])
    assert asked.count("refine") <= 3 < aggregator.refinement_rounds
    assert asked[-1] == "sums"
    assert not gp.FusedGP.from_arrays(result).skipped
