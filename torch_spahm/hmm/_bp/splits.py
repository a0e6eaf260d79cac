"""Splits and merges of behaviours, allocated one sequence at a time."""

import numpy as np
from scipy.special import softmax

from torch_spahm.hmm._bp.jumps import Proposal, accept, draw_track
from torch_spahm.hmm._bp.state import State

_PIECES = 30  # enough to tell two sides apart; the sequences' allocation does the rest
_EXPLORATION = 0.1  # the share of merges whose partner is not chosen by its evidence


def split_or_merge(state: State, random: np.random.Generator, exponent: float) -> State:
    """Pick a behaviour of each of two anchor sequences. Split it if it is the same, else merge."""
    if len(state.tracks) < 2:
        return state
    *order, i, j = random.permutation(len(state.tracks)).tolist()
    first = state.tracks[i].behaviours[random.integers(len(state.tracks[i].behaviours))]
    chances = _partners(state, j, first)
    second = random.choice([*chances], p=[*chances.values()]).item()
    old = [first] if first == second else [first, second]
    new = [state.unused_number + n for n in range(3 - len(old))]
    order = [n for n in [*order, i, j] if not set(old).isdisjoint(state.tracks[n].behaviours)]

    def propose(source: State, old: list[int], new: list[int], target: State | None) -> Proposal:
        chance = _partners(source, j, old[0])[old[-1]] / len(source.tracks[i].behaviours)
        rival, log_q = _allocate(source, old, new, order, random, target)
        return Proposal(rival, log_q + np.log(chance))

    found = propose(state, old, new, None)
    return accept(state, found, lambda: propose(found.state, new, old, state)[1], random, exponent)


def _allocate(
    state: State,
    old: list[int],
    new: list[int],
    order: list[int],
    random: np.random.Generator,
    target: State | None,
) -> Proposal:
    """Replace the `old` behaviours by the `new`, a sequence at a time. The anchors come last."""
    model, anchors, tracks, total = state.model, order[-2:], {}, 0.0
    others = {k for n in order for k in state.tracks[n].behaviours}.difference(old)
    known = [*others, *old]
    estimates = dict(zip(known, model.emissions.factors(state.scatter(known)), strict=True))
    scatter, holders = state.scatter(old).sum(0, keepdims=True), np.ones(2)
    if is_split := len(new) == 2:
        scatter = _seeds(state, old[0], order, random)
    for done, n in enumerate(order):
        kept = [k for k in state.tracks[n].behaviours if k in others]
        factors = np.array([*(estimates[k] for k in kept), *model.emissions.factors(scatter)])
        odds = np.log(holders / (2 + done + model.concentration - holders))
        options = [
            ([*range(len(kept)), *(len(kept) + side for side in sides)], odds[sides].sum())
            for sides in ([[0], [1], [0, 1]] if is_split else [[0]])
            if not (is_split and n in anchors) or anchors.index(n) in sides
        ]
        tracks[n], log_q = draw_track(model, n, kept + new, factors, options, random, target)
        total += log_q
        for k, own in zip(tracks[n].behaviours, tracks[n].scatter, strict=True):
            if is_split and k in new:
                scatter[new.index(k)] += own
                holders[new.index(k)] += 1
    return Proposal(target or state.with_tracks(tracks), total)


def _seeds(state: State, k: int, order: list[int], random: np.random.Generator) -> np.ndarray:
    """Deal short runs of behaviour k's frames to two sides, in turn, by their evidence.

    Each anchor seeds a side with one run. All of an anchor's frames would be a poor seed, as they
    often hold both of the behaviours that need parting.
    """
    data, evidence, pieces = state.model.data, state.model.emissions.log_evidence, []
    for n in order:
        held = state.tracks[n].labels == k
        count = 1 + held.sum() // data.rows.shape[1]
        path = np.where(held, (held.cumsum() - 1) * count // max(held.sum(), 1), -1)
        pieces.append(random.permutation(data.scatter_by_state(path, count, data.time.spans[n])))
    sides = np.array([own[0] for own in pieces[-2:]])
    rest = [piece for own in (*pieces[:-2], pieces[-2][1:], pieces[-1][1:]) for piece in own]
    before = evidence(sides)
    for n in random.permutation(len(rest))[:_PIECES]:
        after = evidence(sides + rest[n])
        side = (after - before).argmax()
        sides[side] += rest[n]
        before[side] = after[side]
    return sides


def _partners(state: State, j: int, first: int) -> dict[int, float]:
    """Return the chance that each of sequence j's behaviours is paired with `first`."""
    own = state.tracks[j].behaviours
    if not (others := [k for k in own if k != first]):
        return {first: 1.0}
    together = state.model.emissions.log_evidence(state.scatter(others) + state.scatter([first]))
    gains = together - [state.library[k].evidence for k in others]
    chances = (1 - _EXPLORATION) * softmax(gains) + _EXPLORATION / len(others)
    if first in own:
        others, chances = [*others, first], np.append(chances, 1) / 2
    return dict(zip(others, chances, strict=True))
