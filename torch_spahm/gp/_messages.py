"""The arrays that clients and the server exchange, and the checks on those from clients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm.aggregation import Arrays, Policy
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.factors import Factor
from torch_spahm.gp._maths.linalg import (
    diagonal,
    pack_lower,
    packed_size,
    unpack_lower,
    unpack_symmetric,
)
from torch_spahm.gp._maths.prior import Prior, decode
from torch_spahm.gp._maths.sums import Sums

MAX_POINTS = 8192
"""The most fused points of one latent function. A round's sums grow as their square."""

REFINE = "refine"
NARROW = "narrow/"

_INTEGERS = ("blueprint", "counts", "feature_names", "likelihood")
_BYTES = (torch.uint8, torch.bool)
_ROUNDING = 1e-8
_RESOLUTION = 1e-12  # far below one row's precision


class Layout(NamedTuple):
    """The sizes that a blueprint fixes. An atom is a point followed by each task's value there."""

    width: int
    tasks: tuple[int, ...]

    @classmethod
    def of(cls, arrays: Arrays) -> "Layout":
        blueprint = decode(arrays["blueprint"])
        return cls(blueprint["width"], tuple(blueprint["tasks"]))

    @property
    def max_points(self) -> int:
        return int(MAX_POINTS / math.prod(self.tasks) ** 0.5)

    @property
    def atom_width(self) -> int:
        return self.width + (self.tasks[0] if self.tasks else 1)

    def join(self, points: Tensor, values: Tensor) -> Tensor:
        return torch.cat([points, values.reshape(-1, len(points)).T], dim=1)

    def points(self, atoms: Tensor) -> Tensor:
        return atoms[:, : self.width]

    def values(self, atoms: Tensor) -> Tensor:
        return atoms[:, self.width :].T.reshape(*self.tasks, -1)

    def own_values(self, atoms: Tensor, points: Tensor) -> Tensor:
        """Return each task's values at a factor's `points`, which may be that task's own."""
        values = self.values(atoms)
        return values if points.ndim == 2 else values.unflatten(1, (len(points), -1)).diagonal().T


def on_device(arrays: Arrays, device: torch.device | str | None) -> dict[str, Tensor]:
    """Move arrays, as float64. Text and counts stay integers."""
    return {
        name: value.to(
            device, None if name in _INTEGERS or value.dtype in _BYTES else torch.float64
        ).contiguous()
        for name, value in arrays.items()
    }


def write_prior(prior: Prior, points: Tensor, noise: Tensor | None) -> dict[str, Tensor]:
    arrays = {"blueprint": prior.encode(), "hyperparameters": prior.hyperparameters}
    if "custom" in prior.blueprint:
        arrays["signature"] = prior.signature(points)
    return arrays if noise is None else arrays | {"noise": noise}


def write_limits(limits: Tensor, hyperparameters: Tensor) -> dict[str, Tensor]:
    """Send how far each hyperparameter may go, (2, P), as an angle, so that infinity is finite."""
    return {"limits": (limits - hyperparameters).atan()}


def read_limits(reply: Arrays) -> Tensor:
    """A fused GP sends none, as it has no constraints."""
    own = reply["hyperparameters"]
    return own + reply.get("limits", own.new_tensor([[-torch.inf], [torch.inf]]).atan()).tan()


def write_factor(factor: Factor) -> dict[str, Tensor]:
    return {"precision_root": pack_lower(factor.root), "targets": factor.targets}


def read_factor(reply: Arrays, layout: Layout) -> Factor:
    """Read a client's factor. If each task has its own points, the atoms list them task by task."""
    points, targets = layout.points(reply["atoms"]), reply["targets"]
    if len(points) != targets.shape[-1]:
        points = points.reshape(*layout.tasks, -1, layout.width)
    return Factor(points, unpack_lower(reply["precision_root"]), targets)


def narrowed(reply: Arrays) -> Arrays:
    """Give a fused GP's upload the factor that it had before its covariance was widened."""
    own = {k.removeprefix(NARROW): v for k, v in reply.items() if k.startswith(NARROW)}
    return {**reply, **own}


def clients_behind(uploads: Sequence[Arrays]) -> Tensor:
    """Return how many clients each upload stands for, (J,). Only a fused GP's has several."""
    return torch.stack([u.get("num_clients", u["atoms"].new_ones(())) for u in uploads])


def write_room(rows: int, policy: Policy) -> dict[str, Tensor]:
    """Send a site's rows, and the inverse of its most features a row, which may be infinite."""
    return {"room": torch.tensor([rows, 1 / policy.max_features_per_row], dtype=torch.float64)}


def read_room(uploads: Sequence[Arrays]) -> float:
    """Return how many points the sites' sums may be at, even if a third of the rows drop out."""
    rooms = [upload["room"].tolist() for upload in uploads if "room" in upload]
    rows, strictest = sum(room[0] for room in rooms), max((room[1] for room in rooms), default=0)
    return max(int(2 / 3 * rows / strictest), 1) if strictest else torch.inf


def check_factor(reply: Arrays, layout: Layout) -> None:
    count = len(reply["atoms"])
    if "targets" in reply and layout.tasks and reply["targets"].numel() == count:
        count = reply["targets"].shape[-1]
    shapes = {"targets": (count,), "precision_root": (packed_size(count),)}
    require_shapes(reply, {name: (*layout.tasks, *shape) for name, shape in shapes.items()})
    if not (diagonal(unpack_lower(reply["precision_root"])) > 0).all():
        raise InputError(
            "precision_root: expected the Cholesky factor of a positive definite matrix, "
            "got a diagonal that is not positive"
        )


def write_sums(sums: Sums) -> dict[str, Tensor]:
    return sums._replace(gram=pack_lower(sums.gram))._asdict()


def read_sums(reply: Arrays) -> Sums:
    gram = unpack_symmetric(reply["gram"])
    return Sums(gram, reply["projection"], reply["misfit"], reply["num_rows"])


def check_sums(reply: Arrays, layout: Layout, size: int) -> None:
    shapes = {"gram": (packed_size(size),), "projection": (size,), "misfit": ()}
    require_shapes(
        reply, {name: (*layout.tasks, *shape) for name, shape in shapes.items()} | {"num_rows": ()}
    )
    sums = read_sums(on_device(reply, None))
    if sums.num_rows < 0 or sums.num_rows != sums.num_rows.round():
        raise InputError(f"num_rows: expected a number of rows, got {float(sums.num_rows)}")
    # Sums of real rows make [[gram, projection], [projectionᵀ, misfit]] positive semi-definite.
    top = torch.cat([sums.gram, sums.projection[..., None]], dim=-1)
    bottom = torch.cat([sums.projection, sums.misfit[..., None]], dim=-1)
    moments = torch.cat([top, bottom[..., None, :]], dim=-2)
    slack = _ROUNDING * diagonal(moments).abs().sum(-1, keepdim=True) + _RESOLUTION
    diagonal(moments).add_(slack)
    if torch.linalg.cholesky_ex(moments).info.any():
        raise InputError("gram, projection and misfit: expected a positive semi-definite matrix")
