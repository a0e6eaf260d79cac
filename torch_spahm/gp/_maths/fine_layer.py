"""The fine layer's points, and predicting from the nearest few."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.spatial import KDTree
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm.aggregation import Arrays

_NEIGHBOURS = 24
_CHUNK = 2048

BY_POINT = ("atoms", "values", "rows")


class Conditional(NamedTuple):
    """For N inputs, their nearest points and their weights, (N, k), and a variance, (N,)."""

    rows: Tensor
    weights: Tensor
    variance: Tensor


@dataclass(frozen=True, eq=False)
class FineLayer:
    """A GP with the covariance share·exp(-distance), and noise 1 - share, seen at L points.

    Variances are in units of the shared model's noise, which the layer splits into a part that
    nearby rows explain and a part that they do not. Far from every point it changes nothing.

    Attributes:
        atoms: (L, D) each the mean input of some rows.
        values: (L,) their mean residual.
        rows: (L,) the value's precision in units of one row's: their number, if sites agree.
        lengthscales: (D,).
        share: ().
        blur: () the variance near the points from averaging rows, or from sites that disagree.
    """

    atoms: Tensor
    values: Tensor
    rows: Tensor
    lengthscales: Tensor
    share: Tensor
    blur: Tensor | None = None

    @classmethod
    def read(cls, arrays: Arrays) -> "FineLayer | None":
        """Undo `write`, if `arrays` holds a layer."""
        if not len(arrays.get("atoms/fine", ())):
            return None
        count, width = arrays["atoms/fine"].shape
        names = [f"{field.name}/fine" for field in fields(cls)][: 5 + ("blur/fine" in arrays)]
        shapes = [(count, width), (count,), (count,), (width,), (), ()]
        require_shapes(arrays, dict(zip(names, shapes, strict=False)))
        return cls(*(arrays[name].double() for name in names))

    def write(self) -> dict[str, Tensor]:
        parts = {f"{field.name}/fine": getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in parts.items() if part is not None}

    def __len__(self) -> int:
        return len(self.atoms)

    def take(self, index: Tensor) -> "FineLayer":
        return replace(self, **{name: getattr(self, name)[index] for name in BY_POINT})

    def offset_by(self, variance: Tensor) -> "FineLayer":
        """Trust each point less, for an error of this `variance` that all its rows share."""
        return replace(self, rows=self.rows / (1 + self.rows * variance / (1 - self.share)))

    def condition(self, x: Tensor) -> Conditional:
        """Weigh the points nearest to each input, (N, D), in time and memory linear in N."""
        count, parts = min(_NEIGHBOURS, len(self.atoms)), []
        for inputs in x.split(_CHUNK):
            found = self.tree.query(self.scaled(inputs).numpy(force=True), range(1, count + 1))
            rows = torch.from_numpy(found[1]).to(x.device)
            near = self.atoms[rows]
            joint = self._kernel(near, near) + torch.diag_embed((1 - self.share) / self.rows[rows])
            cross = self._kernel(near, inputs[:, None])
            weights = torch.cholesky_solve(cross, torch.linalg.cholesky(joint))
            explained = (weights * cross).sum((1, 2))
            parts.append((rows, weights[..., 0], (self.share - explained).clamp_min(0)))
        return Conditional(*map(torch.cat, zip(*parts, strict=True)))

    def mean(self, given: Conditional) -> Tensor:
        return (given.weights * self.values[given.rows]).sum(1)

    def blurred(self, left: Tensor) -> Tensor:
        """Return the blur at inputs where this part of the layer's variance is `left`, (N,)."""
        return (0 if self.blur is None else self.blur) * (1 - left)

    def covariance(self, x: Tensor) -> Tensor:
        """Return the covariance, (N, N), of the errors of the nearest-neighbour predictions."""
        given = self.condition(x)
        used, columns = given.rows.unique(return_inverse=True)
        weights = x.new_zeros(len(x), len(used)).scatter_(1, columns, given.weights)
        points = self.atoms[used]
        # Each error is the process at an input less the weighted, noisy values at the points.
        cross = self._kernel(x, points) @ weights.T
        noise = (weights * ((1 - self.share) / self.rows[used])) @ weights.T
        pieces = zip(weights.split(_CHUNK, 1), points.split(_CHUNK), strict=True)
        among = sum(w @ self._kernel(part, points) @ weights.T for w, part in pieces)
        return self._kernel(x, x) - cross - cross.T + among + noise

    def scaled(self, x: Tensor) -> Tensor:
        """Put inputs into the kernel's metric."""
        return (x - self.atoms[0]) / self.lengthscales

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.scaled(self.atoms).numpy(force=True))

    def _kernel(self, first: Tensor, second: Tensor) -> Tensor:
        exact = "donot_use_mm_for_euclid_dist"  # the quick way loses the short distances
        distance = torch.cdist(self.scaled(first), self.scaled(second), compute_mode=exact)
        return self.share * torch.exp(-distance)


def each_row(x: Tensor, residuals: Tensor) -> Arrays:
    return {"atoms": x, "values": residuals, "rows": torch.ones_like(residuals)}


def join(kernel: Arrays, parts: Sequence[Arrays]) -> FineLayer:
    """Put the points of all the `parts` under the lengthscales and the share in `kernel`."""
    joined = {name: torch.cat([part[name] for part in parts]) for name in BY_POINT}
    return FineLayer(**joined, lengthscales=kernel["lengthscales/fine"], share=kernel["share/fine"])
