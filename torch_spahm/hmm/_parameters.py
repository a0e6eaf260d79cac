"""An HMM as plain arrays: what is sent, stored and pooled, and the checks on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._columns import read_names, write_names
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.hmm._counts import COUNT_EMISSIONS, count_moments, smoothed
from torch_spahm.hmm._emissions import EmissionPrior
from torch_spahm.hmm._moments import Moments, Whitening

EMISSIONS = ("gaussian", "autoregressive")
"""By the number of earlier frames that a frame depends on."""

_NAMES = ("atoms", "frames", "transitions", "start", "num_sequences", "num_channels", "noise_prior")
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Parameters:
    """A model, and how much data stands behind each part of it.

    Attributes:
        moments: Those of each state's frames. They hold no prior, so pooling counts none twice.
        transitions: (K + 1, K) probabilities. The last row is that of the first state.
        num_sequences: How many sequences were seen.
        width: D, the number of channels, or of symbols.
        noise_prior: As for `fit_hmm`.
        counted: One of `COUNT_EMISSIONS`, or None if the frames are real numbers.
        names: The channels', if the frames came as data frames.
    """

    moments: Moments
    transitions: np.ndarray
    num_sequences: float
    width: int
    noise_prior: float | None = None
    counted: str | None = None
    names: list[str] | None = None

    def __len__(self) -> int:
        return len(self.moments.counts)

    @property
    def lags(self) -> int:
        return self.moments.means.shape[1] // self.width - 1

    @property
    def emission(self) -> str:
        return self.counted or EMISSIONS[self.lags]

    @property
    def channels(self) -> int:
        return 1 if self.counted == "categorical" else self.width

    @property
    def kind(self) -> str:
        """Describe what models must have in common to be fused."""
        return f"{self.emission} emissions of width {self.width}"

    @cached_property
    def emissions(self) -> Moments:
        """The posterior means, under the prior that all the states' frames set."""
        if self.counted:
            return smoothed(self.moments)
        whitening = Whitening.of(self.moments)
        scatter = whitening.apply(self.moments).scatter()
        prior = EmissionPrior.start(self.width, self.noise_prior).fit(scatter)
        return whitening.undo(prior.estimate(scatter))

    def reordered(self, order: np.ndarray) -> "Parameters":
        moments = Moments(*(part[order] for part in self.moments))
        return replace(self, moments=moments, transitions=self.transitions[[*order, -1]][:, order])

    def write(self) -> dict[str, Tensor]:
        """An atom is a state's mean window followed by the lower triangle of their covariance."""
        counts, means, covariances = self.moments
        rows, columns = np.tril_indices(0 if self.counted else means.shape[1])
        atoms = means if self.counted else np.hstack([means, covariances[:, rows, columns]])
        moves, start = self.transitions[:-1], self.transitions[-1]
        scalars = np.array(
            [self.num_sequences, self.width, self.noise_prior or 0], dtype=np.float64
        )
        values = (atoms, counts, moves, start, *scalars)
        arrays = dict(zip(_NAMES, values, strict=True))
        if self.counted:
            arrays["counted"] = COUNT_EMISSIONS.index(self.counted)
        tensors = {name: torch.tensor(value) for name, value in arrays.items()}
        return tensors | write_names(self.names)

    @classmethod
    def read(cls, arrays: Arrays) -> "Parameters":
        """Undo `write`, and raise `InputError` unless the result is an HMM."""
        if missing := [name for name in _NAMES if name not in arrays]:
            raise InputError(f"expected the arrays of an HMM, got no {', '.join(missing)}.")
        atoms = arrays["atoms"]
        if atoms.ndim != 2 or not (size := len(atoms)):
            raise InputError(f"atoms: expected a row for each state, got {tuple(atoms.shape)}.")
        shapes = (tuple(atoms.shape), (size,), (size, size), (size,), (), (), ())
        require_shapes(arrays, dict(zip(_NAMES, shapes, strict=True)))
        found = {name: arrays[name].detach().cpu().double().numpy().copy() for name in _NAMES}
        _check_values(found)
        width = int(found["num_channels"])
        transitions = np.vstack([found["transitions"], found["start"]])
        if counted := _counted(arrays, width):
            moments = count_moments(found["frames"], found["atoms"])
        else:
            moments = Moments(found["frames"], *_unpack(found["atoms"], width))
        return cls(
            moments=moments,
            counted=counted,
            names=read_names(arrays),
            transitions=transitions / transitions.sum(1, keepdims=True),
            num_sequences=float(found["num_sequences"]),
            width=width,
            noise_prior=float(found["noise_prior"]) or None,
        )


