"""What the moves that change the number of behaviours have in common.

Each proposes whole paths under point estimates of the emissions. The function that draws a proposal
also gives the probability of a `target`, which is how the way back is scored. Randomness in the
estimates cancels, as a launch state's does in Jain and Neal (2004). `exponent` is that of the
Hastings factor: at 1 the moves are exact, and annealing starts it near 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from torch_spahm.hmm._bp.gibbs import as_weights
from torch_spahm.hmm._bp.state import Model, State, Track
from torch_spahm.hmm._chain import forward, sample_path


class Proposal(NamedTuple):
    state: State
    log_probability: float


def accept(
    state: State,
    proposal: Proposal,
    log_back: Callable[[], float],
    random: np.random.Generator,
    exponent: float,
) -> State:
    margin = proposal.state.log_joint - state.log_joint + random.exponential()
    margin -= exponent * proposal.log_probability
    # The way back can only lower the ratio, so most proposals are refused without it.
    return proposal.state if margin > 0 and margin + exponent * log_back() > 0 else state


def draw_track(
    model: Model,
    i: int,
    behaviours: list[int],
    factors: np.ndarray,
    options: Sequence[tuple[Sequence[int], float]],
    random: np.random.Generator,
    target: State | None,
) -> tuple[Track, float]:
    """Draw one of `options`, each some positions in `behaviours` and a log weight, and a path."""
    log_emissions = model.data.log_likelihoods(factors, model.data.time.spans[i])
    chains = [as_weights(model.pseudocounts(len(places))) for places, _ in options]
    passes = [forward(w, log_emissions[:, own[0]]) for w, own in zip(chains, options, strict=True)]
    fits = np.array([own[1] + done[1] for own, done in zip(options, passes, strict=True)])
    subsets = [[behaviours[place] for place in places] for places, _ in options]
    if target is None:
        pick = int((fits + random.gumbel(size=len(fits))).argmax())
        path = sample_path(chains[pick], passes[pick][0], random.random(len(log_emissions)))
        track = model.track(i, subsets[pick], path)
    else:
        track = target.tracks[i]
        pick = [*map(set, subsets)].index(set(track.behaviours))
    # All states have the same transitions here, so their order in the track does not matter.
    columns = np.array([behaviours.index(k) for k in track.behaviours])[track.path]
    steps = (track.counts * np.log(chains[pick][:-1])).sum() + np.log(chains[pick][-1, 0])
    weight = log_emissions[np.arange(len(columns)), columns].sum() + steps + options[pick][1]
    return track, weight - np.logaddexp.reduce(fits)
