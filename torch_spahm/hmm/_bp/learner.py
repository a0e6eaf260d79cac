"""`fit_bphmm`: its settings, its starts, and its chains side by side."""

import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from joblib import Parallel, cpu_count, delayed

from torch_spahm._checks import require_count
from torch_spahm._progress import spinner
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.hmm._bp.chain import MOVES, Chain, labels_of
from torch_spahm.hmm._bp.result import BPHMM, summarise
from torch_spahm.hmm._bp.state import Model, State
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._in_process import fuse_models
from torch_spahm.hmm._interrupts import plain_interrupts
from torch_spahm.hmm._learner import fit_hmm, lags_of, require_weight
from torch_spahm.hmm._parameters import EMISSIONS
from torch_spahm.hmm._sequences import as_sequences
from torch_spahm.hmm._windows import Windows

_REPORT_SECONDS = 1.0
_LOCAL_STATES = 10
_LEAST_NEW = 1e-8  # of a channel's variance: ten times the blur that `Windows` adds


@plain_interrupts()
def fit_bphmm(
    sequences: Any,
    emission: str = "gaussian",
    *,
    seed: int = 0,
    iterations: int = 300,
    chains: int = 1,
    start: str = "one",
    moves: Collection[str] = ("births", "splits"),
    annealing: float = 0.8,
    stickiness: float = 100.0,
    noise_prior: float = 0.5,
    mean_prior: float = 0.004,
    monitor: Callable[[np.ndarray], float] | None = None,
    verbose: bool | None = None,
) -> BPHMM:
    """Find a library of behaviours, of which each sequence uses its own few, by MCMC on the CPU.

    The result is the likeliest state that any chain visited. Once the sweeps have begun, Ctrl-C
    returns the best so far. A new sequence is decoded with the whole library.

    A sweep flips each sequence's shared behaviours, draws the paths, and steps the hyperparameters.
    It proposes a birth or death in up to eight sequences, and four splits or merges. The priors are
    those of Fox and others (2014), carried over to whitened frames by matching determinants. Three
    things differ from them, and none changes the posterior: a split is seeded by dealing out short
    runs of frames; a birth's emissions are refitted once; and the exponent of the Hastings factor
    rises geometrically from a millionth, since the factor can be thousands of nats.

    Args:
        sequences: A list of (T, D) tensors, arrays or data frames. The channels need no scaling.
        emission: "gaussian" or "autoregressive", as for `fit_hmm`.
        seed: For the starts and the moves. Global random state is not touched.
        iterations: Sweeps of each chain.
        chains: How many to run, each in a process of its own if there are cores for it.
        start: "one" behaviour for all frames; or "spahm", which fits each sequence alone and
            matches their states.
        moves: Any of "births" and deaths from stretches of the data, "splits" and merges, and
            "prior-births", the baseline. Flips of shared behaviours are always made.
        annealing: The share of the sweeps over which the Hastings factor is brought in. After
            those, or with 0, the sampler is exact.
        stickiness: The prior mean of κ, the self-transitions that a behaviour is credited with.
        noise_prior: Each behaviour is credited with this many frames' worth of the one-state
            model's noise.
        mean_prior: And with this many frames' worth of its mean and dynamics. The less, the more
            a new behaviour costs, and so the fewer there are.
        monitor: Called every tenth sweep with all the frames' behaviours, end to end. The number
            that it returns goes into the trace, and affects nothing.
        verbose: Whether to show progress. By default it does on a terminal.

    Raises:
        InputError: For sequences or settings that cannot be used.

    Warns:
        ConvergenceWarning: If it was interrupted.
    """
    lags = lags_of(emission)
    require_count(seed, "seed", least=0)
    require_count(iterations, "iterations")
    require_count(chains, "chains")
    require_weight(stickiness, "stickiness", least=0)
    require_weight(noise_prior, "noise_prior", least=1e-9)
    require_weight(mean_prior, "mean_prior", least=1e-9)
    if not isinstance(start, str) or start not in ("one", "spahm"):
        raise InputError(f"start: expected 'one' or 'spahm', got {start!r}.")
    if not isinstance(moves, Collection) or not all(move in MOVES for move in moves):
        raise InputError(f"moves: expected a list of any of {MOVES}, got {moves!r}.")
    if not isinstance(annealing, Real) or not 0 <= float(annealing) <= 1:
        raise InputError(f"annealing: expected a number from 0 to 1, got {annealing!r}.")
    if monitor is not None and not callable(monitor):
        raise InputError(f"monitor: expected a function or None, got {monitor!r}.")
    frames, names = as_sequences(sequences)
    if short := [i for i, own in enumerate(frames) if len(own) <= lags]:
        raise InputError(f"Sequence {short[0]}: autoregressive emissions need 2 frames, got 1.")
    whole, channels = Windows(frames, lags), _informative(frames)
    frames = [own[:, channels] for own in frames]
    data = Windows(frames, lags)
    model = Model(data, EmissionPrior(data.width, mean_prior, noise_prior), float(stickiness))

    running = []
    with spinner("Finding behaviours", verbose) as show:
        for random in np.random.default_rng(seed).spawn(chains):
            started = time.process_time()
            labels = [np.zeros(len(own), int) for own in frames]
            if start == "spahm":
                labels = _matched(frames, lags, noise_prior, int(random.integers(2**31)), show)
            state, spent = _state_of(model, labels, lags), time.process_time() - started
            running.append(Chain(state, random, iterations, moves, annealing, monitor, spent))
        running = _run(running, show)
    trace = np.array([(n, *row) for n, chain in enumerate(running) for row in chain.trace])
    best = max((own.best for own in running), key=lambda best: best.log_joint)
    model = replace(best.model, data=whole, emissions=replace(model.emissions, width=whole.width))
    return summarise(_state_of(model, labels_of(best), lags), trace, names)


