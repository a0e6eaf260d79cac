"""Ordinary models and data that must fuse rightly, or else be refused with a true message."""

import warnings

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import likelihoods, variational

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import gp
from torch_spahm.errors import ConvergenceWarning, InputError

X, POINTS = grid(0.1, 2.9, 21), grid(0, 3, 7)


def surface(x):
    return x[:, 0].sin() + 0.5 * (1.5 * x[:, 1]).cos()


def sites(count, rows):
    random = torch.Generator().manual_seed(0)
    inputs = 6 * torch.rand(count + 1, rows, 2, generator=random).double()
    noise = 0.1 * torch.randn(count + 1, rows, generator=random)
    data = [(x, surface(x) + e) for x, e in zip(inputs, noise, strict=True)]
    return data[1:], 6 * torch.rand(500, 2, generator=random).double()


def score(fused, x):
    latent = fused.predict(x)
    error = latent.mean - surface(x)
    return error.square().mean().sqrt(), (error.abs() < 1.96 * latent.stddev).double().mean()


def softmax_client(weights, seed, **options):
    """Its latent functions are those that `weights` mix into three classes' logits."""
    x, _ = m.rows(0, 3, seed=seed)
    logits = -3 * (x[:, 0] - torch.tensor([[0.5], [1.5], [2.5]])).abs()
    wrap = lambda base: variational.IndependentMultitaskVariationalStrategy(base, 3)  # noqa: E731
    model = m.SVGP(POINTS, batch=(3,), wrap=wrap, mean=m.constant(0.0, (3,)))
    likelihood = likelihoods.SoftmaxLikelihood(3, 3).double()
    likelihood.mixing_weights.data = weights.double()
    m.train_exactly(model, x, torch.linalg.solve(weights.double(), logits), 0.5)
    return model, likelihood, (x, logits.argmax(0))


@pytest.mark.parametrize("options", [{}, {"mode": "refine", "refinement_rounds": 2}])
def test_softmaxes_that_mix_differently_fuse_as_logits(options):
    weights = [torch.eye(3), -torch.eye(3).roll(1, 0), 2 * torch.eye(3).flip(0)]
    models, mixers, data = zip(*map(softmax_client, weights, range(3)), strict=True)
    fused = gp.fuse_models(models, likelihoods=mixers, data=data, **options)
    with pytest.raises(InputError, match="likelihood="):
        fused.apply_to(models[1])
    fused.apply_to(models[1], mixers[1])
    logits = models[1](grid(0.5, 2.5, 3)).mean @ mixers[1].mixing_weights.T
    assert logits.argmax(1).tolist() == [0, 1, 2]


def test_a_mixing_that_cannot_be_seen_or_folded_in_is_named():
    models, mixers, _ = zip(*(softmax_client(s * torch.eye(3), 0) for s in (1, -1)), strict=True)
    with pytest.warns(UserWarning, match="Pass the likelihood"):
        gp.fuse_models(models[:1])
    with pytest.raises(gp.UnsupportedModelError, match="one latent function a class"):
        gp.fuse_models(models[:1], likelihoods=[likelihoods.SoftmaxLikelihood(3, 5)])
    with pytest.raises(InputError, match=r"SoftmaxLikelihood\.mixing_weights differs"):
        gp.fuse_models(models, likelihoods=[each.requires_grad_(False) for each in mixers])


class Normalised(m.SVGP):
    def __init__(self, layer):
        super().__init__(POINTS)
        self.layer = layer.double().eval()

    def forward(self, x):
        return super().forward(self.layer(x))


@pytest.mark.parametrize(
    ("make", "statistic"),
    [
        (lambda: torch.nn.BatchNorm1d(1), "running_var"),
        (lambda: gpytorch.utils.grid.ScaleToBounds(-3.0, 3.0), "max_val"),
    ],
)
def test_a_clients_own_statistics_are_refused_until_they_are_shared(make, statistic):
    models = [Normalised(make()) for _ in range(2)]
    getattr(models[1].layer, statistic).mul_(2)
    with pytest.raises(InputError, match=f"{statistic} differs"):
        gp.fuse_models([m.train_exactly(model, *m.rows(0, 3)) for model in models])
    models[1].layer.load_state_dict(models[0].layer.state_dict())
    fused = gp.fuse_models([m.train_exactly(model, *m.rows(0, 3)) for model in models])
    assert_close(fused.predict(X).mean, m.curve(X), 0.3)


