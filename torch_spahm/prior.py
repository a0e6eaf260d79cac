"""The Beta-Bernoulli process prior on which clients hold which global atoms."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.special import betaln

from torch_spahm.errors import InputError

__all__ = ["BetaBernoulli"]

# The likelihood of α peaks at 0 when every client holds every atom, and at ∞ when none is shared.
_LOG_CONCENTRATION_RANGE = (math.log(1e-2), math.log(1e6))


@dataclass(frozen=True, kw_only=True)
class BetaBernoulli:
    """The two-parameter Indian buffet process. A value left as None is learned.

    Attributes:
        concentration: α. The larger it is, the less the clients share: two clients have a
            fraction 1 / (1 + α) of their atoms in common, on average.
        mass: γ, the expected number of atoms of one client.
    """

    concentration: float | None = None
    mass: float | None = None

    def __post_init__(self) -> None:
        for name in ("concentration", "mass"):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, Real) or not 1e-9 <= float(value) <= 1e9:
                raise InputError(
                    f"BetaBernoulli: expected {name} between 1e-9 and 1e9, got {value!r}. "
                    "Leave it as None to learn it."
                )
            object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class BlockPrior:
    """The prior for J clients, tabulated by block size m.

    Attributes:
        scores: (J + 1,) a block's term in the log joint; 0 for an empty one.
        gains: (J + 1,) ``scores[m + 1] - scores[m]``; -inf for a full block.
        constant: The term -γ Σ_j α / (α + j - 1), which no assignment changes.
    """

    concentration: float
    mass: float
    scores: NDArray[np.float64]
    gains: NDArray[np.float64]
    constant: float

    @classmethod
    def tabulate(cls, concentration: float, mass: float, num_clients: int) -> "BlockPrior":
        sizes = np.arange(1, num_clients + 1)
        scores = np.zeros(num_clients + 1)
        scores[1:] = math.log(concentration * mass) + betaln(
            sizes, concentration + (num_clients - sizes)
        )
        gains = np.append(scores[1:] - scores[:-1], -np.inf)
        constant = -mass * _harmonic(concentration, num_clients)
        return cls(concentration, mass, scores, gains, constant)

    @classmethod
    def fit(cls, given: BetaBernoulli, counts: NDArray[np.int64], num_clients: int) -> "BlockPrior":
        """Maximise the prior of blocks of sizes `counts`, (L,), over what `given` leaves free."""
        concentration = given.concentration or _best_concentration(counts, num_clients, given.mass)
        mass = given.mass or len(counts) / _harmonic(concentration, num_clients)
        return cls.tabulate(concentration, mass, num_clients)


def _harmonic(concentration: float, num_clients: int) -> float:
    """Σ_j α / (α + j - 1): the expected number of global atoms, per unit of mass."""
    return float((concentration / (concentration + np.arange(num_clients))).sum())


def _best_concentration(counts: NDArray[np.int64], num_clients: int, mass: float | None) -> float:
    if num_clients == 1:
        return 1.0  # α drops out of the prior
    # A block of m has the factors 1 / (α + j) for the last m of j = 0, ..., J - 1.
    earlier = np.arange(float(num_clients))
    reaching = np.bincount(num_clients - counts, minlength=num_clients).cumsum().astype(float)

    def slope(log_concentration: float) -> float:
        alpha = math.exp(log_concentration)
        inverse = 1 / (alpha + earlier)
        gamma = mass or len(counts) / (alpha * np.add.reduce(inverse))
        return len(counts) - alpha * (
            reaching.dot(inverse) + gamma * earlier.dot(inverse * inverse)
        )

    low, high = _LOG_CONCENTRATION_RANGE
    if slope(low) <= 0:
        return math.exp(low)
    if reaching[-2] == 0 or slope(high) >= 0:
        return math.exp(high)
    return math.exp(brentq(slope, low, high, xtol=1e-6))
