"""The Beta-Bernoulli likelihood, for atoms of zeros and ones."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributions import constraints

from torch_spahm.families._hyperparameters import Declaration, hyperparameter
from torch_spahm.families.exponential import ExponentialFamily, unpack


class BinaryFeatures(ExponentialFamily):
    """θ ~ Beta(c·mean, c·(1 - mean)) and v ~ Bernoulli(θ), by column. Global atoms are the θ.

    This is a likelihood for the atoms' values. `BetaBernoulli` is the prior on who holds which.

    Attributes:
        mean: The chance of a 1, a number or (D,). If unset, each column's smoothed average.
        concentration: c. The smaller it is, the more that copies agree. Learned if None.
    """

    support = constraints.boolean
    mean: Tensor = Declaration(constraints.interval(1e-12, 1 - 1e-12), refit="never").field()
    concentration: Tensor = hyperparameter(per_column=False, noise=True)

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        return {"mean": (atoms.sum(0) + 0.5) / (len(atoms) + 1)}

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        ones, zeros = self._posterior(count, total)
        return (ones.lgamma() + zeros.lgamma() - (self.concentration + count).lgamma()).sum(-1)

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        return self._posterior(count, total)[0] / (self.concentration + count)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        count, _, total = unpack(blocks)
        ones, zeros = self._complete(blocks)._posterior(count, total)
        all_zeros = (zeros / (ones + zeros)).log().sum(-1).unsqueeze(-2)
        return unpack(atoms)[2] @ (ones / zeros).log().mT + all_zeros

    def _posterior(self, count: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.concentration
        return weight * self.mean + total, weight * (1 - self.mean) + (count - total)
