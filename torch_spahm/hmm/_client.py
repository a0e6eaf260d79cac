"""A site's fitted HMM."""

from dataclasses import replace
from typing import Any

import numpy as np

from torch_spahm.aggregation import Arrays, Policy, Site
from torch_spahm.errors import InputError
from torch_spahm.hmm._aggregator import HMMAggregator
from torch_spahm.hmm._counts import count_moments
from torch_spahm.hmm._fused import FusedHMM
from torch_spahm.hmm._hmmlearn import from_hmmlearn, is_hmmlearn
from torch_spahm.hmm._model import HMM


class HMMClient(Site):
    """Answers an `HMMAggregator` for one fitted model, which it never changes.

    Args:
        model: An `HMM`, or hmmlearn's Gaussian, Poisson or categorical one, variational or not.
        sequences: For an hmmlearn model, its training sequences or ``(X, lengths)``. They serve
            only to count each state's frames, and another model's are refused. Without them it
            weighs as 10,000 frames, unless it is variational and so has counted its own.
        policy: The site's rules, for which a frame is a row. A state of too few is withheld.
    """

    def __init__(self, model: Any, sequences: Any = None, *, policy: Policy | None = None) -> None:
        self._is_hmmlearn = is_hmmlearn(model)
        if self._is_hmmlearn:
            parameters = from_hmmlearn(model, sequences)
        elif not isinstance(model, HMM):
            raise InputError(
                "expected an HMM, or hmmlearn's Gaussian, Poisson or categorical one; "
                f"got {type(model).__name__}."
            )
        elif sequences is not None:
            raise InputError(
                "expected no sequences with an HMM, which knows its own counts. Pass None for it."
            )
        else:
            parameters = model._parameters
        super().__init__(HMMAggregator()._program, parameters, policy=policy)

    def predictor(self, result: Arrays) -> Any:
        """Build the fused model from the server's result: hmmlearn's, if this client's is."""
        fused = FusedHMM.from_arrays(result)
        return fused.to_hmmlearn() if self._is_hmmlearn else fused


def use_one_alphabet(clients: list[HMMClient]) -> None:
    """Give each categorical model the last symbols too, which hmmlearn omits if it saw none."""
    categorical = [each for each in clients if each._data.emission == "categorical"]
    size = max((each._data.width for each in categorical), default=0)
    for client in categorical:
        own = client._data
        means = np.pad(own.moments.means, [(0, 0), (0, size - own.width)])
        moments = count_moments(own.moments.counts, means)
        client._data = replace(own, moments=moments, width=size)
