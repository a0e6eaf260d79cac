"""A small sparse GP for regression, and a quick way to train it."""

from typing import Any, cast

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits
from torch import Tensor

from torch_spahm._checks import require_count
from torch_spahm._columns import column_names, write_names
from torch_spahm._optimize import minimize
from torch_spahm.errors import InputError
from torch_spahm.gp._learners.rbf import (
    JITTER,
    Parameters,
    bound_and_gradient,
)
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.jitter import store_jitter
from torch_spahm.gp._result.fused import FusedGP
from torch_spahm.gp._rows import as_inputs, as_rows

_ROWS_PER_START = 5
_START_NOISE = 0.3
_PRIOR_DEVIATION = np.log(10)  # of a standardised hyperparameter's logarithm: a factor of ten


class SparseGP(gpytorch.models.ApproximateGP):
    """A float64 variational GP with a constant mean and an RBF kernel, one lengthscale a feature.

    It holds its Gaussian `likelihood` and no training rows. `fit_sparse_gp` returns a trained one.

    Args:
        inducing_points: (M, D). A data frame's column names are kept.
    """

    def __init__(self, inducing_points: Any) -> None:
        points = as_inputs(inducing_points, "inducing_points").detach()
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, points, distribution))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(ard_num_dims=points.shape[1])
        )
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood(
            noise_constraint=gpytorch.constraints.Positive()
        )
        self.to(points)
        store_jitter(self.variational_strategy, 1e-6)
        open_model(self).feature_names = column_names(inducing_points)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    @property
    def feature_names(self) -> list[str] | None:
        """The columns of the inputs, if it was trained on a data frame."""
        return open_model(self).feature_names

    def predict(self, x: Any, *, observation_noise: bool = False) -> MultivariateNormal:
        """Return the posterior at `x` (N, D), as `FusedGP.predict` does, in either mode."""
        view = open_model(self)
        own = FusedGP(view.posterior(), view.noise, about=write_names(view.feature_names))
        return own.predict(x, observation_noise=observation_noise)


def fit_sparse_gp(
    x: Any,
    y: Any,
    num_inducing: int = 50,
    seed: int = 0,
    *,
    max_iterations: int = 300,
    max_rows: int = 20_000,
    min_lengthscales: Any = None,
    max_outputscale: float = np.inf,
) -> SparseGP:
    """Train a `SparseGP` by L-BFGS on the collapsed bound, and return it in eval mode.

    The inducing points, kernel, mean and noise are all learned. The points start at averages of
    several rows, never at a row. Neither x nor y needs scaling; the model works in their units.
    The work is done on the CPU, and the model is put on the device of x.

    Args:
        x: Inputs, (N, D). A data frame's column names are kept.
        y: Targets, (N,).
        num_inducing: How many inducing points, or as many as there are distinct inputs if fewer.
        seed: For the starting points and the subsample.
        max_iterations: The budget of L-BFGS iterations.
        max_rows: The search uses a random subsample of this many rows. The posterior at the
            parameters that it finds always uses every row.
        min_lengthscales: The shortest that each feature's may be, (D,). The model keeps them as a
            constraint, which a server respects.
        max_outputscale: The most that the kernel's variance may be, kept likewise.
    """
    require_count(num_inducing, "num_inducing")
    require_count(max_iterations, "max_iterations")
    require_count(max_rows, "max_rows")
    if not max_outputscale > 0:
        raise InputError(f"max_outputscale: expected a positive variance, got {max_outputscale}.")
    names, (x, y) = column_names(x), as_rows(x, y)
    inputs, x_centre, x_scale = _standardize(x.cpu().numpy())
    targets, y_centre, y_scale = _standardize(y.cpu().numpy())
    least = np.zeros_like(x_scale)
    if min_lengthscales is not None:
        least = as_inputs([[*min_lengthscales]], "min_lengthscales", len(least))[0].cpu().numpy()
    random = np.random.default_rng(seed)
    sample = random.permutation(len(inputs))[:max_rows]

    shortest = np.maximum(1.001 * least / x_scale, 1e-2)  # on its bound, a raw value is infinite
    largest = min(max_outputscale / 1.001 / float(y_scale) ** 2, 1e2)

    # On small matrices, BLAS threads cost more than they save.
    with threadpool_limits(1 if num_inducing * len(sample) < 1e6 else None):
        start = _starting_points(inputs[sample], num_inducing, random)
        rows = inputs[sample], targets[sample]
        found = _maximize_bound(start, *rows, max_iterations, shortest, largest)

    model = SparseGP(found.points * x_scale + x_centre)
    variance = np.exp(found.log_variance) * y_scale**2
    model.mean_module.constant = torch.tensor(found.mean * y_scale + y_centre)
    if max_outputscale < np.inf:
        cap = gpytorch.constraints.Interval(0.0, max_outputscale).double()
        model.covar_module.register_constraint("raw_outputscale", cap)
    model.covar_module.outputscale = torch.tensor(variance)
    lengthscale = np.exp(found.log_lengthscale) * x_scale
    if least.any():
        bound = gpytorch.constraints.GreaterThan(torch.tensor(least)).double()
        model.covar_module.base_kernel.register_constraint("raw_lengthscale", bound)
    model.covar_module.base_kernel.lengthscale = torch.tensor(lengthscale)
    model.likelihood.noise = torch.tensor(np.exp(found.log_noise) * y_scale**2)
    strategy = model.variational_strategy
    store_jitter(strategy, float(JITTER * variance))
    view = open_model(model)
    basis = view.posterior().basis
    sums = row_sums(basis, x.cpu(), y.cpu())
    mean, root = sums.best_q(cast(Tensor, view.noise))
    strategy._variational_distribution.initialize(
        variational_mean=mean, chol_variational_covar=root
    )
    strategy.variational_params_initialized.fill_(1)
    view.feature_names = names
    return model.to(x.device).eval()


