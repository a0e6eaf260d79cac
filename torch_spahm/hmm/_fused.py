"""`FusedHMM`: an `HMM` that also knows which clients' states it was made from."""

from collections.abc import Sequence
from typing import Self

from torch import Tensor

from torch_spahm._rounds.result import require_result
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.hmm._model import HMM
from torch_spahm.hmm._parameters import Parameters


class FusedHMM(Fused, HMM):
    """All the clients' states in one HMM. Get one from `fuse_models`, `from_arrays` or `load`."""

    _KIND = "fused-hmm"

    def __init__(
        self, parameters: Parameters, counts: Tensor, assignments: Sequence[Tensor] = ()
    ) -> None:
        HMM.__init__(self, parameters)
        self.counts, self.assignments = counts, list(assignments)

    @classmethod
    def _read(cls, arrays: Arrays) -> Self:  # type: ignore[override]
        require_result(arrays, {"atoms", "counts", "transitions"}, "an HMMAggregator")
        return cls(Parameters.read(arrays), arrays["counts"].cpu().clone())

    def _write(self) -> Arrays:
        return self._parameters.write() | {"counts": self.counts}
