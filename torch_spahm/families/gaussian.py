"""The Gaussian family: θ ~ N(mean, prior_variance) and v ~ N(θ, noise_variance), by column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families._covariance import Covariance, Spread
from torch_spahm.families._gaussian_correlated import CorrelatedGaussian
from torch_spahm.families._gaussian_maths import MAX_WEIGHT, MIN_WEIGHT, CentredGaussian
from torch_spahm.families._gaussian_weighted import WeightedGaussian
from torch_spahm.families._support import Violation, first_violation
from torch_spahm.families.base import Family

PerColumn = float | Sequence[float] | Tensor

_NAMES = ("mean", "prior_variance", "noise_variance")
_FREEDOMS = ("degrees_of_freedom", "client_degrees_of_freedom")
_LOADINGS = ("prior_loadings", "noise_loadings")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gaussian(Family):
    """Real-valued atoms, with noise that may be correlated, heavy-tailed and uneven across clients.

    The mean and the variances are each a number or one value a column, (D,). One left as None is
    learned for each column, so the columns need not share units. A fusion's `family` has all three
    as tensors. If you give `noise_variance`, the noise is a plain Gaussian with that variance,
    unless you give degrees of freedom or loadings too.

    Attributes:
        mean: μ0, the centre of the global atoms.
        prior_variance: σ0², the variance of the global atoms around `mean`.
        noise_variance: σ², the variance of clients' copies around their global atom.
        isotropic: Whether a learned variance is one value for all columns.
        weighted: Whether each local atom ends in one more column, a positive weight w, such as the
            number of points behind a centroid. Its noise variance is then σ² / w. Global atoms
            lack that column. If the weights are precisions, set `noise_variance` to 1.
        degrees_of_freedom: ν. Each copy's noise variance is divided by a draw of its own from
            Gamma(ν/2, ν/2), which makes the noise Student's t. Infinity means no heavy tails.
        client_degrees_of_freedom: Likewise for one draw that all of a client's copies share.
            Infinity means that all clients are equally noisy.
        prior_loadings: (D, r) the correlations of the global atoms' columns with r independent
            factors, or None for independent columns. They need the mean and both variances.
        noise_loadings: Likewise for the noise. Both are learned if neither variance is given.
    """

    mean: PerColumn | None = None
    prior_variance: PerColumn | None = None
    noise_variance: PerColumn | None = None
    isotropic: bool = False
    weighted: bool = False
    degrees_of_freedom: float | Tensor | None = None
    client_degrees_of_freedom: float | Tensor | None = None
    prior_loadings: Tensor | None = None
    noise_loadings: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("isotropic", "weighted"):
            if not isinstance(flag := getattr(self, name), bool):
                raise InputError(f"Gaussian: expected {name} to be True or False, got {flag!r}.")
        for name in _NAMES:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked(name, value))
        for name in _FREEDOMS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked_freedom(name, value))
        for name in _LOADINGS:
            if (value := getattr(self, name)) is not None:
                if any(getattr(self, other) is None for other in _NAMES):
                    raise InputError(f"Gaussian: {name} needs {', '.join(_NAMES)} as well.")
                object.__setattr__(self, name, _checked_loadings(name, value))

    def statistics(self, atoms: Tensor) -> Tensor:
        return formulas(self, atoms.shape[-1] - self.weighted, atoms.device).statistics(atoms)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).log_marginal(blocks)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).log_predictive(atoms, blocks)

    def estimate(self, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).estimate(blocks)

    def violation(self, atoms: Tensor) -> Violation | None:
        if not self.weighted:
            return None
        last, weights = atoms.shape[1] - 1, atoms[:, -1]
        if last == 0:
            return Violation(0, None, "Gaussian expected values and then a weight, got 1 column.")
        found = first_violation(
            (weights >= MIN_WEIGHT) & (weights <= MAX_WEIGHT),
            weights,
            f"Gaussian expected a weight from {MIN_WEIGHT} to {MAX_WEIGHT} in the last column",
            "Leave out atoms that have no weight.",
        )
        return found and found._replace(column=last)

    def _for_blocks(self, blocks: Tensor) -> Family:
        return formulas(self, blocks.shape[-1] // 2 - self.weighted, blocks.device)


def formulas(family: Gaussian, width: int, device: torch.device) -> Family:
    """Return the formulas of a family that has all its values, for atoms of `width` values."""
    plain = uncorrelated(family, width, device)
    return CorrelatedGaussian.of(plain, spread_of(family, plain)) if has_loadings(family) else plain


def has_loadings(family: Gaussian) -> bool:
    return family.prior_loadings is not None or family.noise_loadings is not None


def given_columns(family: Gaussian, width: int, device: torch.device) -> list[Tensor | None]:
    """Return the mean and the two variances, each (D,), or None for one that is unset."""
    columns: list[Tensor | None] = []
    for name in _NAMES:
        value = getattr(family, name)
        if value is not None and value.numel() not in (1, width):
            raise InputError(
                f"Gaussian: expected {name} to hold 1 value or {width}, one for each column "
                f"of the atoms, got {value.numel()}."
            )
        columns.append(None if value is None else value.to(device).expand(width))
    return columns


def uncorrelated(family: Gaussian, width: int, device: torch.device) -> CentredGaussian:
    """Return the `formulas` that the family would have without its loadings."""
    mean, prior, noise = given_columns(family, width, device)
    if mean is None or prior is None or noise is None:
        raise InputError("This Gaussian has values yet to learn. Use a fusion's `family`.")
    kind = WeightedGaussian if family.weighted else CentredGaussian
    return kind(mean, torch.zeros_like(mean), prior, noise)


def spread_of(family: Gaussian, plain: CentredGaussian, weight: float = 1) -> Spread:
    """Join the family's loadings to the values of `plain`, for a copy of this weight."""
    values = torch.stack([plain.offset, plain.prior_variance, plain.noise_variance / weight])
    offset, *variances = values.cpu().numpy()
    covariances = []
    for name, variance in zip(_LOADINGS, variances, strict=True):
        if (loadings := getattr(family, name)) is None:
            covariances.append(Covariance.diagonal(variance))
        elif len(loadings) == len(variance):
            covariances.append(Covariance(variance, loadings.cpu().numpy()))
        else:
            raise InputError(
                f"Gaussian: expected {name} to have {len(variance)} rows, one for each column "
                f"of the atoms, got {len(loadings)}."
            )
    return Spread(offset, *covariances)


