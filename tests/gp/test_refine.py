import math

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from scipy.optimize import minimize

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import gp
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.factors import Factor, condition, stacked
from torch_spahm.gp._maths.posterior import Basis
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.likelihoods import sites
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

X, POINTS = grid(0.1, 5.9, 31), grid(0, 6, 7)
PARTS = [m.rows(1.5 * j, 1.5 * j + 3, 40, seed=j) for j in range(3)]


def frozen(points=POINTS):
    """A model whose q is still its prior, and whose kernel and mean cannot be learned."""
    model = m.SVGP(points, mean=m.constant(0.0))
    model.similarity.requires_grad_(False)
    model.trend.requires_grad_(False)
    gp.set_inducing_points(model, points)
    return model.eval()


def best_q(likelihood, x, y):
    """Maximise GPyTorch's own bound on the pooled rows."""
    model = frozen().train()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    q = list(model.variational_strategy._variational_distribution.parameters())

    def loss(vector):
        torch.nn.utils.vector_to_parameters(torch.tensor(vector), q)
        value = -bound(model(x), y)
        return value.item(), torch.cat([g.flatten() for g in torch.autograd.grad(value, q)]).numpy()

    first = torch.nn.utils.parameters_to_vector(q).detach().numpy()
    loss(minimize(loss, first, jac=True, method="L-BFGS-B", options={"ftol": 1e-9}).x)
    return model.eval()


class Poisson(likelihoods._OneDimensionalLikelihood):
    def forward(self, latent):
        return torch.distributions.Poisson(latent.exp())


@pytest.mark.parametrize(
    ("likelihood", "observe", "rounds"),
    [
        (likelihoods.BernoulliLikelihood(), lambda y: (y > 2).double(), 14),
        (Poisson(), lambda y: (y - 1).exp().round(), 14),
        # From the prior, every row looks like an outlier, and so pulls weakly at first.
        (likelihoods.StudentTLikelihood(), lambda y: y, 20),
    ],
    ids=["labels", "counts", "heavy tails"],
)
def test_refinement_finds_the_pooled_posterior_for_any_likelihood(likelihood, observe, rounds):
    data = [(x, observe(y)) for x, y in PARTS]
    options = {"data": data, "likelihoods": [likelihood.double()] * 3, "points": POINTS}
    fused = gp.fuse_models([frozen()] * 3, mode="refine", refinement_rounds=rounds, **options)
    pooled = best_q(likelihood, *map(torch.cat, zip(*data, strict=True)))
    assert_close(fused.predict(X).mean, pooled(X).mean, 0.01)
    assert_close(fused.predict(X).variance, pooled(X).variance, 0.01)


def test_a_softmaxs_sites_have_the_gradient_of_its_expected_log_likelihood():
    random = torch.Generator().manual_seed(0)
    mean = torch.randn(3, 5, generator=random).double().requires_grad_()
    variance = torch.full((3, 5), 0.2).double().requires_grad_()
    y, draws = torch.tensor([0, 1, 2, 0, 1]), torch.randn(50_000, 3, 5, generator=random)
    logits = (mean + variance.sqrt() * torch.cat([draws, -draws])).log_softmax(1)
    slope, by_variance = torch.autograd.grad(logits.mean(0)[y, range(5)].sum(), (mean, variance))
    likelihood = likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False)
    values, precision = sites(likelihood, y, mean.detach(), variance.detach())
    assert_close(precision * (values - mean), slope, 0.01)
    assert_close(precision, -2 * by_variance, 0.01)


def test_a_factor_from_sums_says_what_the_rows_did_alone_or_stacked():
    prior = open_model(m.svgp()).prior()
    basis, rich = Basis(prior, POINTS), Basis(prior, torch.cat([POINTS, grid(0.2, 5.7, 5)]))
    factors = [Factor.of_sums(rich, row_sums(rich, x, y)) for x, y in PARTS]
    x, y = map(torch.cat, zip(*PARTS, strict=True))
    expected = m.train_exactly(m.SVGP(POINTS), x, y, noise=1.0)(X)
    assert len(stacked(factors)) == 1
    for parts in (factors, stacked(factors)):
        posterior = condition(basis, parts)[0]
        got = torch.stack([posterior.mean_at(X), posterior.variance_at(X)])
        assert_close(got, moments(expected), 1e-4)


def poor_models():
    return [m.SGPR(*part, grid(0, 6, 4) + j / 9, m.rbf(3.0)) for j, part in enumerate(PARTS)]


def bound_of(kernel, mean, noise, points):
    x, y = map(torch.cat, zip(*PARTS, strict=True))
    model = m.SGPR(x, y, points, kernel, mean, m.gaussian(noise))
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y).item()


@pytest.mark.parametrize("mode", ["refine", "exact"])
def test_the_server_learns_a_model_as_good_as_the_pooled_one(mode):
    fused, holder = gp.fuse_models(poor_models(), mode=mode, num_inducing=8), m.svgp()
    fused.apply_to(holder)
    pooled = gp.fit_sparse_gp(*map(torch.cat, zip(*PARTS, strict=True)), 8)
    parts = pooled.covar_module, pooled.mean_module, pooled.likelihood.noise.item()
    best = bound_of(*parts, gp.get_inducing_points(pooled))
    got = bound_of(holder.similarity, holder.trend, fused.noise, fused.inducing_points)
    assert got > best - 0.03


