"""The Gaussian family: θ ~ N(mean, prior_variance) and v ~ N(θ, noise_variance), by column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families import _scales
from torch_spahm.families._gaussian_learner import GaussianLearner
from torch_spahm.families._gaussian_maths import CentredGaussian
from torch_spahm.families._gaussian_weighted import MAX_WEIGHT, MIN_WEIGHT, WeightedGaussian
from torch_spahm.families._support import Violation, first_violation
from torch_spahm.families.base import Family, Learner

PerColumn = float | Sequence[float] | Tensor

_NAMES = ("mean", "prior_variance", "noise_variance")


@dataclass(frozen=True, eq=False, kw_only=True)
class Gaussian(Family):
    """Real-valued atoms with independent columns.

    The mean and the variances are each a number or one value a column, (D,). One left as None is
    learned for each column, so the columns need not share units. A fusion's `family` has all three
    as tensors. If the copies' noise is heavy-tailed or correlated, the learned `noise_variance` is
    made wider than theirs, so that they still match.

    Attributes:
        mean: μ0, the centre of the global atoms.
        prior_variance: σ0², the variance of the global atoms around `mean`.
        noise_variance: σ², the variance of clients' copies around their global atom.
        isotropic: Whether a learned variance is one value for all columns.
        weighted: Whether each local atom ends in one more column, a positive weight w, such as the
            number of points behind a centroid. Its noise variance is then σ² / w. Global atoms
            lack that column. If the weights are precisions, set `noise_variance` to 1.
    """

    mean: PerColumn | None = None
    prior_variance: PerColumn | None = None
    noise_variance: PerColumn | None = None
    isotropic: bool = False
    weighted: bool = False

    def __post_init__(self) -> None:
        for name in ("isotropic", "weighted"):
            if not isinstance(flag := getattr(self, name), bool):
                raise InputError(f"Gaussian: expected {name} to be True or False, got {flag!r}.")
        for name in _NAMES:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _checked(name, value))

    def statistics(self, atoms: Tensor) -> Tensor:
        return self._complete(atoms.shape[-1] - self.weighted, atoms.device).statistics(atoms)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).log_marginal(blocks)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).log_predictive(atoms, blocks)

    def estimate(self, blocks: Tensor) -> Tensor:
        return self._for_blocks(blocks).estimate(blocks)

    def _violation(self, atoms: Tensor) -> Violation | None:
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

    def _alone(self, atoms: Tensor) -> Tensor:
        return self._values(atoms)

    def _outliers(self, atoms: Tensor) -> Tensor:
        if self.prior_variance is None:
            return _scales.lone_outliers(self._values(atoms))
        return super()._outliers(atoms)

    def _learner(self, atoms: Tensor, owners: Tensor) -> Learner:
        values, weights = self._values(atoms), atoms[:, -1] if self.weighted else None
        mean, prior, noise = self._columns(values.shape[1], atoms.device)
        publish = partial(replace, self)
        return GaussianLearner(values, owners, mean, prior, noise, publish, self.isotropic, weights)

    def _values(self, atoms: Tensor) -> Tensor:
        return atoms[:, :-1] if self.weighted else atoms

    def _for_blocks(self, blocks: Tensor) -> CentredGaussian:
        return self._complete(blocks.shape[-1] // 2 - self.weighted, blocks.device)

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
        kind = WeightedGaussian if self.weighted else CentredGaussian
        return kind(mean, torch.zeros_like(mean), prior, noise)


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
