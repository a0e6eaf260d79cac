"""Pipelines that scale their columns first. Each site's scaler differs, so one is agreed on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import Moments
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.mixtures._components import Components, has_matrices, restrict

_SCALERS = (StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler)


class Scaling(NamedTuple):
    """A model sees ``(x - shift) / scale``, both (D,). A site's constant column has scale 0."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def read(cls, arrays: Arrays) -> "Scaling | None":
        if "scale" not in arrays:
            return None
        require_shapes(arrays, dict.fromkeys(cls._fields, tuple(arrays["atoms"].shape[1:])))
        if (arrays["scale"] < 0).any():
            raise InputError("scale: expected no negative number")
        return cls(arrays["shift"].cpu().double(), arrays["scale"].cpu().double())

    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x - self.shift.numpy()) / np.where(self.scale > 0, self.scale, 1)

    def convert(self, part: Components, own: "Scaling", reg_covar: float) -> Components:
        """Express in these units the components that were fitted in the units `own`."""
        ratio = (own.scale / self.scale).to(part.means)
        means = part.means * ratio + ((own.shift - self.shift) / self.scale).to(part.means)
        matrices = has_matrices(part.kind)
        spreads = part.spreads(matrices=matrices) * (ratio.outer(ratio) if matrices else ratio**2)
        moved = part._replace(means=means, covariances=restrict(part.kind, part.sizes, spreads))
        return moved if ratio.all() else moved.with_added_variance(reg_covar)

    def before(self, model: Any) -> Pipeline:
        """Return a fitted pipeline of a scaler and `model`, which hands over its feature names."""
        scaler = StandardScaler().fit(np.zeros((1, len(self.shift))))
        scaler.mean_, scaler.scale_ = self.shift.numpy().copy(), self.scale.numpy().copy()
        scaler.var_ = scaler.scale_**2
        if hasattr(model, "feature_names_in_"):
            scaler.feature_names_in_ = vars(model).pop("feature_names_in_")
        return make_pipeline(scaler, model)


def agree(scalings: Sequence[Scaling], num_rows: Sequence[float]) -> Scaling:
    """Pool the scalings as means and deviations: standard scalers give that of all the rows."""
    shifts, scales = (torch.stack(each) for each in zip(*scalings, strict=True))
    rows = [max(round(count), 1) for count in num_rows]
    columns = zip(shifts.T.tolist(), scales.square().T.tolist(), strict=True)
    pooled = [Moments.pooled(map(Moments, rows, *column)) for column in columns]
    shift, scale = shifts.new_tensor([(each.mean, each.scale) for each in pooled]).T.contiguous()
    is_common = (scales == scales[0]).all(0) & (scales[0] > 0)  # as when a scaler only centres
    return Scaling(shift, torch.where(is_common, scales[0], scale))


def split_pipeline(model: Any) -> tuple[Scaling | None, Any]:
    """Return what a pipeline's scalers do, and its last step. Another model has no scaling."""
    if not isinstance(model, Pipeline):
        return None, model
    *scalers, last = (step for _, step in model.steps if step not in (None, "passthrough"))
    probes, varies = None, True
    for scaler in reversed(scalers):
        if not isinstance(scaler, _SCALERS):
            raise InputError(
                f"Expected only scalers before the clustering, got {type(scaler).__name__}."
                " Fit such a step once, for all the sites, and pass the clusterings alone."
            )
        if not hasattr(scaler, "n_features_in_"):
            raise InputError("Expected a fitted Pipeline. Call its fit() first.")
        if probes is None:
            probes = np.outer([0.0, 1.0], np.ones(scaler.n_features_in_))
        probes = scaler.inverse_transform(probes)
        # scikit-learn gives a constant column a scale of 1, whatever its units.
        spread = getattr(scaler, "data_range_", getattr(scaler, "var_", None))
        varies &= True if spread is None else (spread > 1e-20) | (scaler.scale_ != 1)
    if probes is None:
        return None, last
    return Scaling(torch.tensor(probes[0]), torch.tensor((probes[1] - probes[0]) * varies)), last
