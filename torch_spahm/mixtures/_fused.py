"""The fused mixture."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm._rounds.result import require_result
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.mixtures._components import Components
from torch_spahm.mixtures._estimators import build_model, read_model
from torch_spahm.mixtures._scaling import Scaling, split_pipeline


@dataclass(frozen=True, eq=False, kw_only=True)
class FusedMixture(Fused):
    """A working scikit-learn estimator, and where its components came from.

    Attributes:
        model: A fitted `KMeans` if every client had one, or else a `GaussianMixture`. Both have
            `weights_` and `covariances_`; for k-means those are each cluster's variance a column.
            If the clients had pipelines, it is the last step of one, after a shared scaler.
            A `KMeans` is float32 if every client's was, and labels only rows of its own dtype.
        assignments: One (K_j,) int64 array a client: the global component that each of its own
            became, or -1 for one that held no rows.
        counts: (L,) how many clients hold each component.
        scores: One for each round of refinement, of the model that the round began with: the mean
            log likelihood of all rows or, for k-means, minus their mean squared distance.
    """

    model: Any
    assignments: list[np.ndarray] = field(default_factory=list)
    counts: np.ndarray
    scores: np.ndarray

    _KIND = "fused-mixture"

    @classmethod
    def _read(cls, arrays: Arrays) -> Self:  # type: ignore[override]
        require_result(arrays, {"atoms", "counts", "scores", "single"}, "a MixtureAggregator")
        dtype = np.float32 if arrays["single"] else np.float64
        model = build_model(Components.read(arrays), unpack_words(arrays, "features"), dtype)
        return cls(
            model=scaling.before(model) if (scaling := Scaling.read(arrays)) else model,
            counts=arrays["counts"].numpy(force=True),
            scores=arrays["scores"].numpy(force=True),
        )

    def _write(self) -> Arrays:
        scaling, model = split_pipeline(self.model)
        centres = getattr(model, "cluster_centers_", np.zeros(0))
        return read_model(model)[0].write() | {
            **(scaling._asdict() if scaling else {}),
            "counts": torch.tensor(self.counts),
            "scores": torch.tensor(self.scores),
            "single": torch.tensor(centres.dtype == np.float32),
            "features": pack_words(getattr(self.model, "feature_names_in_", ())),
        }
