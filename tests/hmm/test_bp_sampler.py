"""The sampler's visits against a posterior that is enumerated, with none of its own code."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement, product
from math import factorial

import numpy as np
import pytest
from scipy import stats
from scipy.special import beta, softmax

from torch_spahm.hmm._bp.births import birth_or_death
from torch_spahm.hmm._bp.gibbs import draw_hyperparameters, flip_shared
from torch_spahm.hmm._bp.splits import split_or_merge
from torch_spahm.hmm._bp.state import Model, State
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._windows import Windows

FRAMES = np.array([-1.2, 1.0, 0.8, -0.6])
FRAMES = (FRAMES - FRAMES.mean()) / FRAMES.std()  # so that whitening changes nothing
SEQUENCE = (0, 0, 1, 2)
MOST = 3  # behaviours. Refusing to go beyond leaves the posterior given that there are no more.
MODEL = Model(
    Windows(np.split(FRAMES[:, None], [2, 3]), 0),
    EmissionPrior(1, mean_weight=0.5, noise_weight=0.7),
    stickiness=1.5,
    spread=0.8,
    concentration=1.3,
    mass=0.9,
)


@cache
def evidence(frames):
    """With the mean and the variance integrated out, the frames are jointly Student's t."""
    shape = (np.eye(len(frames)) + 1 / 0.5) * 0.7 / 3
    return stats.multivariate_t(shape=shape, df=3).pdf(FRAMES[list(frames)]) if frames else 1.0


def weight(library, model=MODEL):
    """`library` lists each behaviour as (the sequences that have it, the frames that it holds)."""
    alpha, gamma = model.concentration, model.mass
    total = np.exp(-gamma * sum(alpha / (alpha + n) for n in range(3)))
    for holders, frames in library:
        total *= alpha * gamma * beta(len(holders), 3 - len(holders) + alpha) * evidence(frames)
    sizes = [sum(i in holders for holders, _ in library) for i in range(3)]
    stays = any({0, 1} <= set(frames) for _, frames in library)
    total *= (model.spread + stays * model.stickiness) / (
        sizes[0] * model.spread + model.stickiness
    )
    return total / np.prod(sizes) / np.prod([factorial(n) for n in Counter(library).values()])


@cache
def libraries():
    columns = [tuple(np.flatnonzero(has)) for has in product([0, 1], repeat=3) if any(has)]
    found = set()
    for size in range(1, MOST + 1):
        for holders in combinations_with_replacement(columns, size):
            for path in product(*([k for k in range(size) if i in holders[k]] for i in SEQUENCE)):
                frames = [tuple(np.flatnonzero(np.array(path) == k)) for k in range(size)]
                found.add(tuple(sorted(zip(holders, frames, strict=True))))
    return sorted(found)


def library_of(state):
    labels = np.concatenate([state.tracks[i].labels for i in range(3)])
    holders = {k: [i for i in range(3) if k in state.tracks[i].behaviours] for k in state.library}
    return tuple(sorted((tuple(holders[k]), tuple(np.flatnonzero(labels == k))) for k in holders))


def state_of(library):
    tracks = {}
    for i in range(3):
        own = [k for k, (holders, _) in enumerate(library) if i in holders]
        frames = [t for t in range(4) if SEQUENCE[t] == i]
        path = [next(n for n, k in enumerate(own) if t in library[k][1]) for t in frames]
        tracks[i] = MODEL.track(i, own, np.array(path))
    return State(MODEL).with_tracks(tracks)


def births(state, random):
    return birth_or_death(state, random.integers(3), random, 1)


def prior_births(state, random):
    return birth_or_death(state, random.integers(3), random, 1, from_prior=True)


def splits(state, random):
    return split_or_merge(state, random, 1)


def together(state, random):
    return (births, prior_births, splits, flip_shared)[random.integers(4)](state, random)


def shared(library):
    return sorted(holders for holders, _ in library if len(holders) > 1)


START = (((0, 1), (0, 1, 2)), ((0, 1, 2), (3,)))
REACHES = {
    births: lambda library: shared(library) == shared(START[1:]),
    prior_births: lambda library: shared(library) == shared(START[1:]),
    flip_shared: lambda library: len(library) == 2,
    splits: lambda library: True,
    together: lambda library: True,
}


def outline(library):
    """The behaviours, their holders in all, the most frames in one, and if sequence 0 stays put."""
    frames = [set(own) for _, own in library]
    holders = sum(len(own) for own, _ in library)
    return len(library), holders, max(map(len, frames)), any({0, 1} <= own for own in frames)


def departures(move, reaches, chains=150, steps=40):
    """Return, in standard errors, how far visits are from each common value's posterior chance.

    The chains start from exact draws, so their averages are independent however slowly they mix.
    """
    support, random = list(filter(reaches, libraries())), np.random.default_rng(0)
    posterior = softmax(np.log([*map(weight, support)]))
    visits = np.zeros((chains, len(support)))
    for own, start in zip(visits, random.choice(len(support), chains, p=posterior), strict=True):
        state = state_of(support[start])
        for _ in range(steps):
            if len((moved := move(state, random)).library) <= MOST:
                state = moved
            own[support.index(library_of(state))] += 1 / steps
    assert (visits > 0).sum(1).mean() > 3, "the chains hardly move"
    outlines = np.array([*map(outline, support)])
    events = np.array([column == value for column in outlines.T for value in np.unique(column)])
    events = events[abs(events @ posterior - 0.5) < 0.45]
    return stats.ttest_1samp(visits @ events.T, events @ posterior).statistic


def test_the_log_joint_is_the_enumerated_weight():
    for library in libraries():
        orders = np.prod([factorial(n) for n in Counter(library).values()])
        assert state_of(library).log_joint == pytest.approx(np.log(weight(library) * orders), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("move", REACHES)
def test_visits_match_the_enumerated_posterior(move):
    assert abs(departures(move, REACHES[move])).max() < 3.5


@pytest.mark.slow
def test_the_visits_would_show_a_wrong_hastings_factor():
    def annealed(state, random):
        return split_or_merge(state, random, 0.7)

    assert abs(departures(annealed, REACHES[splits], chains=60)).max() > 3.5


def test_the_hyperparameters_follow_their_posterior():
    """The oracle weighs draws from the priors by the enumerated weight."""
    library = (((0,), ()), ((0,), (0,)), ((0, 1, 2), (1, 2, 3)))
    names, random = ("mass", "concentration", "spread", "stickiness"), np.random.default_rng(0)
    draws = random.gamma([1, 1, 1, 100], [1, 1, 1, 0.015], (5000, 4))
    weights = [
        weight(library, replace(MODEL, **dict(zip(names, own, strict=True)))) for own in draws
    ]
    state, seen = state_of(library), []
    for _ in range(5000):
        state = draw_hyperparameters(state, random, 1.5)
        seen.append([getattr(state.model, name) for name in names])
    assert np.mean(seen, 0) == pytest.approx(softmax(np.log(weights)) @ draws, rel=0.12)


@pytest.mark.parametrize("lags", [0, 1])
def test_drawn_emissions_average_to_the_variational_expectation(lags):
    random = np.random.default_rng(0)
    data, prior = Windows([random.normal(size=(9, 2))], lags), EmissionPrior(2, 0.3, 0.6)
    scatter = data.scatter(random.random(len(data)))[None]
    drawn = data.log_likelihoods(prior.factors(scatter.repeat(40_000, 0), random), slice(None))
    expected = data.log_densities(prior.expected_log_density(scatter))[:, 0] + np.log(2 * np.pi)
    assert drawn.mean(1) == pytest.approx(expected, rel=0.02, abs=0.02)
