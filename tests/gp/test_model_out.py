"""The fused GP, and the models that take it, as users of GPyTorch and BoTorch go on to use them."""

import copy
import io
from pathlib import Path

import pytest
import torch
from gpytorch import settings

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments
from torch_spahm import InputError, gp

X = grid(0.1, 5.9, 12)
NEW_X, NEW_Y = grid(6.5, 7.5, 2), torch.tensor([4.0, -1.0], dtype=torch.float64)


@pytest.fixture(scope="module")
def fused():
    return gp.fuse_models([m.sgpr(0, 3), m.sgpr(3, 6, seed=1)])


@pytest.fixture(scope="module")
def layered():
    data = [m.rows(0, 6, 200, seed) for seed in range(2)]
    data = [(x, y + (25 * x[:, 0]).sin()) for x, y in data]
    found = gp.fuse_models([m.SGPR(*rows, grid(0, 6, 7)) for rows in data], mode="fine")
    assert len(found.fine_points)
    return found


@pytest.fixture(scope="module")
def two_tasks():
    x, y = m.rows(0, 6)
    model = m.SVGP(grid(0, 6, 9), batch=(2,))
    return gp.fuse_models(
        [m.train_exactly(model, x, torch.stack([y, -y]))], likelihoods=[m.gaussian()]
    )


def given_new_rows(fused):
    """The textbook's update, with the fused GP as the prior."""
    joint = fused.predict(torch.cat([NEW_X, X]))
    mean, k = joint.mean, joint.covariance_matrix
    gain = k[2:, :2] @ torch.linalg.inv(k[:2, :2] + fused.noise * torch.eye(2))
    return torch.stack(
        [mean[2:] + gain @ (NEW_Y - mean[:2]), (k[2:, 2:] - gain @ k[:2, 2:]).diag()]
    )


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 2), (12, 1)])
@pytest.mark.parametrize("kind", ["fused", "layered", "two_tasks"])
def test_a_batch_is_as_many_joint_posteriors(kind, shape, request):
    model, x = request.getfixturevalue(kind), X.view(*shape, 1)
    got = model.predict(x, observation_noise=True)
    each = [model.predict(rows, observation_noise=True) for rows in x.flatten(0, -3)]
    for name in ("mean", "variance", "covariance_matrix"):
        expected = torch.stack([getattr(one, name) for one in each]).unflatten(0, shape[:-1])
        assert_close(getattr(got, name), expected, 1e-8)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("kind", ["fused", "layered"])
def test_predictions_have_the_gradient_of_finite_differences(kind, shape, request):
    model = request.getfixturevalue(kind)

    def parts(x):
        found = model.predict(x)
        return found.mean, found.variance, found.covariance_matrix

    assert torch.autograd.gradcheck(parts, X[::3].reshape(*shape, 1).requires_grad_(), atol=1e-4)


def test_hyperparameters_have_the_names_of_gpytorchs_tutorial(fused):
    assert {name: pytest.approx(v.item()) for name, v in fused.hyperparameters.items()} == {
        "mean_module.constant": 1.5,
        "covar_module.outputscale": 1.5,
        "covar_module.base_kernel.lengthscale": 0.8,
        "noise": m.NOISE,
    }


@pytest.mark.parametrize("make", [m.sgpr, m.dense])
def test_a_model_conditions_on_rows_that_it_gains_later(fused, make):
    fused.apply_to(model := make())
    expected, (x, y) = given_new_rows(fused), m.rows(0, 3)
    assert_close(moments(model.get_fantasy_model(NEW_X, NEW_Y)(X)), expected, 1e-6)
    assert_close(moments(model(X)), moments(fused.predict(X)), 1e-6)

    model.set_train_data(torch.cat([x, NEW_X]), torch.cat([y, NEW_Y]), strict=False)
    rebuilt = make()
    rebuilt.set_train_data(*model.train_inputs, model.train_targets, strict=False)
    gp.load_state_dict(rebuilt, model.state_dict())
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for holder in (model, copy.deepcopy(model), rebuilt, unpickled):
        assert_close(moments(holder(X)), expected, 1e-6)

    model.set_train_data(torch.cat([NEW_X, x[5:]]), torch.cat([NEW_Y, y[5:]]), strict=False)
    with pytest.warns(UserWarning, match="5 of this model's rows"):
        assert_close(moments(model(X)), expected, 1e-6)


def test_a_checkpoint_from_before_the_fusion_gives_the_plain_model_back(fused):
    model = m.dense()
    before, state = moments(model(X)), copy.deepcopy(model.state_dict())
    fused.apply_to(model)
    gp.load_state_dict(model, state)
    assert type(model) is m.Dense
    assert_close(moments(model(X)), before, 1e-10)


