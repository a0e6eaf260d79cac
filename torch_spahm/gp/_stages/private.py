"""A GP with a differential-privacy guarantee: one noised sum, at points that no row has chosen.

A row's whitened features a and its residual r are scaled and clipped so that |a|² + r² ≤ 2. With
v = (a, r), a site sums the matrix v·vᵀ, whose Frobenius norm is |v|² ≤ 2, and a count of 1/4.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import gpytorch
import numpy as np
import torch
from torch import Tensor

from torch_spahm._checks import require_count, require_shapes
from torch_spahm._columns import by_name, column_names, read_names, write_names
from torch_spahm._rounds.in_process import make_clients, run_rounds
from torch_spahm._rounds.noise import VARIANCE, Privacy, opendp
from torch_spahm._rounds.policy import number_people, require_budget
from torch_spahm.aggregation import Arrays, Policy, Program, Site, Sum
from torch_spahm.errors import InputError
from torch_spahm.gp._learners.regression import SparseGP
from torch_spahm.gp._maths.linalg import (
    cholesky,
    eye_like,
    pack_lower,
    packed_size,
    unpack_symmetric,
)
from torch_spahm.gp._maths.posterior import CHUNK, Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._messages import on_device, write_prior
from torch_spahm.gp._models import open_model
from torch_spahm.gp._modes import MODES
from torch_spahm.gp._result.fused import FusedGP, write_fused
from torch_spahm.gp._rows import as_inputs, as_numbers, as_rows

_COUNT = 0.25
SENSITIVITY = math.hypot(2, _COUNT)
# Of the distance across the bounds. With 100 points, it did best at ε = 1 over the Parkinson's,
# churn, Chicago and Friedman data.
_LENGTHSCALE = 0.3
_MOST_POINTS = 1000


class _Rows(NamedTuple):
    x: Tensor
    y: Tensor
    weights: Tensor  # which add up to 1 for each person
    names: list[str] | None


def _statistics(site: _Rows, shared: Arrays) -> Arrays:
    """The clipping holds whatever the server has sent."""
    asked = on_device(shared, site.x.device)
    prior = Prior.from_blueprint(asked["blueprint"], asked["hyperparameters"])
    basis, (low, high) = Basis(prior, asked["points"]), asked["bounds"]
    x, names = site.x, read_names(shared) or site.names
    if site.names and names:
        if missing := [name for name in names if name not in site.names]:
            raise InputError(f"x: expected the columns {names}, but it lacks {missing}.")
        x = x[:, [site.names.index(name) for name in names]]
    x, y = as_inputs(x, "x", prior.width).clamp(low, high), site.y.clamp(*asked["targets"])
    moments = x.new_zeros(len(basis.points) + 1, len(basis.points) + 1)
    for inputs, targets, weights in zip(
        *(v.split(CHUNK) for v in (x, y, site.weights)), strict=True
    ):
        residuals = (targets - prior.mean(inputs)) / asked["units"][1]
        v = torch.cat([basis.features(inputs) / asked["units"][0], residuals[None]])
        v = v.nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
        v = v * (weights * (2 / v.square().sum(0)).clamp_max(1)).sqrt()
        moments.addmm_(v, v.T)
    packed = pack_lower(moments * _weights(moments))
    return {"moments": packed, "count": _COUNT * site.weights.sum(), **write_names(names)}


def _weights(moments: Tensor) -> Tensor:
    """Each entry below the diagonal stands for two, so the triangle has the matrix's norm."""
    return 2**0.5 + (1 - 2**0.5) * eye_like(moments)


def _check(shared: Arrays, sums: Arrays) -> None:
    require_shapes(sums, {"moments": (packed_size(len(shared["points"]) + 1),), "count": ()})