def _informative(frames: list[np.ndarray]) -> np.ndarray:
    """Mark the channels that are neither constant nor a linear function of earlier ones.

    The others say nothing about behaviours, but would raise the prior's price for each.
    """
    stacked = np.concatenate(frames)
    unexplained = Windows(frames, 0).whitening.root.diagonal() ** 2
    is_new = (np.ptp(stacked, axis=0) > 0) & (unexplained > _LEAST_NEW * stacked.var(0))
    return is_new if is_new.any() else ~is_new


def _run(chains: list[Chain], show: Callable[[str], None]) -> list[Chain]:
    """Bring the chains back from their processes every second, so that Ctrl-C loses little."""
    try:
        # Memory maps would leave a copy of the frames on disk for each chain and round.
        with (
            plain_interrupts(),
            Parallel(min(len(chains), cpu_count()), max_nbytes=None) as parallel,
        ):
            while not all(chain.is_done for chain in chains):
                chains = parallel(delayed(chain.advance)(_REPORT_SECONDS) for chain in chains)
                done, _, _, used, _ = min(chain.trace[-1] for chain in chains)
                show(f"sweep {done} of {chains[0].iterations}, {used} behaviours")
    except KeyboardInterrupt:
        message = f"Interrupted after {len(chains[0].trace) - 1} sweeps. This is the best so far."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    return chains


def _state_of(model: Model, labels: list[np.ndarray], lags: int) -> State:
    parts = (np.unique(own[lags:], return_inverse=True) for own in labels)
    tracks = {i: model.track(i, used.tolist(), path) for i, (used, path) in enumerate(parts)}
    return State(model).with_tracks(tracks)


def _matched(
    frames: list[np.ndarray], lags: int, noise_prior: float, seed: int, show: Callable[[str], None]
) -> list[np.ndarray]:
    """Decode each sequence with its own HMM, whose states SPAHM gives their common numbers."""
    settings: dict[str, Any] = {"restarts": 1, "max_states": _LOCAL_STATES, "seed": seed}
    models = {}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # only a start
        for i, own in enumerate(frames):
            show(f"fitting sequence {i + 1} of {len(frames)} alone")
            if len(own) > lags + 1:
                models[i] = fit_hmm(own, EMISSIONS[lags], noise_prior=noise_prior, **settings)
    labels = [np.zeros(len(own), int) for own in frames]
    matches = fuse_models(models.values(), seed=seed).assignments if models else []
    for (i, local), match in zip(models.items(), matches, strict=True):
        labels[i] = match[local.decode(frames[i])].numpy()
    return labels
