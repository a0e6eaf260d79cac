"""Emissions of counts and of symbols, as hmmlearn's Poisson and categorical models have."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from torch_spahm.errors import InputError
from torch_spahm.families import Gaussian
from torch_spahm.fusion import fuse_likeliest
from torch_spahm.hmm._moments import Moments
from torch_spahm.prior import BetaBernoulli

COUNT_EMISSIONS = ("poisson", "categorical")
"""Messages hold a position here, so the order never changes."""

_CAPS = np.logspace(0.5, 4, 8)  # frames, half a decade apart


def count_moments(frames: np.ndarray, means: np.ndarray) -> Moments:
    """A state is its rates or its symbols' probabilities, (K, W), and has no covariance besides."""
    return Moments(frames, means, np.zeros_like(means))


def smoothed(moments: Moments) -> Moments:
    """Give each state one more frame, of all the states together, so that nothing is impossible."""
    frames, means, _ = moments
    overall = frames @ means / frames.sum()
    means = (frames[:, None] * means + overall) / (frames[:, None] + 1)
    return count_moments(frames, means.clip(np.finfo(float).tiny))


def log_probabilities(emission: str, means: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return each state's log probability, (T, K), of (T, W) counts or of (T, 1) symbols."""
    most = means.shape[1] - 1 if emission == "categorical" else np.inf
    for frame, channel in np.argwhere((frames % 1 != 0) | (frames < 0) | (frames > most))[:1]:
        raise InputError(
            f"Frame {frame}: {emission} emissions expected a whole number from 0 to {most}, "
            f"got {frames[frame, channel]:g}."
        )
    if emission == "categorical":
        return np.log(means).T[frames[:, 0].astype(np.int64)]
    return frames @ np.log(means).T - means.sum(1) - gammaln(frames + 1).sum(1, keepdims=True)


def match_counts(
    states: Sequence[Moments],
    max_frames: float | None,
    prior: BetaBernoulli | None,
    seed: int,
    num_atoms: int | None,
) -> list[Tensor]:
    """Return the fused state of each model's states.

    Twice the root of a rate or a probability, estimated from n frames, has a variance of about
    1 / n whatever its size. As for Gaussian states, the log joint chooses n unless it is given.
    """
    roots = [torch.from_numpy(2 * np.sqrt(each.means)) for each in states]
    varies = torch.cat(roots).std(0, correction=0) > 1e-6  # the rest would favour the least noise
    roots = [each[:, varies] for each in roots] if varies.any() else roots
    most = np.median(np.concatenate([each.counts for each in states]))
    caps = [max_frames] if max_frames else np.unique(_CAPS.clip(max=max(most, 1)))
    trials = ((roots, Gaussian(noise_variance=1 / cap, isotropic=True), 0) for cap in caps)
    return fuse_likeliest(trials, prior, seed, num_atoms).assignments