def _as_tensor(name: str, value: PerColumn) -> Tensor:
    device = value.device if isinstance(value, Tensor) else "cpu"
    try:
        return torch.as_tensor(value, dtype=torch.float64, device=device).detach().clone()
    except (TypeError, ValueError) as error:
        raise InputError(f"Gaussian: expected {name} to be numbers, got {value!r}.") from error


def _checked_freedom(name: str, value: float | Tensor) -> Tensor:
    tensor = _as_tensor(name, value)
    # Past a million, rounding in the gamma prior's constant outweighs the tails.
    if tensor.ndim or not (0.1 <= tensor <= 1e6 or tensor == math.inf):
        raise InputError(
            f"Gaussian: expected {name} to be a number from 0.1 to 1e6, or infinity, got {value!r}."
        )
    return tensor


def _checked_loadings(name: str, value: Tensor) -> Tensor:
    tensor = _as_tensor(name, value)
    if tensor.ndim != 2 or not (tensor.square().sum(1) < 1).all():
        raise InputError(
            f"Gaussian: expected {name} to be of shape (D, r), with rows shorter than 1, "
            f"got {value!r}."
        )
    return tensor


def _checked(name: str, value: PerColumn) -> Tensor:
    tensor = _as_tensor(name, value)
    if tensor.ndim > 1:
        raise InputError(
            f"Gaussian: expected {name} to be a number or of shape (D,), "
            f"got shape {tuple(tensor.shape)}."
        )
    low, high = (-1e60, 1e60) if name == "mean" else (1e-150, 1e150)
    if not ((tensor >= low) & (tensor <= high)).all():
        raise InputError(
            f"Gaussian: expected {name} between {low} and {high}, got {value!r}. "
            "Leave it as None to learn it."
        )
    return tensor
