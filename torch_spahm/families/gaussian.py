"""The Gaussian family: θ ~ N(mean, prior_variance) and v ~ N(θ, noise_variance), by column."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families import _scales
from torch_spahm.families._gaussian_learner import GaussianLearner
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families.base import Family, Learner

PerColumn = float | Sequence[float] | Tensor

_NAMES = ("mean", "prior_variance", "noise_variance")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gaussian(Family):
    """Real-valued atoms with independent columns.

    Each argument is a number or one value a column, (D,). One left as None is learned for each
    column, so the columns need not share units. A fusion's `family` has all three as tensors.

    Attributes:
        mean: μ0, the centre of the global atoms.
        prior_variance: σ0², the variance of the global atoms around `mean`.
        noise_variance: σ², the variance of clients' copies around their global atom.
    """

    mean: PerColumn | None = None
    prior_variance: PerColumn | None = None
    noise_variance: PerColumn | None = None

    def __post_init__(self) -> None:
        for name in _NAMES:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked(name, value))

    def statistics(self, atoms: Tensor) -> Tensor:
        return self._complete(atoms.shape[-1], atoms.device).statistics(atoms)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        return self._complete(blocks.shape[-1] // 2, blocks.device).log_marginal(blocks)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        return self._complete(blocks.shape[-1] // 2, blocks.device).log_predictive(atoms, blocks)

    def estimate(self, blocks: Tensor) -> Tensor:
        return self._complete(blocks.shape[-1] // 2, blocks.device).estimate(blocks)

    def _alone(self, atoms: Tensor) -> Tensor:
        return atoms

    def _outliers(self, atoms: Tensor) -> Tensor:
        if self.prior_variance is None:
            return _scales.lone_outliers(atoms)
        return super()._outliers(atoms)

    def _learner(self, atoms: Tensor, owners: Tensor) -> Learner:
        mean, prior, noise = self._columns(atoms.shape[1], atoms.device)
        return GaussianLearner(atoms, owners, mean, prior, noise, publish=Gaussian)

    def _columns(self, width: int, device: torch.device) -> list[Tensor | None]:
        columns: list[Tensor | None] = []
        for name in _NAMES:
            value = getattr(self, name)
            if value is not None and value.numel() not in (1, width):
                raise InputError(
                    f"Gaussian: expected {name} to hold 1 value or {width}, one for each column "
                    f"of the atoms, got {value.numel()}."
                )
            columns.append(None if value is None else value.to(device).expand(width))
        return columns

    def _complete(self, width: int, device: torch.device) -> CentredGaussian:
        mean, prior, noise = self._columns(width, device)
        if mean is None or prior is None or noise is None:
            raise InputError("This Gaussian has values yet to learn. Use a fusion's `family`.")
        return CentredGaussian(mean, torch.zeros_like(mean), prior, noise)


def _checked(name: str, value: PerColumn) -> Tensor:
    device = value.device if isinstance(value, Tensor) else "cpu"
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64, device=device).detach().clone()
    except (TypeError, ValueError) as error:
        raise InputError(f"Gaussian: expected {name} to be numbers, got {value!r}.") from error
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