def _finish(asked: Arrays, total: Arrays) -> Arrays:
    """Fit the kernel's variance and the noise to the total, which costs no further privacy."""
    weighted = unpack_symmetric(total["moments"].cpu())
    moments, blur = weighted / _weights(weighted), float(total[VARIANCE]) / 2
    count = max(float(total["count"]) / _COUNT, 1.0)
    values, directions = torch.linalg.eigh(moments[:-1, :-1])
    # Noise alone reaches the edge of Wigner's semicircle, and inflates what lies beyond it.
    edge = 2 * math.sqrt(blur * len(values))
    gram = torch.where(values > edge, (values + (values**2 - edge**2).sqrt()) / 2, 0.0)
    mean, variance, scale, error = _fit(
        gram, directions.T @ moments[-1, :-1], moments[-1, -1], count, blur
    )
    # The rows' errors have the posterior's own in them, so the two are made to add up to that. A
    # kernel that no row chose can overstate the posterior's, which then gets half.
    latent = max(scale - float((scale - variance) @ gram) / count, float(variance @ gram) / count)
    share = min(error / (2 * latent), 1.0) if latent else 1.0
    scale, variance, noise = share * scale, share * variance, error - share * latent

    prior = Prior.from_blueprint(asked["blueprint"], asked["hyperparameters"])
    feature_unit, target_unit = asked["units"].tolist()
    prior = _rescaled(prior, scale * (target_unit / feature_unit) ** 2)
    root = cholesky((directions * variance / scale) @ directions.T)
    posterior = Posterior(Basis(prior, asked["points"]), directions @ mean / scale**0.5, root)
    fused = write_fused(FusedGP(posterior, mean.new_tensor(noise * target_unit**2)))
    about = {"counts": torch.zeros(len(mean), dtype=torch.int64), "privacy": asked["privacy"]}
    return fused | about | MODES["posterior"].write() | write_names(read_names(total))


def _fit(
    gram: Tensor, projection: Tensor, squares: Tensor, count: float, blur: float
) -> tuple[Tensor, Tensor, float, float]:
    """Return the weights' means and variances, (M,), their prior's, and the mean squared error.

    Along each eigenvector, projection = gram·weight + error. The error has the rows' noise, and the
    variance `blur` from the projection itself and from each entry of the Gram matrix.
    """
    scales = torch.logspace(-5, 2, 71, dtype=gram.dtype)[:, None]
    noise, length = float(squares.clamp_min(blur**0.5)) / count, 0.0
    for _ in range(10):
        error = noise * gram + blur * (1 + length)
        spread = scales * gram**2 + error
        scale = float(scales[(spread.log() + projection**2 / spread).sum(1).argmin()])
        variance = 1 / (1 / scale + gram**2 / error)
        mean = variance * gram * projection / error
        length = float(mean @ mean)
        misfit = squares - 2 * mean @ projection + (mean**2 + 2 * variance) @ gram
        # That sum is noisy too, so its expectation is taken given that it is positive.
        deviation = math.sqrt(2 * blur) * (1 + length)
        z = misfit / deviation
        hazard = (-(z**2) / 2 - torch.special.log_ndtr(z)).exp() / math.sqrt(2 * math.pi)
        noise = float(misfit + deviation * hazard) / count
    return mean, variance, scale, noise


def _rescaled(prior: Prior, factor: float) -> Prior:
    scaled = prior.at(prior.hyperparameters)
    scaled.process.kernel.raw_outputscale.data += math.log(factor)
    return scaled


def _stage(asked: Arrays) -> Sum:
    return Sum(
        "private",
        request=lambda state: asked,
        statistics=_statistics,
        check=_check,
        finish=lambda state, total: _finish(asked, total),
        sensitivity=SENSITIVITY,
    )


class PrivateAggregator(Program):
    """Fits a GP regression under differential privacy, in one round, with `PrivateClient`s.

    None of the arguments may have been chosen by looking at the rows.

    Args:
        bounds: The least and the greatest inputs, each (D,). Rows are clipped to them. If they are
            pandas Series, a site's columns are picked by their names.
        target_bounds: The least and the greatest target.
        epsilon: What the round costs each site, with `delta`.
        delta: The chance that the bound of `epsilon` fails.
        num_inducing: How many points to spread over the bounds, up to 1,000.
        like: A sparse GP that was fitted on public data, whose points, mean and kernel are used.
            Its kernel must be a `ScaleKernel` of GPyTorch's own. By default it is an RBF.
    """

    def __init__(
        self,
        bounds: tuple[Any, Any],
        target_bounds: tuple[float, float],
        epsilon: float,
        delta: float = 1e-6,
        *,
        num_inducing: int = 100,
        like: Any = None,
    ) -> None:
        require_budget(epsilon, delta)
        self.epsilon, self.delta = epsilon, delta
        self.num_inducing = require_count(num_inducing, "num_inducing", most=_MOST_POINTS)
        self.bounds, names = _named_bounds(bounds, like)
        self.target_bounds = _as_bounds(target_bounds, "target_bounds")
        if self.target_bounds.shape != (2, 1):
            raise InputError("target_bounds: expected two numbers.")
        low, high = self.target_bounds[:, 0]
        prior, points = _public(like or self._default_model(), self.bounds.shape[1])
        probes = torch.cat([points, self.bounds])
        reach = torch.maximum(high - prior.mean(probes), prior.mean(probes) - low)
        asked = {**write_prior(prior, points, None), **Privacy(epsilon, delta).write()}
        asked |= write_names(names)
        asked |= {"points": points, "bounds": self.bounds, "targets": self.target_bounds[:, 0]}
        asked["units"] = torch.stack([prior.variance(probes).max().sqrt(), reach.max()])
        super().__init__([_stage(asked)])
        opendp()

    def _default_model(self) -> SparseGP:
        (low, high), width = self.bounds, self.bounds.shape[1]
        spread = torch.quasirandom.SobolEngine(width, True, seed=0).draw(self.num_inducing)
        model = SparseGP(low + (high - low) * spread.double())
        model.mean_module.constant = self.target_bounds.mean()
        model.covar_module.base_kernel.lengthscale = _LENGTHSCALE * width**0.5 * (high - low)
        return model


