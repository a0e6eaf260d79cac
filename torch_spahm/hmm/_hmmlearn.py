"""To and from hmmlearn's models. hmmlearn is optional, so it is imported only on demand."""

import sys
from typing import Any

import numpy as np

from torch_spahm.errors import InputError
from torch_spahm.hmm._counts import count_moments, log_probabilities
from torch_spahm.hmm._moments import Moments
from torch_spahm.hmm._parameters import Parameters
from torch_spahm.hmm._sequences import as_sequences

_NOMINAL_FRAMES = 10_000
_HORIZON = 1000
_LEAST_FRAMES = 1e-3
_SLACK = 0.1  # nats a frame, for a model that was touched up after its fit
_KINDS = {
    "hmm.GaussianHMM": None,
    "vhmm.VariationalGaussianHMM": None,
    "hmm.PoissonHMM": "poisson",
    "hmm.CategoricalHMM": "categorical",
    "vhmm.VariationalCategoricalHMM": "categorical",
}
_MEANS = {None: "means_", "poisson": "lambdas_", "categorical": "emissionprob_"}


def is_hmmlearn(model: Any) -> bool:
    return _kind(model) is not None


def _kind(model: Any) -> str | None:
    for kind in _KINDS:
        module, name = kind.split(".")  # whoever holds such a model has imported its module
        if isinstance(model, getattr(sys.modules.get(f"hmmlearn.{module}"), name, ())):
            return kind
    return None


def from_hmmlearn(model: Any, sequences: Any = None) -> Parameters:
    """Read a model, which seldom records its amount of data. `sequences` supply that, if given."""
    counted = _KINDS[_kind(model) or ""]
    needed = ["startprob_", "transmat_", _MEANS[counted], *["_covars_"] * (not counted)]
    if not all(hasattr(model, name) for name in needed):
        name = type(model).__name__
        raise InputError(f"expected a fitted {name}, got one that has not been fitted.")
    means = np.array(getattr(model, _MEANS[counted]), dtype=np.float64)
    transitions = np.vstack([model.transmat_, model.startprob_]).astype(np.float64)
    # hmmlearn leaves a row of zeros for a state that it never saw left.
    transitions[transitions.sum(1) == 0] = 1 / len(means)
    width, names = means.shape[1], None
    recorded = _recorded_frames(model)
    if sequences is None and recorded is not None:
        frames, num_sequences = recorded[0], recorded[1]
    elif sequences is None:
        frames, num_sequences = _NOMINAL_FRAMES * _occupancy(transitions), 1
    else:
        each, names = as_sequences(sequences, 1 if counted == "categorical" else width)
        stacked = np.concatenate(each)
        if counted:
            log_probabilities(counted, np.ones_like(means), stacked)  # refuses what is no count
            stacked = stacked.astype(np.int64)
        try:
            score, states = model.score_samples(stacked, [len(one) for one in each])
        except ValueError as error:
            raise InputError(f"hmmlearn cannot use this model: {error}") from error
        frames, num_sequences = states.sum(0), len(each)
        if _are_foreign(model, frames, score):
            raise InputError(
                "expected the sequences that this model was fitted on, but it recorded others. "
                "Give all of each model's, in the models' order and with its channels' order."
            )
    frames = frames.clip(_LEAST_FRAMES)
    if counted:
        moments = count_moments(frames, means)
    else:
        moments = Moments(frames, means, _full_covariances(model, *means.shape))
    return Parameters(moments, transitions, num_sequences, width, counted=counted, names=names)


def _recorded_frames(model: Any) -> tuple[np.ndarray, int] | None:
    """Return each state's frames, and the sequences, which only a variational fit has counted."""
    if not (hasattr(model, "transmat_posterior_") and model.monitor_.history):
        return None
    starts = model.startprob_posterior_ - model.startprob_prior_
    frames = starts + (model.transmat_posterior_ - model.transmat_prior_).sum(0)
    return (frames, max(round(starts.sum()), 1)) if {"s", "t"} <= set(model.params) else None


def _are_foreign(model: Any, frames: np.ndarray, score: float) -> bool:
    """Hold some sequences' frames in each state, and their log likelihood, to the fit's record."""
    history, slack = list(model.monitor_.history), _SLACK * frames.sum()
    if (recorded := _recorded_frames(model)) is not None:
        return bool(np.abs(frames - recorded[0]).sum() > 2 * slack or score < history[-1] - slack)
    if len(history) < 2 or hasattr(model, "transmat_posterior_"):
        return False  # it was set by hand, or has hardly been fitted
    # The record ends one step of EM before the model, and that step may be a long one.
    return not -slack <= score - history[-1] <= slack + 10 * abs(history[-1] - history[-2])


def to_hmmlearn(parameters: Parameters) -> Any:
    if parameters.lags:
        raise InputError("hmmlearn has no autoregressive emissions. Use this model's own methods.")
    try:
        from hmmlearn.hmm import CategoricalHMM, GaussianHMM, PoissonHMM
    except ImportError as error:
        raise ImportError("This needs hmmlearn: pip install 'torch-spahm[hmmlearn]'") from error
    if parameters.counted:
        kind = PoissonHMM if parameters.counted == "poisson" else CategoricalHMM
        model = kind(len(parameters), init_params="")
    else:
        model = GaussianHMM(len(parameters), covariance_type="full", init_params="")
    model.n_features = parameters.width
    model.startprob_ = parameters.transitions[-1].copy()
    model.transmat_ = parameters.transitions[:-1].copy()
    setattr(model, _MEANS[parameters.counted], parameters.emissions.means.copy())
    if not parameters.counted:
        model.covars_ = parameters.emissions.covariances.copy()
    return model


def _full_covariances(model: Any, size: int, width: int) -> np.ndarray:
    """The public `covars_` has K·D matrices for a fitted spherical model, and fails before use."""
    stored = np.array(model._covars_, dtype=np.float64)
    if model.covariance_type in ("full", "tied"):
        return np.broadcast_to(stored, (size, width, width))
    return stored.reshape(size, -1, 1) * np.eye(width)


def _occupancy(transitions: np.ndarray) -> np.ndarray:
    """Return each state's share of a long sequence. Unlike a stationary law, it always exists."""
    now, total = transitions[-1], np.zeros(transitions.shape[1])
    for _ in range(_HORIZON):
        now, total = now @ transitions[:-1], total + now
    return total / _HORIZON
