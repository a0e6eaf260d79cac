"""What a likelihood says about the latent function at each row."""

import copy
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, SoftmaxLikelihood
from gpytorch.settings import num_likelihood_samples
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.gp._maths.process import by_task

_DRAWS = 64


def known_noise(likelihood: Any) -> Tensor | None:
    """Return each training row's variance, (N,) or (T, N), if the likelihood fixes them."""
    is_fixed = isinstance(likelihood, FixedNoiseGaussianLikelihood)
    return likelihood.noise.detach().double() if is_fixed else None


def learned_mixing(likelihood: Any) -> Tensor | None:
    """Return the weights (C, T) by which a softmax turns latent functions into logits."""
    weights = likelihood.mixing_weights if isinstance(likelihood, SoftmaxLikelihood) else None
    return weights if weights is not None and weights.requires_grad else None


def require_labels(likelihood: Any, y: Tensor) -> None:
    """Refuse targets that a classifier's likelihood would silently misread."""
    name = type(likelihood).__name__
    if isinstance(likelihood, SoftmaxLikelihood):
        allowed = range(likelihood.num_classes)
    elif name == "BernoulliLikelihood":
        allowed = range(-1, 2, 2) if y.min() < 0 else range(2)
    else:
        return
    if len(wrong := (~torch.isin(y, y.new_tensor(allowed))).nonzero()):
        at = tuple(wrong[0].tolist())
        raise InputError(
            f"y: {name} expected the labels {list(allowed)}, got {y[at]:g} in row {at[-1]}."
        )


def sites(likelihood: Any, y: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Gaussian observations that stand in for `y`: their values and their precisions.

    They give E[log p(y | f)] the same gradient in the `mean` and `variance` of f, so conditioning
    on them is one natural-gradient step (Khan and Lin 2017). All four are (*tasks, N).
    """
    derivatives = _softmax if isinstance(likelihood, SoftmaxLikelihood) else _by_autograd
    with torch.random.fork_rng(devices=[mean.device] if mean.is_cuda else []):
        torch.manual_seed(0)  # the same draws in every round, or the rounds would never settle
        slope, precision = derivatives(likelihood, y, mean, variance.clamp_min(1e-12))
    # A heavy tail curves the wrong way at an outlier. With a floor, its pull still counts in full.
    precision = precision.maximum(1e-3 * slope**2).clamp_min(1e-100)
    return mean + slope / precision, precision


def _by_autograd(
    likelihood: Any, y: Tensor, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    mean, variance = (each.detach().requires_grad_() for each in (mean, variance))
    covariance = DiagLinearOperator(variance)
    own = copy.deepcopy(likelihood).to(mean.device).double()
    with torch.enable_grad(), num_likelihood_samples(_DRAWS):
        if y.shape == mean.shape and not hasattr(likelihood, "num_tasks"):
            expected = own.expected_log_prob(y, MultivariateNormal(mean, covariance))
        else:
            latent = by_task(MultivariateNormal(mean, covariance), mean.shape[:-1])
            expected = own.expected_log_prob(y.movedim(-1, 0), latent)
        slope, by_variance = torch.autograd.grad(expected.sum(), (mean, variance))
    return slope, -2 * by_variance


def _softmax(likelihood: Any, y: Tensor, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Average the exact derivatives, which is far less noisy than differentiating an average."""
    mixing = likelihood.mixing_weights
    if mixing is None or mixing.requires_grad:  # the fused latent functions are the logits
        mixing = torch.eye(len(mean))
    mixing = mixing.detach().to(mean)
    slope, precision = mixing[y.long()].T, torch.zeros_like(mean)
    for _ in range(_DRAWS // 2):
        draw = variance.sqrt() * torch.randn_like(mean)
        for latent in (mean + draw, mean - draw):
            probability = (mixing @ latent).softmax(0)
            pull = mixing.T @ probability
            slope = slope - pull / _DRAWS
            precision += (mixing.T**2 @ probability - pull**2) / _DRAWS
    return slope, precision
