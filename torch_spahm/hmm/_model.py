"""`HMM`: decoding and scoring with a fitted or fused model, and storing it."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.linalg import solve_triangular
from torch import Tensor

from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import FormatError, InputError
from torch_spahm.hmm._chain import Marginals, Timeline, forward_backward, viterbi
from torch_spahm.hmm._counts import log_probabilities
from torch_spahm.hmm._hmmlearn import to_hmmlearn
from torch_spahm.hmm._parameters import Parameters
from torch_spahm.hmm._sequences import as_sequence, as_sequences

_KIND = "hmm"
_VERSION = 1


class HMM:
    """A hidden Markov model of K states and D channels. Get one from `fit_hmm` or `load`.

    In state k, a frame is N(intercepts[k] + coefficients[k] @ previous frame, covariances[k]).
    A sequence's first frame has no previous one, and follows the spread of all the state's frames.
    The parameters are float64 copies on the CPU.

    Attributes:
        bounds: The variational bound after each update of the best climb. Empty if fused.
    """

    def __init__(self, parameters: Parameters, *, bounds: Sequence[float] = ()) -> None:
        self._parameters = parameters
        self.bounds = tuple(bounds)

    @property
    def emission(self) -> str:
        """One of "gaussian", "autoregressive", "poisson" and "categorical"."""
        return self._parameters.emission

    @property
    def num_states(self) -> int:
        return len(self._parameters)

    @property
    def num_channels(self) -> int:
        return self._parameters.channels

    @property
    def feature_names(self) -> list[str] | None:
        """The channels' names, if it was fitted on data frames. Those are then read by name."""
        return self._parameters.names

    @property
    def frames(self) -> Tensor:
        """(K,) how many training frames each state holds, in expectation."""
        return torch.tensor(self._parameters.moments.counts)

    @property
    def start(self) -> Tensor:
        """(K,) the probabilities of a sequence's first state."""
        return torch.tensor(self._parameters.transitions[-1])

    @property
    def transitions(self) -> Tensor:
        """(K, K) the probability of going from the row's state to the column's."""
        return torch.tensor(self._parameters.transitions[:-1])

    @property
    def means(self) -> Tensor:
        """(K, D) each state's average frame; or, for V symbols, their probabilities, (K, V)."""
        return torch.tensor(self._parameters.emissions.means[:, -self._parameters.width :])

    @property
    def coefficients(self) -> Tensor:
        """(K, D, D) the weights of the previous frame. Zero for Gaussian emissions."""
        width, roots = self.num_channels, self._roots()
        if not self._parameters.lags:
            return torch.zeros(roots.shape, dtype=torch.float64)
        return torch.tensor(roots[:, width:, :width] @ np.linalg.inv(roots[:, :width, :width]))

    @property
    def intercepts(self) -> Tensor:
        """(K, D). For Gaussian emissions these are the `means`."""
        previous = torch.tensor(self._parameters.emissions.means[:, : self.num_channels, None])
        return self.means - (self.coefficients @ previous)[..., 0]

    @property
    def covariances(self) -> Tensor:
        """(K, D, D) the noise of each state's emission."""
        noise = self._roots()[:, -self.num_channels :, -self.num_channels :]
        return torch.tensor(noise @ noise.mT)

    def decode(self, sequence: Any) -> Tensor:
        """Return the likeliest path of states: (T, D) to (T,) int64, on the sequence's device."""
        frames = self._frames_of(sequence)
        path = viterbi(self._parameters.transitions, self._log_emissions([frames]))
        return torch.as_tensor(path, device=_device_of(sequence))

    def state_probabilities(self, sequence: Any) -> Tensor:
        """Return each frame's probability of each state, given all frames: (T, D) to (T, K)."""
        marginals = self._marginals([self._frames_of(sequence)])
        return torch.as_tensor(marginals.states, device=_device_of(sequence))

    def score(self, sequences: Any, lengths: Any = None) -> float:
        """Return the log likelihood of one sequence, (T, D), or the total for a list of them.

        As in hmmlearn, `lengths` cuts one table of frames into sequences.
        """
        sequences = sequences if lengths is None else (self._frames_of(sequences), lengths)
        frames, _ = as_sequences(sequences, self.num_channels, self.feature_names)
        return self._marginals(frames).log_normalizer

    def to_hmmlearn(self) -> Any:
        """Return the same model as a fitted hmmlearn one, if its emissions allow."""
        return to_hmmlearn(self._parameters)

    def save(self, path: PathLike) -> None:
        """Write one versioned safetensors file, atomically."""
        write_tensors(path, _KIND, _VERSION, self._parameters.write(), {"bounds": self.bounds})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. Nothing is unpickled.

        Raises:
            FormatError: If the file is damaged, of another kind, or from a newer release.
        """
        _, tensors, fields = read_tensors(path, _KIND, _VERSION)
        try:
            return cls(Parameters.read(tensors), bounds=fields["bounds"])
        except (InputError, KeyError, TypeError) as error:
            raise FormatError(f"{path} is damaged: {error}") from error

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_states} states, {self._parameters.kind})"

    def _frames_of(self, sequence: Any) -> np.ndarray:
        return as_sequence(sequence, width=self.num_channels, columns=self.feature_names)

    def _roots(self) -> np.ndarray:
        if self._parameters.counted:
            raise InputError(f"{self.emission} emissions have no parameters but their `means`.")
        return np.linalg.cholesky(self._parameters.emissions.covariances)

    def _marginals(self, sequences: list[np.ndarray]) -> Marginals:
        time = Timeline([len(frames) for frames in sequences])
        return forward_backward(self._parameters.transitions, self._log_emissions(sequences), time)

    def _log_emissions(self, sequences: list[np.ndarray]) -> np.ndarray:
        frames, width = np.concatenate(sequences), self.num_channels
        _, means, covariances = self._parameters.emissions
        if self._parameters.counted:
            return log_probabilities(self.emission, means, frames)
        if not self._parameters.lags:
            return _log_densities(frames, means, covariances, width)
        windows = np.hstack([np.roll(frames, 1, axis=0), frames])
        densities = _log_densities(windows, means, covariances, width)
        firsts = np.cumsum([0, *map(len, sequences[:-1])])
        alone = means[:, width:], covariances[:, width:, width:]
        densities[firsts] = _log_densities(frames[firsts], *alone, width)
        return densities


def _log_densities(
    windows: np.ndarray, means: np.ndarray, covariances: np.ndarray, width: int
) -> np.ndarray:
    """Return each state's log density of the last `width` columns given the others, (T, K)."""
    densities = np.empty((len(windows), len(means)))
    for state, root in enumerate(np.linalg.cholesky(covariances)):
        residuals = solve_triangular(root, (windows - means[state]).T, lower=True)[-width:]
        densities[:, state] = -(residuals**2).sum(0) / 2 - np.log(root.diagonal()[-width:]).sum()
    return densities - width * np.log(2 * np.pi) / 2


def _device_of(sequence: Any) -> torch.device | str:
    return sequence.device if isinstance(sequence, Tensor) else "cpu"
