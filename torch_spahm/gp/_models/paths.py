"""BoTorch's sample paths, as in Thompson sampling, for an `ExactGP` that holds a fused posterior.

Its own sampler reads the model's rows, and so would leave out what the other clients know.
"""

from typing import Any

import torch
from botorch.sampling.pathwise import MatheronPath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.utils import get_output_transform
from botorch.utils.context_managers import delattr_ctx
from linear_operator.operators import DiagLinearOperator

from torch_spahm.gp._maths.hyperparameters import HELD
from torch_spahm.gp._maths.linalg import cholesky, times


def register(kind: type) -> None:
    DrawMatheronPaths.register(kind)(_draw)


def _draw(model: Any, *, sample_shape: Any, prior_sampler: Any, update_strategy: Any) -> Any:
    """Given its values at the fused points and the model's rows, the function follows the prior."""
    (x,) = model.eval().train_inputs
    with delattr_ctx(model, "outcome_transform"), torch.no_grad():
        prior = prior_sampler(model=model, sample_shape=sample_shape)
        points = torch.cat(
            [getattr(model, HELD).inducing_points.expand(*x.shape[:-2], -1, -1), x], -2
        )
        known, drawn = model(points), prior.forward(points)
        jitter = 1e3 * torch.finfo(x.dtype).eps * model.covar_module(points, diag=True)
        root = cholesky(known.covariance_matrix, jitter.amax(-1))
        update = update_strategy(
            model=model,
            points=points,
            sample_values=drawn,
            target_values=known.mean + times(root, torch.randn_like(drawn)),
            noise_covariance=DiagLinearOperator(jitter),
        )
    return MatheronPath(prior, update, output_transform=get_output_transform(model))