def test_a_network_in_forward_may_differ_between_clients():
    models = [Normalised(torch.nn.Linear(1, 1)) for _ in range(2)]
    for seed, (model, weight) in enumerate(zip(models, (1.1, -1.2), strict=True)):
        model.layer.weight.data.fill_(weight)
        m.train_exactly(model, *m.rows(0, 3, seed=seed))
    assert_close(gp.fuse_models(models).predict(X).mean, m.curve(X), 0.2)


def test_columns_go_by_name_in_the_model_on_the_wire_and_in_the_file(tmp_path):
    data, test = sites(2, 60)
    frames = [pd.DataFrame(x.numpy(), columns=["east", "north"]) for x, _ in [*data, (test, None)]]
    swapped = [frame[["north", "east"]] for frame in frames]
    models = [gp.fit_sparse_gp(frames[j], data[j][1], 8, max_iterations=10) for j in range(2)]
    rows = [(swapped[j], data[j][1]) for j in range(2)]
    fused = gp.fuse_models(models, mode="exact", refinement_rounds=0, data=rows)
    plain = gp.fuse_models(models, mode="exact", refinement_rounds=0, data=data)
    fused.save(tmp_path / "fused")
    fused, fresh = gp.FusedGP.load(tmp_path / "fused"), gp.SparseGP(torch.zeros(1, 2))
    gp.load_state_dict(fresh, models[0].state_dict())
    assert fused.feature_names == fresh.feature_names == ["east", "north"]
    assert_close(fused.predict(swapped[2]).mean, plain.predict(test).mean, 1e-9)
    assert_close(moments(fresh.predict(swapped[2])), moments(models[0](test)), 1e-5)

    other = gp.fit_sparse_gp(*rows[0], 8, max_iterations=1)
    for refused in (
        lambda: fused.predict(frames[2].rename(columns={"east": "west"})),
        lambda: gp.fuse_models([*models, other]),
        lambda: fused.apply_to(other),
        lambda: gp.fuse_models(models, points=swapped[0][:5]),
        lambda: gp.run_rounds(
            gp.ScalingAggregator(), map(gp.ScalingClient, (frames[0], swapped[1]))
        ),
    ):
        with pytest.raises(InputError, match=r"columns \['(east|north)'"):
            refused()


def test_a_missing_value_is_placed():
    frame = pd.DataFrame({"age": [1.0, 2, 3], "rooms": [1, 2, np.nan]})
    with pytest.raises(InputError, match="nan in row 2, column 'rooms'"):
        gp.fit_sparse_gp(frame, [1, 2, 3])
    with pytest.raises(InputError, match=r"y: .*inf in row 1\."):
        gp.fit_sparse_gp([1, 2, 3], [1, np.inf, 3])


@pytest.mark.parametrize("knows_noise", [True, False])
def test_a_client_with_small_targets_counts_as_one_among_the_rest(knows_noise):
    models, noises = [m.svgp(seed=seed) for seed in range(9)], [m.gaussian()] * 9
    (x, y), kernel = m.rows(0, 3), m.rbf()
    kernel.outputscale = 1.5 / 100**2
    quiet = m.SVGP(POINTS, kernel=kernel, mean=m.constant(0.015))
    quiet.variational_strategy.jitter_val = 1e-12
    own = likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).double()
    own.noise = m.NOISE / 100**2
    models.append(m.train_exactly(quiet, x, y / 100, own.noise.item()))
    fused = gp.fuse_models(models, likelihoods=[*noises, own] if knows_noise else None)
    assert_close(fused.predict(X).mean, 0.9 * m.curve(X), 0.3)


@pytest.mark.slow
def test_clients_of_five_rows_know_together_what_none_knows_alone():
    data, test = sites(40, 5)
    models = [gp.fit_sparse_gp(x, y, 5, max_iterations=20) for x, y in data]
    error, covered = score(gp.fuse_models(models, mode="exact", data=data, max_inducing=40), test)
    assert error < 0.09
    assert covered > 0.85


@pytest.mark.slow
def test_intervals_hold_the_truth_with_many_coarse_clients():
    data, test = sites(200, 100)
    models = [gp.fit_sparse_gp(x, y, 12, max_iterations=40) for x, y in data]
    assert score(gp.fuse_models(models), test)[1] > 0.85
    late = gp.fuse_models([gp.fuse_models(models[1:]), models[0]])
    assert score(late, test)[1] > 0.85


def test_intervals_are_widened_for_coarse_clients_and_not_for_distant_ones():
    def widening(models):
        arrays = gp.fuse_models(models).to_arrays()
        wide, narrow = (
            gp.FusedGP.from_arrays({**arrays, "root": arrays[name]}).predict(X).stddev
            for name in ("root", "narrow_root")
        )
        assert (wide >= narrow - 1e-12).all()
        return (wide / narrow).median()

    coarse = [m.SGPR(*m.rows(0, 3, seed=j), grid(0.1 * j, 2.31 + 0.1 * j, 3)) for j in range(8)]
    distant = [m.SGPR(*m.rows(9 * j, 9 * j + 3), POINTS + 9 * j) for j in range(8)]
    assert widening(coarse) > 2
    assert widening(distant) < 1.05