def _standardize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    varies = np.ptp(values, axis=0) > 0
    centre = np.where(varies, values.mean(0), values[0])
    scale = np.where(varies, values.std(0), 1.0)
    return (values - centre) / scale, centre, scale


def _starting_points(x: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Spread points over the rows, each the blurred average of a k-means centre's neighbours."""
    from sklearn.cluster import KMeans  # slow to import, and most processes never train

    count = min(count, len(np.unique(x, axis=0)))
    search = KMeans(count, n_init=1, max_iter=10, random_state=int(random.integers(2**31)))
    centres = search.fit(x).cluster_centers_
    _, nearest = KDTree(x).query(centres, k=range(1, min(_ROWS_PER_START, len(x)) + 1))
    return x[nearest].mean(1) + 0.02 * random.standard_normal(centres.shape)


def _maximize_bound(
    points: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    max_iterations: int,
    shortest: np.ndarray,
    largest: float,
) -> Parameters:
    width = x.shape[1]
    # Every row bears on a hyperparameter and few on a point, so their curvatures differ widely.
    stretch = np.concatenate([np.full(points.size, np.sqrt(len(points))), np.ones(width + 3)])

    def pack(parameters: Parameters) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in parameters])

    def unpack(vector: np.ndarray) -> Parameters:
        z, lengthscale, rest = np.split(vector * stretch, [points.size, points.size + width])
        return Parameters(z.reshape(points.shape), lengthscale, *rest)

    usual = pack(Parameters(0 * points, np.zeros(width), 0.0, np.log(_START_NOISE), 0.0))
    is_logarithm = pack(Parameters(0 * points, np.ones(width), 1.0, 1.0, 0.0))

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        bound, gradient = bound_and_gradient(unpack(vector), x, y)
        # A handful of rows fit no signal or no noise best, and a weak prior rules both out.
        pull = (vector - usual) * is_logarithm / _PRIOR_DEVIATION**2
        value = bound - pull @ (vector - usual) / 2
        return -value / len(x), (pull - pack(gradient) * stretch) / len(x)

    # Along a feature that hardly matters, unbounded points drift far from the rows they stand for.
    # They stay on a constant column, unless that would make a point the site's only row.
    varies = np.ptp(x, axis=0) > 0
    edges = np.stack([x.min(0), x.max(0)]) + [[-0.1], [0.1]] * (varies | ~varies.any())
    low, high = (np.broadcast_to(edge, points.shape) for edge in edges)
    lower = Parameters(low, np.log(shortest), np.log(min(1e-6, largest)), np.log(1e-6), -10.0)
    upper = Parameters(high, np.log(shortest.clip(1e3)), np.log(largest), np.log(1e1), 10.0)
    # Start where neighbouring points are well correlated, whatever their number and dimension.
    spacing = np.median(KDTree(points).query(points, k=2)[0][:, 1]) if len(points) > 1 else 1.0
    start = Parameters(points, np.full(width, np.log(2 * spacing)), 0.0, np.log(_START_NOISE), 0.0)
    first, least, most = (pack(each) / stretch for each in (start, lower, upper))
    options = {"maxiter": max_iterations, "maxcor": 20, "ftol": 1e-8, "gtol": 1e-7}
    return unpack(minimize(loss, [first.clip(least, most)], least, most, **options)[0])
