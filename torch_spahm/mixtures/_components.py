"""A mixture as sizes, means and covariances: its arrays on the wire, and pooling by moments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._moments import pool_moments
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError

# Messages hold a kind's position here, so the order never changes.
KINDS = ("kmeans", "spherical", "diag", "tied", "full")

_ROUNDING = 1e-5  # models may have been fitted in float32


class Components(NamedTuple):
    """K components in D dimensions, in float64.

    Attributes:
        kind: One of `KINDS`. "kmeans" has hard assignments and spherical covariances.
        sizes: (K,) the rows in each.
        means: (K, D).
        covariances: In scikit-learn's shape for the kind; see `covariance_shape`.
    """

    kind: str
    sizes: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def read(cls, arrays: Arrays, device: torch.device | str | None = None) -> "Components":
        """Read and check what `write` made."""
        if "kind" not in arrays or "atoms" not in arrays or arrays["atoms"].ndim != 2:
            raise InputError(
                "expected a mixture, as a MixtureClient or a MixtureAggregator sends; "
                f"got the arrays {sorted(arrays)}"
            )
        if (code := arrays["kind"].tolist()) not in range(len(KINDS)):
            raise InputError(f"kind: expected an integer below {len(KINDS)}, got {code}")
        kind, (count, width) = KINDS[int(arrays["kind"])], arrays["atoms"].shape
        shapes = {"sizes": (count,), "atoms": (count, width)}
        shapes["covariances"] = covariance_shape(kind, count, width)
        require_shapes(arrays, shapes)
        found = cls(kind, *(arrays[name].to(device, torch.float64) for name in shapes))
        if (found.sizes < 0).any():
            raise InputError(f"sizes: expected numbers of rows, got {float(found.sizes.min())}")
        found._check_covariances()
        return found

    def write(self) -> dict[str, Tensor]:
        arrays = {"sizes": self.sizes, "atoms": self.means, "covariances": self.covariances}
        return {"kind": torch.tensor(KINDS.index(self.kind)), **arrays}

    def take(self, rows: Tensor) -> "Components":
        covariances = self.covariances if self.kind == "tied" else self.covariances[rows]
        return Components(self.kind, self.sizes[rows], self.means[rows], covariances)

    def spreads(self, *, matrices: bool) -> Tensor:
        """Return each component's covariance, (K, D, D), or only its diagonal, (K, D)."""
        count, width = self.means.shape
        if has_matrices(self.kind):
            full = self.covariances.expand(count, width, width)
            return full if matrices else full.diagonal(dim1=-2, dim2=-1)
        columns = self.covariances if self.kind == "diag" else self.covariances[:, None]
        columns = columns.expand(count, width)
        return columns.diag_embed() if matrices else columns

    def with_added_variance(self, variance: float) -> "Components":
        if not has_matrices(self.kind):
            return self._replace(covariances=self.covariances + variance)
        identity = torch.eye(self.means.shape[1]).to(self.covariances)
        return self._replace(covariances=self.covariances + variance * identity)

    def _check_covariances(self) -> None:
        if (self.spreads(matrices=False) < 0).any():
            raise InputError("covariances: expected variances of at least 0, got a negative one")
        if has_matrices(self.kind):
            scale = self.covariances.diagonal(dim1=-2, dim2=-1).sqrt().clamp(min=1e-150)
            correlations = self.covariances / scale[..., None] / scale[..., None, :]
            slack = _ROUNDING * scale.shape[-1] * torch.ones_like(scale).diag_embed()
            is_skew = ((correlations - correlations.mT).abs() > 100 * _ROUNDING).any()
            if is_skew or torch.linalg.cholesky_ex(correlations + slack).info.any():
                raise InputError("covariances: expected symmetric positive semi-definite matrices")


def has_matrices(kind: str) -> bool:
    return kind in ("tied", "full")


def covariance_shape(kind: str, count: int, width: int) -> tuple[int, ...]:
    shapes = {"diag": (count, width), "tied": (width, width), "full": (count, width, width)}
    return shapes.get(kind, (count,))


def common_kind(kinds: Iterable[str]) -> str:
    """Return the simplest kind that can stand for all of these."""
    present = set(kinds)
    if "tied" in present and len(present) > 1:
        return "full"
    return max(present, key=KINDS.index)


def restrict(kind: str, sizes: Tensor, spreads: Tensor) -> Tensor:
    """Return the likeliest covariances of this kind, given what `Components.spreads` returns."""
    if kind == "tied":
        return torch.tensordot(sizes / sizes.sum().clamp(min=1e-300), spreads, dims=1)
    return spreads if kind in ("diag", "full") else spreads.mean(1)


def pool(parts: Sequence[Components], targets: Sequence[Tensor], kind: str) -> Components:
    """Give each global component the size, mean and covariance of all its parts' rows together.

    Args:
        parts: Components of positive size.
        targets: The global component, from 0 up with no gaps, of each part's components.
        kind: The result's kind.
    """
    sizes, means, spreads = pool_moments(
        torch.cat([part.sizes for part in parts]),
        torch.cat([part.means for part in parts]),
        (part.spreads(matrices=has_matrices(kind)) for part in parts),
        torch.cat(list(targets)),
    )
    return Components(kind, sizes, means, restrict(kind, sizes, spreads))
