"""The fused mixture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torch_spahm._arrays import as_tensors, unpack_words
from torch_spahm.errors import InputError
from torch_spahm.mixtures._components import Components
from torch_spahm.mixtures._estimators import build_model


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMixture:
    """A working scikit-learn estimator, and where its components came from.

    Attributes:
        model: A fitted `KMeans` if every client had one, or else a `GaussianMixture`. Both have
            `weights_` and `covariances_`; for k-means those are each cluster's variance a column.
        assignments: One (K_j,) int64 array a client: the global component that each of its own
            became, or -1 for one that held no rows.
        counts: (L,) how many clients hold each component.
        scores: One for each round of refinement, of the model that the round began with: the mean
            log likelihood of all rows or, for k-means, minus their mean squared distance.
    """

    model: Any
    assignments: list[np.ndarray]
    counts: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Any], assignments: Sequence[Tensor] = ()
    ) -> "FusedMixture":
        """Read a `MixtureAggregator`'s result. Under Flower, only clients have assignments."""
        if missing := {"atoms", "counts", "scores", "single"} - arrays.keys():
            raise InputError(
                f"Expected the result of a MixtureAggregator, got no {', '.join(sorted(missing))} "
                f"among {sorted(arrays)}. Did any round succeed?"
            )
        result = as_tensors(arrays)
        components = Components.read(result)
        dtype = np.float32 if result["single"] else np.float64
        return cls(
            model=build_model(components, unpack_words(result, "features"), dtype),
            assignments=[rows.numpy(force=True) for rows in assignments],
            counts=result["counts"].numpy(force=True),
            scores=result["scores"].numpy(force=True),
        )
