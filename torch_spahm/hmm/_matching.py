"""Which states are the same: SPAHM, with the emissions' own conjugate prior as its family."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_spahm.families import Family
from torch_spahm.families._special import log_wishart_normalizer
from torch_spahm.fusion import fuse_likeliest
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._moments import Moments, Whitening
from torch_spahm.hmm._parameters import Parameters, all_states, common_noise_prior
from torch_spahm.prior import BetaBernoulli

_FRAMES_PER_ENTRY = (1, 1.1, 1.25, 1.5, 2, 3, 5, 10, 30, 100)


@dataclass(frozen=True)
class StateFamily(Family):
    """Atoms are states' scatters, (size, size), flattened. A block is their frames together."""

    prior: EmissionPrior
    size: int

    def statistics(self, atoms: Tensor) -> Tensor:
        return torch.nn.functional.pad(atoms, (1, 0), value=1.0)

    def log_marginal(self, blocks: Tensor) -> Tensor:
        scatter = blocks[..., 1:].unflatten(-1, (self.size, self.size)).numpy()
        return torch.as_tensor(self.prior.log_evidence(scatter))

    def estimate(self, blocks: Tensor) -> Tensor:
        return blocks[:, 1:] / blocks[:, :1]


def match_states(
    models: Sequence[Parameters],
    max_frames: float | None,
    prior: BetaBernoulli | None,
    seed: int,
    *,
    num_atoms: int | None = None,
) -> list[Tensor]:
    """Return the fused state of each model's states.

    Enough frames would tell any two clients' copies of a state apart, so a copy is taken to vary
    as if it came from at most `max_frames` frames. That cap plays the part of the Gaussian
    family's noise, and if it is None it is likewise learned, by the log joint.
    """
    states, width = all_states(models), models[0].width
    size = 1 + states.means.shape[1]
    # Below the prior's D + 2 degrees of freedom, a strong noise_prior makes all states look alike.
    grid = [max(size * each, width + 2) for each in _FRAMES_PER_ENTRY]
    caps = np.array([max_frames] if max_frames else grid)
    states = Whitening.of(_capped(states, caps[0])).apply(states)
    start = EmissionPrior.start(width, common_noise_prior(models))
    affected = Moments(*(part[states.counts > caps[0]] for part in states))

    def trial(cap: float) -> tuple[Sequence[Tensor], Family, float]:
        scatter = _capped(states, cap).scatter()
        atoms = torch.from_numpy(scatter).flatten(1).split([len(model) for model in models])
        base = 0.0 if max_frames else log_base_measure(_capped(affected, cap), width).sum()
        return atoms, StateFamily(start.fit(scatter), size), base

    trials = map(trial, np.unique(caps.clip(max=states.counts.max())))
    return fuse_likeliest(trials, prior, seed, num_atoms).assignments


def log_base_measure(states: Moments, width: int) -> np.ndarray:
    """Turn the density of n frames into that of their least-squares A and Σ, (K,).

    Only the latter can be compared between values of n. Terms without n are left out. It follows
    from the Wishart law of the residuals, and needs at least as many frames as z has entries.
    """
    counts, regressors = states.counts, 1 + states.means.shape[1] - width
    noise = np.linalg.cholesky(states.covariances).diagonal(axis1=1, axis2=2)[:, -width:]
    half_log_det = width * np.log(counts) / 2 + np.log(noise).sum(1)
    wishart = log_wishart_normalizer(counts - regressors, half_log_det, width)
    return counts * width * np.log(np.pi) / 2 + regressors * half_log_det - wishart


def _capped(states: Moments, cap: float) -> Moments:
    return states._replace(counts=states.counts.clip(max=cap))
