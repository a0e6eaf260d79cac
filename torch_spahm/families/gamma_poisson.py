"""The family for counts of independent events."""

from collections.abc import Mapping

from torch import Tensor
from torch.distributions import constraints

from torch_spahm.families._hyperparameters import hyperparameter
from torch_spahm.families._special import log_rising_factorials
from torch_spahm.families.exponential import ExponentialFamily, unpack


class GammaPoisson(ExponentialFamily):
    """θ ~ Gamma(shape, rate) and v ~ Poisson(θ), by column. Global atoms are the rates θ.

    Attributes:
        shape: A number or (D,). Learned if None.
        rate: A number or (D,). Learned if None. The global atoms average shape / rate.
    """

    support = constraints.nonnegative_integer
    shape: Tensor = hyperparameter()
    rate: Tensor = hyperparameter()

    def guess(self, atoms: Tensor) -> Mapping[str, Tensor | float]:
        mean = (atoms.sum(0) + 0.5) / len(atoms)
        rate = mean / (atoms.var(0, correction=0) - mean).maximum(0.1 * mean)
        return {"shape": mean * rate, "rate": rate}

    def log_base_measure(self, atoms: Tensor) -> Tensor:
        return -(atoms + 1).lgamma().sum(1)

    def log_normalizer(self, count: Tensor, total: Tensor) -> Tensor:
        shape, rate = self.shape + total, self.rate + count
        return (shape.lgamma() - shape * rate.log()).sum(-1)

    def posterior_mean(self, count: Tensor, total: Tensor) -> Tensor:
        return (self.shape + total) / (self.rate + count)

    def log_predictive(self, atoms: Tensor, blocks: Tensor) -> Tensor:
        family, (count, _, total) = self._complete(blocks), unpack(blocks)
        _, log_h, events = unpack(atoms)
        shape, rate = family.shape + total, (family.rate + count).expand_as(total)
        no_events = -(shape * rate.reciprocal().log1p()).sum(-1).unsqueeze(-2)
        return log_rising_factorials(shape, events) - events @ rate.log1p().mT + no_events + log_h
