from pathlib import Path

import gpytorch
import pytest
import torch

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import gp
from torch_spahm.errors import InputError
from torch_spahm.gp._maths import sums as _sums
from torch_spahm.strategies import SPAHMStrategy, client_app, simulate

X = grid(0.1, 5.9, 31)
PARTS = [m.rows(2 * j, 2 * j + 2, seed=j) for j in range(3)]
POOLED = [torch.cat(column) for column in zip(*PARTS, strict=True)]


def client(j):
    points = grid(2 * j + 0.3, 2 * j + 1.7, 3)
    return gp.GPClient(m.SGPR(*PARTS[j], points, kernel=m.rbf(0.6 + j / 10)))


def state_before(stage, aggregator):
    state, clients = {}, [client(j) for j in range(3)]
    while True:
        now = aggregator.next_stage(state)
        replies = [each.reply(now, aggregator.request(now, state)) for each in clients]
        if now == stage:
            return state, replies
        state = aggregator.aggregate(now, state, replies).state


def pooled_sgpr(result):
    fused, model = gp.FusedGP.from_arrays(result), m.svgp()
    fused.apply_to(model)
    parts = model.similarity, model.trend, m.gaussian(fused.noise)
    return m.SGPR(*POOLED, fused.inducing_points, *parts)


def test_exact_equals_gpytorchs_sgpr_on_the_pooled_rows(monkeypatch):
    monkeypatch.setattr(_sums, "CHUNK", 17)
    result = gp.run_rounds(
        gp.GPAggregator("exact", refinement_rounds=1), [client(j) for j in range(3)]
    )
    got, pooled = gp.FusedGP.from_arrays(result).predict(X), pooled_sgpr(result).eval()
    with gpytorch.settings.sgpr_diagonal_correction(False):
        expected = pooled(X)
        # Without its correction, GPyTorch leaves the prior's K − Q out of the test covariance.
        unexplained = pooled.base(X).to_dense() - pooled.sparse(X).to_dense()
    assert_close(got.mean, expected.mean, 1e-6)
    assert_close(got.covariance_matrix, expected.covariance_matrix + unexplained, 1e-6)


def test_the_summed_bound_is_gpytorchs():
    result = gp.run_rounds(gp.GPAggregator("exact"), [client(j) for j in range(3)])
    pooled, (x, y) = pooled_sgpr(result).train(), POOLED
    bound = gpytorch.mlls.ExactMarginalLogLikelihood(pooled.likelihood, pooled)(pooled(x), y)
    bound.backward()
    assert_close(result["bound"], bound, 1e-6)
    assert pooled.likelihood.raw_noise.grad.abs() < 1e-3


def test_the_rows_gradient_is_gpytorchs():
    result = gp.run_rounds(gp.GPAggregator("exact", refinement_rounds=0), map(client, range(3)))
    fused, pooled, (x, y) = gp.FusedGP.from_arrays(result), pooled_sgpr(result).train(), POOLED
    gpytorch.mlls.ExactMarginalLogLikelihood(pooled.likelihood, pooled)(pooled(x), y).backward()
    precision = (1 / fused.noise).expand(60)
    gradient = sum(_sums.row_gradient(fused._posterior, *p, precision) for p in PARTS) / len(x)
    raw = pooled.base.base_kernel.raw_lengthscale
    by_log_lengthscale = raw.grad / raw.sigmoid() * pooled.base.base_kernel.lengthscale
    assert_close(gradient[0], pooled.trend.raw_constant.grad, 1e-6)
    assert_close(gradient[2], by_log_lengthscale.squeeze(), 1e-6)
    assert_close(gradient[3:], pooled.sparse.inducing_points.grad[:, 0], 1e-6)


def test_learning_mends_a_poor_kernel_and_leaves_given_points_fixed():
    models = [m.SGPR(*part, grid(0, 6, 4), kernel=m.rbf(4.0)) for part in PARTS]
    errors = []
    for steps in (0, 4):
        fused = gp.fuse_models(models, mode="exact", refinement_rounds=steps, points=grid(0, 6, 9))
        assert torch.equal(fused.inducing_points, grid(0, 6, 9))
        errors.append((fused.predict(X).mean - m.curve(X)).abs().max())
    assert errors[1] < 0.2 < errors[0]


def test_learning_on_a_sample_still_ends_with_the_sums_of_all_rows():
    aggregator = gp.GPAggregator("exact", refinement_rounds=2, learning_rows=15)
    assert [reply["num_rows"] for reply in state_before("refine", aggregator)[1]] == [15] * 3
    result = gp.run_rounds(aggregator, [client(j) for j in range(3)])
    with gpytorch.settings.sgpr_diagonal_correction(False):
        expected = pooled_sgpr(result).eval()(X).mean
    assert_close(gp.FusedGP.from_arrays(result).predict(X).mean, expected, 1e-6)


