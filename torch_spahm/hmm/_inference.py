"""Coordinate ascent on the variational bound, for a fixed number of states."""

from dataclasses import dataclass

import numpy as np

from torch_spahm.hmm._chain import LEAST_TRANSITION, forward_backward
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._transitions import TransitionPrior
from torch_spahm.hmm._windows import Windows

_FIRST_REFITS = 2


@dataclass(frozen=True)
class Fit:
    """A distribution over paths, which fixes the best one over parameters, and the priors.

    Attributes:
        data: The training frames.
        states: (T, K) each frame's probability of each state.
        scatter: (K, 1 + W, 1 + W) each state's expected statistics.
        counts: (K + 1, K) the expected transitions and first states.
        bound: A lower bound on log p(frames, β), in the frames' own units; -inf for a guess.
    """

    data: Windows
    states: np.ndarray
    scatter: np.ndarray
    counts: np.ndarray
    emissions: EmissionPrior
    transitions: TransitionPrior
    bound: float = -np.inf

    @property
    def sizes(self) -> np.ndarray:
        return self.scatter[:, 0, 0]

    @classmethod
    def guess(
        cls,
        data: Windows,
        states: np.ndarray,
        emissions: EmissionPrior,
        transitions: TransitionPrior,
    ) -> "Fit":
        """Start from a soft labelling, (T, K), whose rows may sum to less than 1."""
        firsts, laters = data.time.firsts, data.time.laters
        counts = np.vstack([states[laters - 1].T @ states[laters], states[firsts].sum(0)])
        transitions = transitions.resized(states.shape[1])
        for _ in range(_FIRST_REFITS):
            transitions = transitions.refit(counts)
        return cls(data, states, _scatter(data, states), counts, emissions, transitions)

    def step(self) -> "Fit":
        """Update the paths, the parameters and the priors in turn. The bound cannot fall."""
        data = self.data
        log_weights = self.transitions.expected_log(self.counts).clip(np.log(LEAST_TRANSITION))
        log_emissions = data.log_densities(self.emissions.expected_log_density(self.scatter))
        states, counts, total = forward_backward(np.exp(log_weights), log_emissions, data.time)
        entropy = total - (counts * log_weights).sum() - (states * log_emissions).sum()

        scatter = _scatter(data, states)
        emissions, transitions = self.emissions.refit(scatter), self.transitions.refit(counts)
        # At their optimum, the parameters' terms add up to the evidence of the expected statistics.
        bound = emissions.log_evidence(scatter).sum() + data.log_jacobian + entropy
        bound += transitions.log_evidence(counts) + transitions.log_prior()
        return Fit(data, states, scatter, counts, emissions, transitions, float(bound))


def _scatter(data: Windows, states: np.ndarray) -> np.ndarray:
    return np.stack([data.scatter(weights) for weights in states.T])