def all_states(models: Sequence[Parameters]) -> Moments:
    return Moments(*map(np.concatenate, zip(*(model.moments for model in models), strict=True)))


def common_noise_prior(models: Sequence[Parameters]) -> float | None:
    return float(np.median([model.noise_prior or 0 for model in models])) or None


def pool(models: Sequence[Parameters], assignments: Sequence[np.ndarray]) -> Parameters:
    """Pool each fused state's frames and transitions. `assignments` has (K_j,) rows a model."""
    moments = all_states(models).pool(np.concatenate(assignments))
    size = len(moments.counts)
    # One more transition from each state lets a path link states that no client holds together.
    counts = np.tile(moments.counts / moments.counts.sum(), (size + 1, 1))
    for model, rows in zip(models, assignments, strict=True):
        visits = np.append(model.moments.counts, model.num_sequences)
        np.add.at(counts, np.ix_(np.append(rows, size), rows), visits[:, None] * model.transitions)
    num_sequences = sum(model.num_sequences for model in models)
    transitions, noise_prior = counts / counts.sum(1, keepdims=True), common_noise_prior(models)
    names = next((model.names for model in models if model.names), None)
    width, counted = models[0].width, models[0].counted
    return Parameters(moments, transitions, num_sequences, width, noise_prior, counted, names)


def _check_values(found: dict[str, np.ndarray]) -> None:
    for name in ("frames", "num_sequences"):
        if (found[name] <= 0).any():
            raise InputError(f"{name}: expected a positive count, got {found[name].min()}.")
    if found["num_channels"] < 1 or found["num_channels"] % 1:
        raise InputError(f"num_channels: expected a positive integer, got {found['num_channels']}.")
    if found["noise_prior"] < 0:
        raise InputError(f"noise_prior: expected 0 (learned) or more, got {found['noise_prior']}.")
    for name in ("transitions", "start"):
        if (found[name] < 0).any() or (np.abs(found[name].sum(-1) - 1) > _ROUNDING).any():
            raise InputError(f"{name}: expected probabilities that sum to 1.")


def _counted(arrays: Arrays, width: int) -> str | None:
    if "counted" not in arrays:
        return None
    if (code := arrays["counted"].tolist()) not in range(len(COUNT_EMISSIONS)):
        raise InputError(f"counted: expected an integer below {len(COUNT_EMISSIONS)}, got {code}.")
    emission, atoms = COUNT_EMISSIONS[int(arrays["counted"])], arrays["atoms"]
    if atoms.shape[1] != width or (atoms < 0).any():
        raise InputError(f"atoms: expected {width} columns of at least 0 for {emission} emissions.")
    if emission == "categorical" and ((atoms.sum(1) - 1).abs() > _ROUNDING).any():
        raise InputError("atoms: expected probabilities that sum to 1.")
    return emission


def _unpack(atoms: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    windows = {size * (size + 3) // 2: size for size in (width, 2 * width)}
    if (size := windows.get(atoms.shape[1])) is None:
        raise InputError(
            f"atoms: expected {' or '.join(map(str, windows))} columns for {width} channels, "
            f"got {atoms.shape[1]}."
        )
    rows, columns = np.tril_indices(size)
    covariances = np.empty((len(atoms), size, size))
    covariances[:, rows, columns] = covariances[:, columns, rows] = atoms[:, size:]
    for state in torch.linalg.cholesky_ex(torch.from_numpy(covariances)).info.nonzero()[:1]:
        raise InputError(f"state {int(state)}: expected a positive definite covariance.")
    return atoms[:, :size], covariances
