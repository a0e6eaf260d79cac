"""The sticky hierarchical Dirichlet process prior on transitions.

    β ~ GEM(γ)      row k ~ Dirichlet(αβ + κ·δ_k)      first state ~ Dirichlet(αβ)

Counts are (K + 1, K), with the sequences' first states in the last row. The infinitely many
unused states keep the rest of β, so nothing is truncated but the paths.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import digamma, gammaln


@dataclass(frozen=True)
class TransitionPrior:
    """α, κ and γ, with a point estimate of β for the K states in use.

    The estimate is the mode in the logits of the stick's fractions. There every state's density
    is below 1, so a state that explains nothing lowers the bound.
    """

    concentration: float
    stickiness: float
    novelty: float
    popularity: np.ndarray

    def resized(self, num_states: int) -> "TransitionPrior":
        return replace(self, popularity=np.full(num_states, 1 / (num_states + 1)))

    def log_evidence(self, counts: np.ndarray) -> float:
        """Return log p(transitions | β), with the rows integrated out."""
        cells, totals = self._pseudocounts()
        rows = gammaln(totals) - gammaln(totals + counts.sum(1))
        return float((gammaln(cells + counts) - gammaln(cells)).sum() + rows.sum())

    def log_prior(self) -> float:
        """Return log p(β), with the stick broken from the largest state down."""
        pieces = np.sort(self.popularity)[::-1]
        fractions = pieces / (1 - pieces.cumsum() + pieces)
        return float((np.log(self.novelty * fractions) + self.novelty * np.log1p(-fractions)).sum())

    def expected_log(self, counts: np.ndarray) -> np.ndarray:
        cells, totals = self._pseudocounts()
        return digamma(cells + counts) - digamma(totals + counts.sum(1))[:, None]

    def estimate(self, counts: np.ndarray) -> np.ndarray:
        """Return the posterior mean of each row, given that it stays among the states in use."""
        cells = self._pseudocounts()[0] + counts
        return cells / cells.sum(1, keepdims=True)

    def refit(self, counts: np.ndarray) -> "TransitionPrior":
        """Take an EM step on β, through the Chinese restaurant franchise's expected tables."""
        cells, _ = self._pseudocounts()
        slopes = (digamma(cells + counts) - digamma(cells)).sum(0)
        tables = self.concentration * self.popularity * slopes
        order = np.argsort(-tables)
        fractions = (1 + tables[order]) / (1 + self.novelty + tables[order][::-1].cumsum()[::-1])
        popularity = np.empty_like(fractions)
        popularity[order] = fractions * np.append(1, (1 - fractions[:-1]).cumprod())
        # Only whole counts guarantee that the step is uphill.
        steps = (self, replace(self, popularity=popularity))
        return max(steps, key=lambda prior: prior.log_evidence(counts) + prior.log_prior())

    def _pseudocounts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the Dirichlets' parameters, (K + 1, K), and their totals over all states."""
        sticky = self.stickiness * np.eye(len(self.popularity) + 1, len(self.popularity))
        return self.concentration * self.popularity + sticky, self.concentration + sticky.sum(1)