@pytest.mark.parametrize(
    "setting",
    [
        settings.lazily_evaluate_kernels(False),
        settings.fast_pred_var(),
        settings.fast_pred_samples(),
        settings.fast_computations(False, False, False),
        settings.max_cholesky_size(0),
        settings.max_eager_kernel_size(1),
        settings.sgpr_diagonal_correction(False),
        settings.detach_test_caches(False),
        settings.debug(False),
        settings.trace_mode(),
        settings.skip_posterior_variances(),
        settings.prior_mode(),
    ],
    ids=lambda setting: type(setting).__name__,
)
@pytest.mark.parametrize("make", [m.sgpr, m.dense, m.svgp, lambda: m.svgp(strategy=m.UNWHITENED)])
def test_no_setting_of_gpytorch_loses_the_fused_posterior(fused, make, setting):
    model, expected = make(), moments(fused.predict(X))
    with setting:
        fused.apply_to(model)
        assert_close(moments(fused.predict(X)), expected, 1e-10)
        inside = model(X).mean
    if not isinstance(setting, settings.prior_mode):
        assert_close(inside, expected[0], 1e-3)
    assert_close(moments(model(X)), expected, 1e-3)


def test_an_unwhitened_model_holds_more_points_than_gpytorch_would_factor():
    model = m.svgp(strategy=m.UNWHITENED)
    before = moments(model(X))
    gp.set_inducing_points(model, torch.cat([grid(0, 3, 7), grid(0.01, 6, 803)]))
    assert_close(moments(model(X)), before, 1e-3)


def test_an_sgpr_that_an_earlier_release_pickled_is_brought_up_to_date():
    stored = torch.load(Path(__file__).parent / "files" / "pickled-sgpr.pt", weights_only=False)
    with pytest.raises(InputError, match=r"gp\.load_state_dict"):
        stored["model"](X)
    gp.load_state_dict(stored["model"], stored["model"].state_dict())
    assert_close(moments(stored["model"](X)), stored["moments"], 1e-8)


@pytest.mark.parametrize("kind", ["fused", "layered"])
def test_botorch_conditions_as_the_textbook_does(kind, request):
    pytest.importorskip("botorch")
    fused = request.getfixturevalue(kind)
    model = fused.to_botorch()
    noisy = model.posterior(X, observation_noise=True)
    assert_close(moments(noisy)[..., 0], moments(fused.predict(X, observation_noise=True)), 1e-8)
    noise = fused.noise.expand(1, 1)
    for row in range(2):
        model = model.condition_on_observations(NEW_X[[row]], NEW_Y[[row], None], noise)
    assert_close(moments(model.posterior(X))[..., 0], given_new_rows(fused), 1e-6)
    with pytest.raises(InputError, match="Y: expected"):
        model.condition_on_observations(NEW_X, NEW_Y)


def test_botorch_fantasizes_several_outputs(two_tasks):
    sampling = pytest.importorskip("botorch.sampling")
    model, x = two_tasks.to_botorch(), X.view(4, 3, 1)
    assert_close(moments(model.posterior(x)), moments(two_tasks.predict(x)), 1e-8)
    assert_close(model.posterior(x, [1]).mean, model.posterior(x).mean[..., 1:], 1e-8)
    fantasy = model.fantasize(x, sampling.SobolQMCNormalSampler(torch.Size([5])))
    assert fantasy.batch_shape == (5, 4)
    assert (fantasy.posterior(x).variance < model.posterior(x).variance).all()


@pytest.mark.parametrize("name", ["analytic", "monte carlo", "knowledge gradient"])
@pytest.mark.parametrize("through", ["to_botorch", "apply_to"])
def test_acquisitions_are_those_of_botorchs_own_model_on_the_same_rows(name, through):
    botorch = pytest.importorskip("botorch")
    acquisition, (x, y) = botorch.acquisition, m.rows(0, 6, 30)
    parts = {"likelihood": m.gaussian(), "covar_module": m.rbf(), "mean_module": m.constant()}
    own = botorch.models.SingleTaskGP(x / 6, y[:, None], outcome_transform=None, **parts)
    own.covar_module.base_kernel.lengthscale = 0.8 / 6
    fused = gp.fuse_models([own], mode="exact", points=grid(0, 1, 25), refinement_rounds=0)
    if through == "apply_to":
        fused.apply_to(model := copy.deepcopy(own))
    else:
        model = fused.to_botorch()

    def best(model):
        torch.manual_seed(0)
        function = {
            "analytic": lambda: acquisition.LogExpectedImprovement(model, y.max()),
            "monte carlo": lambda: acquisition.qLogNoisyExpectedImprovement(
                model, x[:5] / 6, cache_root=False, prune_baseline=False
            ),
            "knowledge gradient": lambda: acquisition.qKnowledgeGradient(model, num_fantasies=3),
        }[name]()
        at = torch.rand(3, 4 if name == "knowledge gradient" else 1, 1).double().requires_grad_()
        values = function(at)
        return function, torch.cat([values, torch.autograd.grad(values.sum(), at)[0].flatten()])

    function, got = best(model)
    torch.testing.assert_close(got, best(own)[1], atol=1e-3, rtol=1e-3)
    options = {
        "num_restarts": 1,
        "raw_samples": 8,
        "options": {"maxiter": 2, "num_inner_restarts": 1, "raw_inner_samples": 8},
    }
    found, _ = botorch.optim.optimize_acqf(function, grid(0, 1, 2), q=1, **options)
    assert 0 <= found.item() <= 1
