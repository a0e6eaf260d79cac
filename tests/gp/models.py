"""Models as GPyTorch's tutorials write them, and small made-up data for them."""

import gpytorch
import torch
from gpytorch import kernels, means, variational
from gpytorch.distributions import MultivariateNormal

WHITENED = variational.VariationalStrategy
UNWHITENED = variational.UnwhitenedVariationalStrategy
CHOLESKY = variational.CholeskyVariationalDistribution
NATURAL = variational.NaturalVariationalDistribution
TRIL_NATURAL = variational.TrilNaturalVariationalDistribution
MEAN_FIELD = variational.MeanFieldVariationalDistribution
DELTA = variational.DeltaVariationalDistribution

NOISE = 0.04


def grid(low, high, count):
    return torch.linspace(low, high, count, dtype=torch.float64)[:, None]


def curve(x):
    return 2 + torch.sin(2 * x[:, 0])


def rows(low, high, count=60, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = low + (high - low) * torch.rand(count, 1, generator=generator, dtype=torch.float64)
    return x, curve(x) + NOISE**0.5 * torch.randn(count, generator=generator, dtype=x.dtype)


def rbf(lengthscale=0.8, batch=()):
    batch = torch.Size(batch)
    kernel = kernels.ScaleKernel(kernels.RBFKernel(batch_shape=batch), batch_shape=batch).double()
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, 1.5
    return kernel


def constant(value=1.5, batch=()):
    mean = means.ConstantMean(batch_shape=torch.Size(batch)).double()
    mean.constant = value
    return mean


def gaussian(noise=NOISE):
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = noise
    return likelihood


class SGPR(gpytorch.models.ExactGP):
    def __init__(self, x, y, points, kernel=None, mean=None, likelihood=None):
        super().__init__(x, y, likelihood or gaussian())
        self.trend = mean or constant()
        self.base = kernel or rbf()
        self.sparse = kernels.InducingPointKernel(self.base, points, self.likelihood)

    def forward(self, x):
        return MultivariateNormal(self.trend(x), self.sparse(x))


class Dense(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel=None, likelihood=None):
        super().__init__(x, y, likelihood or gaussian())
        self.trend, self.similarity = constant(), kernel or rbf()

    def forward(self, x):
        return MultivariateNormal(self.trend(x), self.similarity(x))


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(
        self,
        points,
        strategy=WHITENED,
        distribution=CHOLESKY,
        kernel=None,
        mean=None,
        learn=True,
        batch=(),
        wrap=lambda strategy: strategy,
    ):
        q = distribution(points.shape[-2], batch_shape=torch.Size(batch))
        super().__init__(wrap(strategy(self, points, q, learn_inducing_locations=learn)))
        self.similarity = kernel or rbf(batch=batch)
        self.trend = mean or constant(batch=batch)
        self.double()

    def forward(self, x):
        return MultivariateNormal(self.trend(x), self.similarity(x))


def train_exactly(model, x, y, noise=NOISE):
    """Set q to its optimum by the textbook formula, for targets (N,) or (T, N)."""
    strategy = getattr(model.variational_strategy, "base_variational_strategy", None)
    strategy = strategy or model.variational_strategy
    q, z = strategy._variational_distribution, strategy.inducing_points
    count = z.shape[-2]
    with torch.no_grad():
        joint = model.forward(torch.cat([z, x.expand(*z.shape[:-2], -1, -1)], dim=-2))
        k, eye = joint.covariance_matrix, torch.eye(count).to(z)
        lower = torch.linalg.cholesky(k[..., :count, :count] + strategy.jitter_val * eye)
        a = torch.linalg.solve(lower, k[..., :count, count:])
        covariance = torch.linalg.inv(eye + a @ a.mT / noise)
        mean = covariance @ a @ (y - joint.mean[..., count:])[..., None] / noise
        if isinstance(strategy, UNWHITENED):
            mean = joint.mean[..., :count, None] + lower @ mean
            covariance = lower @ covariance @ lower.mT
        precision, root = torch.linalg.inv(covariance), torch.linalg.cholesky(covariance)
        values = {
            "variational_mean": mean[..., 0],
            "chol_variational_covar": root,
            "_variational_stddev": precision.diagonal(dim1=-2, dim2=-1).rsqrt(),
            "natural_vec": (precision @ mean)[..., 0],
            "natural_mat": -precision / 2,
            "natural_tril_mat": torch.linalg.inv(root).tril(),
        }
        for name, parameter in q.named_parameters():
            parameter.copy_(values[name])
    strategy.variational_params_initialized.fill_(1)
    return model.eval()


def svgp(low=0, high=3, count=7, seed=0, **options):
    return train_exactly(SVGP(grid(low, high, count), **options), *rows(low, high, seed=seed))


def sgpr(low=0, high=3, count=7, seed=0, **options):
    return SGPR(*rows(low, high, seed=seed), grid(low, high, count), **options).eval()


def dense(low=0, high=3, seed=0, **options):
    return Dense(*rows(low, high, seed=seed), **options).eval()


def moments(distribution):
    return torch.stack([distribution.mean, distribution.variance]).detach()


def assert_close(got, expected, atol):
    torch.testing.assert_close(got, expected, atol=atol, rtol=0, check_dtype=False)


def snapshot(model):
    """Everything that a refused call must leave alone, comparable with ==."""
    return (
        {name: value.tolist() for name, value in model.state_dict().items()},
        [id(parameter) for parameter in model.parameters()],
        [(type(module), module.training) for module in model.modules()],
    )