def test_a_late_site_counts_as_one_among_those_that_have_gone(tmp_path):
    models = [m.SGPR(*m.rows(0, 3, seed=j), grid(0.1 * j, 2.5 + 0.1 * j, 5)) for j in range(6)]
    models[-1].likelihood.noise = 100 * m.NOISE
    gp.fuse_models(models[:-1]).save(tmp_path / "early")
    early = gp.FusedGP.load(tmp_path / "early")
    late, whole = gp.fuse_models([early, models[-1]]), gp.fuse_models(models)
    assert_close(late.noise, whole.noise, 1e-9)
    assert_close(late.predict(X).mean, whole.predict(X).mean, 0.05)
    assert (late.predict(X).stddev / whole.predict(X).stddev).log().abs().median() < 0.3


@pytest.mark.parametrize("with_rows", [False, True])
def test_only_an_under_trained_model_gets_a_warning(with_rows):
    (x, y), model, likelihood = m.rows(0, 3), m.SVGP(POINTS), m.gaussian()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30 if with_rows else 3):
        optimiser.zero_grad()
        (-bound(model(x), y)).backward()
        optimiser.step()
    options = {"data": [(x, y)], "likelihoods": [likelihood]} if with_rows else {}
    with pytest.warns(ConvergenceWarning, match="under-trained"):
        gp.fuse_models([model], **options)
    with warnings.catch_warnings(action="error"):
        gp.fuse_models([m.svgp()], **options)


@pytest.mark.parametrize("width", [2, 8])
def test_points_that_have_barely_left_their_rows_warn(width):
    x, jolt, fresh = torch.randn(3, 300, width, generator=torch.Generator().manual_seed(0)).double()
    with pytest.warns(gp.PrivacyWarning, match="barely left"):
        gp.fuse_models([m.SGPR(x, x[:, 0], x[:20] + 0.002 * width**2 * jolt[:20])])
    with warnings.catch_warnings(action="error"):
        gp.fuse_models([m.SGPR(x, x[:, 0], fresh[:20])])


@pytest.mark.parametrize("options", [{"refinement_rounds": 0}, {"refinement_rounds": 1}, {}])
def test_exact_sums_with_a_known_noise_for_each_row(options):
    def known(x, y, points=POINTS, **parts):
        noise = likelihoods.FixedNoiseGaussianLikelihood(0.01 + x[:, 0] / 5)
        return m.SGPR(x, y, points, likelihood=noise, **parts).eval()

    parts, holder = [m.rows(0, 3, seed=seed) for seed in range(2)], m.svgp()
    fused = gp.fuse_models([known(*part) for part in parts], mode="exact", **options)
    fused.apply_to(holder)
    rows = map(torch.cat, zip(*parts, strict=True))
    pooled = known(*rows, fused.inducing_points, kernel=holder.similarity, mean=holder.trend)
    with gpytorch.settings.sgpr_diagonal_correction(False):
        assert_close(fused.predict(X).mean, pooled(X).mean, 1e-5)
    added = fused.predict(X, observation_noise=True).variance - fused.predict(X).variance
    assert_close(added, pooled.likelihood.noise.mean().expand(len(X)), 1e-8)
    with pytest.raises(InputError, match="at every client or at none"):
        gp.fuse_models([known(*parts[0]), m.sgpr()], mode="exact", **options)


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("mode", ["posterior", "exact"])
def test_sgpr_with_a_batch_dimension(mode, tasks):
    def make(seed):
        (x, y), batch = m.rows(0, 3, seed=seed), torch.Size([tasks])
        noise = likelihoods.GaussianLikelihood(batch_shape=batch).double()
        noise.noise = m.NOISE
        targets, points = torch.stack([y, 4 - y])[:tasks], POINTS.repeat(tasks, 1, 1)
        parts = m.rbf(batch=batch), m.constant(batch=batch), noise
        return m.SGPR(x.repeat(tasks, 1, 1), targets, points, *parts).eval()

    models = [make(0), make(1)]
    fused = gp.fuse_models(models, mode=mode)
    assert_close(
        fused.predict(X).mean, torch.stack([m.curve(X), 4 - m.curve(X)], 1)[:, :tasks], 0.2
    )
    fused.apply_to(models[0])
    assert_close(moments(models[0](X)).mT, moments(fused.predict(X)), 1e-4)