def test_learning_respects_constraints_and_frozen_parameters():
    models = poor_models()
    for model in models:
        model.base.base_kernel.register_constraint(
            "raw_lengthscale", gpytorch.constraints.Interval(2.0, 4.0)
        )
        model.trend.requires_grad_(False)
    gp.fuse_models(models, mode="refine", refinement_rounds=2).apply_to(models[0])
    assert 2 <= models[0].base.base_kernel.lengthscale.item() <= 4
    assert models[0].trend.constant.item() == 1.5


def fixed_clients():
    """Only q is learned, and with known noise one round gives a client's last word."""
    noise = likelihoods.FixedNoiseGaussianLikelihood(torch.full((40,), m.NOISE).double())
    models = [m.train_exactly(frozen(), *part) for part in PARTS]
    return [gp.GPClient(a, *b, likelihood=noise) for a, b in zip(models, PARTS, strict=True)]


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_each_clients_rows_count_once_though_it_leaves_after_a_total(fraction):
    clients, carried = fixed_clients(), []

    def train(context, shared):
        j, current = context.node_config["partition-id"], shared.config["server-round"]
        if current > 1:
            carried.append(gp.FusedGP.from_arrays(shared))
        return None if j == 2 and current > 2 else clients[j]

    aggregator = gp.GPAggregator("refine", refinement_rounds=4, points=POINTS)
    strategy = SPAHMStrategy(fraction, 0, aggregator=aggregator, min_replies=1)
    fused = gp.FusedGP.from_arrays(simulate(strategy, client_app(train), 3).arrays)
    pooled = m.train_exactly(frozen(), *map(torch.cat, zip(*PARTS, strict=True)))
    assert (fused.clients, fused.lost, fused.skipped) == (["0", "1", "2"], ["2"], ["refine"])
    for model in (fused, carried[-1]):
        assert_close(moments(model.predict(X)), moments(pooled(X)), 1e-4)


def test_a_site_joins_after_the_others_have_gone(tmp_path):
    models = [m.SGPR(*part, POINTS) for part in PARTS]
    gp.fuse_models(models[:2]).save(tmp_path / "early")
    early, whole = gp.FusedGP.load(tmp_path / "early"), gp.fuse_models(models)
    late = gp.fuse_models([early, models[2]])
    assert_close(moments(late.predict(X)), moments(whole.predict(X)), 1e-3)
    assert late.counts.tolist() == whole.counts.tolist() == [3] * 7
    refined = gp.fuse_models([early, models[2]], mode="refine", refinement_rounds=2)
    assert_close(refined.predict(X).mean, m.curve(X), 0.5)
    with pytest.raises(InputError, match=r"Client 0: .*FusedGP has none"):
        gp.fuse_models([early, models[2]], mode="exact")


@pytest.mark.parametrize("with_rows", [False, True])
def test_fusing_models_that_took_a_fused_gp_counts_no_row_twice(with_rows):
    models = [m.train_exactly(m.SVGP(POINTS), *part) for part in PARTS]
    options = {"data": PARTS, "likelihoods": [m.gaussian()] * 3} if with_rows else {}
    fused = first = gp.fuse_models(models, **options)
    for _ in range(2):
        for j, model in enumerate(models):
            fused.apply_to(model)
            models[j] = m.SVGP(grid(0, 1, 2))
            gp.load_state_dict(models[j], model.state_dict())
        with pytest.warns(UserWarning, match="mode='refine'"):
            fused = gp.fuse_models(models, **options)
    assert_close(moments(fused.predict(X)), moments(first.predict(X)), 1e-4)


def test_a_model_with_no_evidence_of_its_own_is_not_counted():
    blank = m.SVGP(POINTS)
    gp.fuse_models([m.svgp()]).apply_to(blank)
    with pytest.raises(InputError, match="before it was trained"):
        gp.fuse_models([blank])


def test_a_later_train_message_carries_the_fused_model():
    aggregator = gp.GPAggregator()
    result = gp.run_rounds(aggregator, [gp.GPClient(m.sgpr())])
    carried = gp.FusedGP.from_arrays(aggregator.request("match", result))
    assert torch.equal(carried.predict(X).mean, gp.FusedGP.from_arrays(result).predict(X).mean)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"refinement_rounds": 2}, "needs mode='refine'"),
        ({"num_inducing": 50_000}, "num_inducing: expected at most 8,192"),
        ({"mode": "refine", "refinement_rounds": math.inf}, "an integer"),
        ({"num_inducing": 3, "points": POINTS}, "got both"),
        ({"mode": "refine"}, "likelihood"),
        ({"mode": "refine", "likelihoods": [m.gaussian()]}, "pass x and y"),
        (
            {
                "mode": "refine",
                "likelihoods": [likelihoods.BernoulliLikelihood()],
                "data": PARTS[:1],
            },
            r"labels \[0, 1\], got .* in row 0",
        ),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(InputError, match=cause):
        gp.fuse_models([m.svgp()], **options)
