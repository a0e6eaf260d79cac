"""The Dirichlet-multinomial likelihood of the superpixels' histograms."""

from collections.abc import Sequence

import numpy as np
import torch

from torch_spahm.families import DirichletMultinomial, Product

_RARE = 1e-4


class Appearance:
    """Each segment draws its superpixels' histograms from distributions of its own.

    Args:
        histograms: For each cue, (N, B) rows that sum to 1.
        draws: For each cue, how many draws a superpixel's histogram counts as.
        strength: The total of each Dirichlet prior, whose mean is the image's own histogram.
        power: Multiplies every log likelihood.
    """

    def __init__(
        self,
        histograms: Sequence[np.ndarray],
        draws: Sequence[float],
        strength: float,
        power: float,
    ) -> None:
        self._power = power
        # An image uses a small part of the colour space, and the other bins would only cost time.
        counts = [
            torch.from_numpy(worth * shares[:, shares.mean(0) > _RARE])
            for shares, worth in zip(histograms, draws, strict=True)
        ]
        self._priors = [strength * own.sum(0) / own.sum() for own in counts]
        self._family = Product(
            [(DirichletMultinomial(concentration=prior), len(prior)) for prior in self._priors]
        )
        self._counts = counts
        self._statistics = self._family.statistics(torch.cat(counts, dim=1))
        self._known: dict[bytes, float] = {}

    def log_likelihood(self, labels: np.ndarray) -> float:
        """Return the log marginal likelihood of `labels`, (N,). It remembers each segment's."""
        members = labels == np.arange(labels.max() + 1)[:, None]
        keys = [own.tobytes() for own in np.packbits(members, axis=1)]
        if new := [k for k, key in enumerate(keys) if key not in self._known]:
            found = self._log_marginals(self._blocks(members[new]))
            self._known.update(zip([keys[k] for k in new], found, strict=True))
        return sum(self._known[key] for key in keys)

    def merge_gains(self, labels: np.ndarray, k: int) -> np.ndarray:
        """Return what joining segment k to each other one would add to the likelihood, (K,)."""
        blocks = self._blocks(labels == np.arange(labels.max() + 1)[:, None])
        alone, joined = self._log_marginals(torch.stack([blocks, blocks + blocks[k]]))
        return joined - alone - alone[k]

    def fits(self, members: np.ndarray) -> np.ndarray:
        """Return E log p(superpixel | segment), (N, K), given weights of membership, (N, K).

        It leaves out a term that is the same for every segment.
        """
        weights, total = torch.from_numpy(members.astype(float)), torch.zeros(())
        for prior, counts in zip(self._priors, self._counts, strict=True):
            posterior = prior + weights.T @ counts
            total = total + counts @ (posterior.digamma() - posterior.sum(1, True).digamma()).T
        return self._power * total.numpy()

    def _blocks(self, members: np.ndarray) -> torch.Tensor:
        """Map masks, (K, N), to the segments' statistics, (K, S), which add up in a merge."""
        return torch.from_numpy(members.astype(float)) @ self._statistics

    def _log_marginals(self, blocks: torch.Tensor) -> np.ndarray:
        return self._power * self._family.log_marginal(blocks).numpy()