@pytest.mark.parametrize(("mode", "steps"), [("paper", 0), ("posterior", 0), ("personal", 1)])
def test_flower_gives_what_plain_python_gives(mode, steps):
    aggregator = gp.GPAggregator(mode, refinement_rounds=steps)
    app = client_app(lambda context, shared: client(context.node_config["partition-id"]))
    strategy = SPAHMStrategy(aggregator=aggregator, min_available_nodes=3)
    result = simulate(strategy, app, 3, num_rounds=aggregator.num_rounds, progress=False)
    plain = gp.run_rounds(aggregator, [client(j) for j in range(3)])
    got, expected = (gp.FusedGP.from_arrays(a).predict(X) for a in (result.arrays, plain))
    assert_close(moments(got), moments(expected), 1e-6)


def test_in_the_papers_mode_a_client_predicts_with_its_own_kernel():
    result = gp.run_rounds(gp.GPAggregator("paper"), [client(j) for j in range(3)])
    z, values, kernel = result["atoms"][:, :1], result["atoms"][:, 1], m.rbf(0.6)
    noisy = kernel(z).to_dense() + torch.diag(m.NOISE / result["counts"])
    expected = 1.5 + kernel(X, z).to_dense() @ torch.linalg.solve(noisy, values - 1.5)
    assert_close(client(0).predictor(result).predict(X).mean, expected, 1e-6)


def test_a_personal_model_is_corrected_at_home_and_shared_abroad(tmp_path):
    x, y = m.rows(0, 2, 200)
    home, far = grid(0.1, 1.9, 20), grid(5, 6, 5)
    own = gp.GPClient(m.SGPR(x, y + 0.4 * torch.sin(9 * x[:, 0]), grid(0, 2, 3)))
    result = gp.run_rounds(
        gp.GPAggregator("personal", refinement_rounds=0), [own, client(1), client(2)]
    )
    own.predictor(result).save(tmp_path / "personal")
    personal = gp.PersonalGP.load(tmp_path / "personal")
    truth = m.curve(home) + 0.4 * torch.sin(9 * home[:, 0])
    mine, shared = ((p.predict(home).mean - truth).abs().max() for p in (personal, personal.shared))
    assert mine < 0.15 < 0.3 < shared
    assert_close(moments(personal.predict(far)), moments(personal.shared.predict(far)), 1e-4)


def test_a_version_1_personal_file_still_loads_and_moves_to_a_device(device):
    loaded = gp.PersonalGP.load(Path(__file__).parent / "files" / "personal-gp-v1.safetensors")
    assert_close(loaded.predict(X).mean, m.curve(X), 0.25)
    moved = loaded.to(device).predict(X.to(device)).mean
    assert_close(moved.cpu(), loaded.predict(X).mean, 1e-8)


@pytest.mark.parametrize("stage", ["match", "refine", "sums"])
def test_check_rejects_any_missing_misshapen_or_impossible_array(stage):
    aggregator = gp.GPAggregator("exact", refinement_rounds=1)
    state, (reply, *_) = state_before(stage, aggregator)
    aggregator.check(stage, state, reply)
    for name, value in reply.items():
        faults = [{k: v for k, v in reply.items() if k != name}]
        faults *= name not in ("limits", "likelihood", "room")  # which a fused GP does not send
        faults.append({**reply, name: torch.cat([value.reshape(-1)] * 2)})
        if name in ("blueprint", "noise", "precision_root", "gram", "misfit", "num_rows"):
            faults.append({**reply, name: -value})
        for fault in faults:
            with pytest.raises(InputError):
                aggregator.check(stage, state, fault)


def test_scaling_equals_the_pooled_moments_even_far_from_zero():
    parts = [torch.cat([x + 1e9, x * x, torch.full_like(x, 0.1)], dim=1) for x, _ in PARTS]
    parts[0] = parts[0][:1]
    result = gp.run_rounds(gp.ScalingAggregator(), [gp.ScalingClient(x) for x in parts])
    pooled = torch.cat(parts)
    assert_close(result["mean"], pooled.mean(0), 1e-6)
    assert_close(result["scale"][:2], pooled.std(0, correction=0)[:2], 1e-6)
    assert result["scale"][2] == 1


def test_a_model_in_place_of_a_client_or_a_fused_gp_is_named():
    with pytest.raises(InputError, match=r"Client 1: .*GPClient\(model\)"):
        gp.run_rounds(gp.GPAggregator(), [client(0), m.sgpr()])
    with pytest.raises(InputError, match=r"expected a FusedGP.*SGPR"):
        gp.PersonalGP.fit(m.sgpr(), *PARTS[0])


def test_a_pickled_model_and_fused_gp_still_load():
    stored = torch.load(Path(__file__).parent / "files" / "pickled.pt", weights_only=False)
    assert_close(stored["model"](X).mean, m.curve(X), 0.4)
    assert_close(stored["fused"].predict(X).mean, stored["model"](X).mean, 1e-4)
