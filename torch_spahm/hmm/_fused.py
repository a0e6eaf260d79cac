"""`FusedHMM`: an `HMM` that also knows which clients' states it was made from."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torch_spahm._arrays import as_tensors
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.hmm._model import HMM
from torch_spahm.hmm._parameters import Parameters


class FusedHMM(HMM):
    """All the clients' states in one HMM. Get one from `fuse_models`, `from_arrays` or `load`.

    Attributes:
        counts: (L,) how many clients hold each state.
        assignments: From `fuse_models`, one (K_j,) int64 tensor a model: the fused state that each
            of its states became. Empty in a federation, where each client is told only its own.
    """

    _KIND = "fused-hmm"

    def __init__(
        self, parameters: Parameters, counts: Tensor, assignments: Sequence[Tensor] = ()
    ) -> None:
        super().__init__(parameters)
        self.counts = counts
        self.assignments = list(assignments)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], assignments: Sequence[Tensor] = ()) -> Self:
        """Build the model from an `HMMAggregator`'s result: tensors, or Flower's `ArrayRecord`."""
        if missing := {"atoms", "counts", "transitions"} - arrays.keys():
            raise InputError(
                f"Expected the result of an HMMAggregator, got no {', '.join(sorted(missing))} "
                f"among {sorted(arrays)}. Did any round succeed?"
            )
        tensors = as_tensors(arrays)
        return cls(Parameters.read(tensors), tensors["counts"].cpu().clone(), assignments)

    def _stored(self) -> tuple[Arrays, dict[str, Any]]:
        tensors = self._parameters.write() | {"counts": self.counts}
        return tensors, {"assignments": [rows.tolist() for rows in self.assignments]}

    @classmethod
    def _restore(cls, tensors: Arrays, fields: dict[str, Any]) -> Self:
        assignments = [torch.tensor(rows) for rows in fields["assignments"]]
        return cls(Parameters.read(tensors), tensors["counts"], assignments)
