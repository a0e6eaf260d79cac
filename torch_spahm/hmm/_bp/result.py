"""`BPHMM`: the library as an `HMM`, with what each training sequence made of it."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import FormatError, InputError
from torch_spahm.hmm._bp.chain import TRACE, labels_of
from torch_spahm.hmm._bp.state import State
from torch_spahm.hmm._model import HMM
from torch_spahm.hmm._moments import Moments
from torch_spahm.hmm._parameters import Parameters

_KIND = "bp-hmm"
_VERSION = 1


class BPHMM(HMM):
    """K behaviours that N sequences share, the largest first. Get one from `fit_bphmm` or `load`.

    As an `HMM` it decodes and scores new sequences, with all the sequences' transitions pooled.

    Attributes:
        paths: One (T,) int64 tensor a training sequence: each frame's behaviour.
        trace: Columns with a row for each chain's start and sweeps: ``chain``, ``iteration``,
            CPU ``seconds``, ``log_joint``, the ``behaviours`` in use, and ``monitor``.
    """

    def __init__(self, parameters: Parameters, paths: Sequence[Tensor], trace: np.ndarray) -> None:
        super().__init__(parameters)
        self.paths = list(paths)
        self.trace = dict(zip(["chain", *TRACE], trace.T, strict=True))

    @property
    def features(self) -> Tensor:
        """(N, K) whether each training sequence uses each behaviour."""
        return torch.stack([path.bincount(minlength=self.num_states) > 0 for path in self.paths])

    def save(self, path: PathLike) -> None:
        """Write one versioned safetensors file, atomically."""
        trace = torch.from_numpy(np.column_stack([*self.trace.values()]))
        own = {"paths": torch.cat(self.paths), "trace": trace}
        lengths = [len(each) for each in self.paths]
        write_tensors(path, _KIND, _VERSION, self._parameters.write() | own, {"lengths": lengths})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote. Nothing is unpickled.

        Raises:
            FormatError: If the file is damaged, of another kind, or from a newer release.
        """
        _, tensors, fields = read_tensors(path, _KIND, _VERSION)
        try:
            paths = tensors["paths"].split(fields["lengths"])
            return cls(Parameters.read(tensors), paths, tensors["trace"].numpy())
        except (InputError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise FormatError(f"{path} is damaged: {error}") from error


def summarise(state: State, trace: np.ndarray, names: list[str] | None) -> BPHMM:
    """Leave out the behaviours that hold no frame, and number the others from the largest down."""
    model, sizes = state.model, {k: own.scatter[0, 0] for k, own in state.library.items()}
    kept = sorted(filter(sizes.get, sizes), key=lambda k: -sizes[k])
    places = np.zeros(state.unused_number, np.int64)
    places[kept] = np.arange(len(kept))
    paths = [places[labels] for labels in labels_of(state)]
    counts = np.vstack([model.pseudocounts(len(kept)), np.ones(len(kept))])
    for path in paths:
        np.add.at(counts, (np.append(-1, path[:-1]), path), 1)
    parameters = Parameters(
        moments=model.data.whitening.undo(Moments.of(state.scatter(kept))),
        transitions=counts / counts.sum(1, keepdims=True),
        num_sequences=len(paths),
        width=model.data.width,
        noise_prior=model.emissions.noise_weight,
        names=names,
    )
    return BPHMM(parameters, [*map(torch.from_numpy, paths)], trace)