class PrivateClient(Site):
    """Answers a `PrivateAggregator`, and nothing else. Each reply is noised.

    Args:
        x: Inputs, (N, D).
        y: Targets, (N,).
        groups: Whose each row is, (N,). A person is then protected, and weighs as one row.
        policy: The site's rules, with its whole budget as `epsilon` and `delta`.
    """

    def __init__(self, x: Any, y: Any, *, groups: Any = None, policy: Policy | None = None) -> None:
        inputs, targets = as_rows(x, y)
        people = number_people(groups, len(inputs))
        weights = inputs.new_tensor(1 / np.bincount(people)[people])
        rows = _Rows(inputs, targets, weights, column_names(x))
        super().__init__([_stage({})], rows, policy=policy)


def fuse_private(
    data: Iterable[tuple[Any, Any]],
    bounds: tuple[Any, Any],
    target_bounds: tuple[float, float],
    epsilon: float = 1.0,
    delta: float = 1e-6,
    *,
    groups: Iterable[Any] | None = None,
    **options: Any,
) -> FusedGP:
    """Fit one GP regression to sites' rows, with (ε, δ)-differential privacy for each row.

    Args:
        data: One pair (x, y) a site.
        bounds: As for `PrivateAggregator`, as are the next three.
        target_bounds: The least and the greatest target.
        epsilon: The privacy loss.
        delta: The chance that the bound fails.
        groups: For each site, whose each row is.
        **options: For `PrivateAggregator`, such as `like`.
    """

    def client(rows: Any, people: Any) -> PrivateClient:
        if not (isinstance(rows, tuple | list) and len(rows) == 2):
            raise InputError(f"data: expected a pair (x, y), got {type(rows).__name__}.")
        return PrivateClient(*rows, groups=people, policy=Policy(epsilon=epsilon, delta=delta))

    aggregator = PrivateAggregator(bounds, target_bounds, epsilon, delta, **options)
    return FusedGP.from_arrays(run_rounds(aggregator, make_clients(client, data, groups=groups)))


def _named_bounds(bounds: Any, like: Any) -> tuple[Tensor, list[str] | None]:
    """Return the bounds, in the order of `like`'s columns, and any names that either gives."""
    names = like and (like if isinstance(like, FusedGP) else open_model(like)).feature_names
    if isinstance(bounds, tuple | list) and bounds and all(hasattr(b, "to_frame") for b in bounds):
        rows = [edge.to_frame().T for edge in bounds]
        names = names or column_names(rows[0])
        bounds = [by_name(row, names, "bounds") for row in rows]
    return _as_bounds(bounds, "bounds"), names


def _as_bounds(bounds: Any, name: str) -> Tensor:
    """Return the least and the greatest values, (2, D)."""
    if not isinstance(bounds, tuple | list | np.ndarray | Tensor) or len(bounds) != 2:
        raise InputError(f"{name}: expected a pair (low, high).")
    low, high = (as_numbers(edge, name).detach().cpu().reshape(-1) for edge in bounds)
    if low.shape != high.shape or not (low < high).all():
        raise InputError(f"{name}: expected as many lows as highs, each below its high.")
    return torch.stack([low, high])


def _public(model: Any, width: int) -> tuple[Prior, Tensor]:
    if isinstance(model, FusedGP):
        prior, points = model._prior, model.inducing_points
    else:
        prior, points = (view := open_model(model)).prior(), view.points
    is_scaled = isinstance(getattr(prior.process, "kernel", None), gpytorch.kernels.ScaleKernel)
    if "custom" in prior.blueprint or prior.tasks or prior.width != width or not is_scaled:
        raise InputError(
            f"like: expected a GP of {width} inputs and one output, with GPyTorch's own mean and "
            "a ScaleKernel around its own kernels."
        )
    return prior.at(prior.hyperparameters.cpu()), points.cpu()
