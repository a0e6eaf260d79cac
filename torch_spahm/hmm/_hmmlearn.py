"""To and from hmmlearn's `GaussianHMM`. hmmlearn is optional, so it is imported only on demand."""

import sys
from typing import Any

import numpy as np

from torch_spahm.errors import InputError
from torch_spahm.hmm._moments import Moments
from torch_spahm.hmm._parameters import Parameters
from torch_spahm.hmm._sequences import as_sequences

_NOMINAL_FRAMES = 10_000
_HORIZON = 1000
_LEAST_FRAMES = 1e-3


def is_gaussian_hmm(model: Any) -> bool:
    module = sys.modules.get("hmmlearn.hmm")  # whoever holds such a model has imported it
    return module is not None and isinstance(model, module.GaussianHMM)


def from_hmmlearn(model: Any, sequences: Any = None) -> Parameters:
    """Read a model, which does not record its amount of data. `sequences` supply that, if given."""
    if not all(hasattr(model, name) for name in ("startprob_", "transmat_", "means_", "_covars_")):
        raise InputError("expected a fitted GaussianHMM, got one that has not been fitted.")
    means = np.array(model.means_, dtype=np.float64)
    transitions = np.vstack([model.transmat_, model.startprob_]).astype(np.float64)
    # hmmlearn leaves a row of zeros for a state that it never saw left.
    transitions[transitions.sum(1) == 0] = 1 / len(means)
    width = means.shape[1]
    if sequences is None:
        frames, num_sequences = _NOMINAL_FRAMES * _occupancy(transitions), 1
    else:
        each = as_sequences(sequences, width)
        try:
            states = model.predict_proba(np.concatenate(each), [len(one) for one in each])
        except ValueError as error:
            raise InputError(f"hmmlearn cannot use this model: {error}") from error
        frames, num_sequences = states.sum(0), len(each)
    moments = Moments(frames.clip(_LEAST_FRAMES), means, _full_covariances(model, *means.shape))
    return Parameters(moments, transitions, num_sequences, width)


def to_hmmlearn(parameters: Parameters) -> Any:
    if parameters.lags:
        raise InputError("hmmlearn has no autoregressive emissions. Use this model's own methods.")
    try:
        from hmmlearn.hmm import GaussianHMM
    except ImportError as error:
        raise ImportError("This needs hmmlearn: pip install 'torch-spahm[hmmlearn]'") from error
    model = GaussianHMM(len(parameters), covariance_type="full", init_params="")
    model.n_features = parameters.width
    model.startprob_ = parameters.transitions[-1].copy()
    model.transmat_ = parameters.transitions[:-1].copy()
    model.means_ = parameters.emissions.means.copy()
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
