"""`fit_hmm`: a sticky HDP-HMM, by variational inference from several starts."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from torch_spahm._checks import require_count
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._inference import Fit
from torch_spahm.hmm._interrupts import plain_interrupts
from torch_spahm.hmm._model import HMM
from torch_spahm.hmm._moments import Moments
from torch_spahm.hmm._parameters import EMISSIONS, Parameters
from torch_spahm.hmm._proposals import start_from_clusters, start_from_stretches
from torch_spahm.hmm._search import Climb, climb
from torch_spahm.hmm._sequences import as_sequences
from torch_spahm.hmm._transitions import TransitionPrior
from torch_spahm.hmm._windows import Windows

_STARTS = (start_from_stretches, start_from_clusters, start_from_stretches)


@plain_interrupts()
def fit_hmm(
    sequences: Any,
    emission: str = "gaussian",
    *,
    seed: int = 0,
    restarts: int = 4,
    max_states: int = 30,
    stickiness: float = 50.0,
    concentration: float = 5.0,
    novelty: float = 5.0,
    noise_prior: float | None = None,
    max_iterations: int = 1000,
    progress: Callable[[float], None] | None = None,
) -> HMM:
    """Fit a sticky HDP-HMM, which finds its own number of states. The work is done on the CPU.

    The channels need no scaling: the emissions' prior is set from the frames themselves. A climb
    starts with too many states. Besides coordinate ascent it merges states, deletes small ones, and
    hands a stretch of frames to another state or a new one, whenever that raises the bound. The
    states' top-level weights β are a point estimate, and the bound is on log p(frames, β).

    Args:
        sequences: One (T, D) tensor, array or data frame, or a list of them of any lengths.
        emission: "gaussian", or "autoregressive" for a Gaussian around a linear function of the
            previous frame. The latter learns nothing from a sequence's first frame.
        seed: For the starts and the moves. Global random state is not touched.
        restarts: How many climbs to make. The one with the highest bound is kept.
        max_states: The most states. Each climb starts with that many, if there are frames enough.
        stickiness: κ, the self-transitions that each state is credited with in advance. Use 0 if
            states seldom last longer than a frame.
        concentration: α, how closely each state's transitions follow the states' popularity.
        novelty: γ, the top-level concentration. The larger it is, the more states are expected.
        noise_prior: Each state is credited with this many frames' worth of the one-state model's
            noise. The more, the fewer and broader the states. By default it is learned, up to 1.
            Raise it if real recordings fall into many brief states.
        max_iterations: The most updates in one climb.
        progress: Called after each climb, with its bound.

    Raises:
        InputError: For sequences or settings that cannot be used.

    Warns:
        ConvergenceWarning: If `max_iterations` ended the best climb, or it used all `max_states`.
    """
    lags = lags_of(emission)
    require_count(seed, "seed", least=0)
    require_count(restarts, "restarts")
    require_count(max_states, "max_states")
    require_count(max_iterations, "max_iterations")
    require_weight(stickiness, "stickiness", least=0)
    require_weight(concentration, "concentration")
    require_weight(novelty, "novelty")
    if noise_prior is not None:
        require_weight(noise_prior, "noise_prior", least=1e-9)
    frames, names = as_sequences(sequences)
    data = Windows(frames, lags)
    priors = (
        EmissionPrior.start(data.width, noise_prior),
        TransitionPrior(concentration, stickiness, novelty, popularity=np.empty(0)),
    )

    # A state needs about as many frames as a window has entries before it has a covariance.
    num_states = min(max_states, max(1, len(data) // data.rows.shape[1]))
    best = None
    for restart, rng in enumerate(np.random.default_rng(seed).spawn(restarts)):
        states = _STARTS[restart % len(_STARTS)](data, num_states, rng)
        found = climb(Fit.guess(data, states, *priors), max_states, max_iterations, rng)
        if best is None or found.fit.bound > best.fit.bound:
            best = found
        if progress is not None:
            progress(found.fit.bound)
    assert best is not None
    _warn_of_limits(best, max_states, max_iterations)
    return HMM(_parameters(best.fit, noise_prior, names), bounds=best.bounds)


def _parameters(fit: Fit, noise_prior: float | None, names: list[str] | None) -> Parameters:
    """List the states that hold any frames, the largest first."""
    order = np.argsort(-fit.sizes, kind="stable")[: np.count_nonzero(fit.sizes)]
    transitions = fit.transitions.estimate(fit.counts)[[*order, -1]][:, order]
    return Parameters(
        moments=fit.data.whitening.undo(Moments.of(fit.scatter[order])),
        transitions=transitions / transitions.sum(1, keepdims=True),
        num_sequences=len(fit.data.time.firsts),
        width=fit.data.width,
        noise_prior=noise_prior,
        names=names,
    )


def _warn_of_limits(best: Climb, max_states: int, max_iterations: int) -> None:
    if not best.converged:
        message = f"The bound was still rising after max_iterations={max_iterations}. Raise it."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
    elif len(best.fit.sizes) == max_states:
        message = f"The model uses all of max_states={max_states}. Raise it to allow more."
        warnings.warn(message, ConvergenceWarning, stacklevel=4)


def lags_of(emission: Any) -> int:
    if not isinstance(emission, str) or emission not in EMISSIONS:
        raise InputError(f"emission: expected 'gaussian' or 'autoregressive', got {emission!r}.")
    return EMISSIONS.index(emission)


def require_weight(value: Any, name: str, least: float = 0.1) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= 1e6:
        raise InputError(f"{name}: expected a number from {least} to 1e6, got {value!r}.")
