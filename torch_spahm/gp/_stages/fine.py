"""Both halves of the fine layer's two rounds: agreeing on its scales, and matching its points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._inputs import MAX_ATOMS_PER_CLIENT
from torch_spahm._rounds.aggregator import public
from torch_spahm._rounds.policy import count_people
from torch_spahm._rounds.stages import Record
from torch_spahm._rounds.totals import add_up
from torch_spahm.aggregation import Aggregate, Arrays, Match, Shared
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.fine_layer import BY_POINT, FineLayer, each_row, join
from torch_spahm.gp._maths.fine_points import average, group, match, refitted
from torch_spahm.gp._maths.fine_scales import Scales, agree, kernel_of, learn_scales
from torch_spahm.gp._messages import Layout, on_device
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._result.fused import read_fused

if TYPE_CHECKING:
    from torch_spahm.gp._aggregator import GPAggregator

POINTS = "match/fine"

# The clients send this many times the budget, and the match decides where points can be spared.
_SURPLUS = 3
_CHECKED_ROWS = 1000
_HELD_OUT = 5  # one point in so many
_BETWEEN_STEPS = 4
_CHANCE = 2.0  # standard errors


@dataclass(frozen=True)
class Survey(Record):
    fine_rows: Tensor  # of all the sites


def scales(server: "GPAggregator") -> Match:
    """Each site shows its own scales, since their median is no sum."""

    def upload(site: Local, shared: Shared) -> Arrays:
        x, residuals, coarse = _residuals(site, shared)
        # Among its own rows, a site's level would pass for structure that they all share.
        own = learn_scales(x, residuals - residuals.mean(), coarse)
        if not site.can_show(shared.policy):
            own = own._replace(gain=0.0, gain_variance=0.0)
        if own.gain <= 0:  # its position would not be used
            own = own._replace(position=0 * own.position)
        found = own._asdict() | {"num_rows": len(x)}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}

    def check(state: Arrays, reply: Arrays) -> None:
        shapes = dict.fromkeys(("gain", "gain_variance", "num_rows"), ())
        require_shapes(reply, {"position": (Layout.of(state).width + 1,), **shapes})
        if reply["num_rows"] < 1 or reply["gain_variance"] < 0:
            raise InputError("expected a row or more, and a gain_variance of at least 0")

    def combine(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        found = [
            Scales(r["position"].numpy(force=True), float(r["gain"]), float(r["gain_variance"]))
            for r in replies
        ]
        rows = state["atoms"].new_tensor(sum(int(reply["num_rows"]) for reply in replies))
        return Aggregate({**state, **kernel_of(agree(found), rows), **Survey(rows).write()})

    return Match("scales", upload=upload, check=check, combine=combine)


def is_needless(state: Arrays) -> bool:
    """Whether the sites found nothing at short range."""
    return "share/fine" not in state


def points(server: "GPAggregator") -> Match:
    def request(state: Arrays) -> Arrays:
        rate = _SURPLUS * server.max_fine_points / Survey.read(state).fine_rows
        return public(state) | {"min_rows": torch.tensor(server.min_rows), "points_per_row": rate}

    def check(state: Arrays, reply: Arrays) -> None:
        count, width = len(reply["atoms"]), Layout.of(state).width
        require_shapes(reply, {"atoms": (count, width), "values": (count,), "rows": (count,)})
        require_shapes(reply, {"scatter": (), "misfit": (2,)})
        if (reply["rows"] < server.min_rows).any() or reply["scatter"] < 0:
            raise InputError(
                f"expected points of at least {server.min_rows} rows, and no negative scatter"
            )

    def combine(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        device = server.device or replies[0]["atoms"].device
        replies = [on_device(reply, device) for reply in replies]
        local = join(on_device(state, device), replies)
        layer, assignments = _fuse(
            local, replies, state["noise"].to(device), server.max_fine_points, server.seed
        )
        return Aggregate({**state, **layer.write()}, assignments)

    return Match(POINTS, request=request, upload=_upload_points, check=check, combine=combine)


def _residuals(site: Local, shared: Arrays) -> tuple[Tensor, Tensor, Tensor]:
    """Return the inputs (N, D), their residuals (N,), and the shared model's points (M, D)."""
    shared = on_device(shared, site.view.device)
    model, (x, y) = read_fused(shared, site.like(shared)), site.require_rows()
    return x, y - model._mean_at(x), model.inducing_points


def _upload_points(site: Local, shared: Shared) -> Arrays:
    (x, residuals, _), asked = _residuals(site, shared), on_device(shared, site.view.device)
    policy, people = shared.policy, site.people
    assert people is not None
    if (min_rows := max(int(asked["min_rows"]), policy.min_rows)) > asked["min_rows"]:
        shared.changes.append(f"Averaged {min_rows} rows a point, though asked for fewer.")
    most = min(policy._most_parameters(len(x)), MAX_ATOMS_PER_CLIENT)
    count = int(min(math.ceil(len(x) * asked["points_per_row"]), most))
    rows = join(asked, [each_row(x, residuals)])
    own, scatter, misfit = rows.take(x.new_zeros(0).long()), x.new_zeros(()), x.new_zeros(2)
    if len(x) >= min_rows and count:
        grouped = average(rows, labels := group(rows, count, min_rows))
        is_shown = count_people(people, labels.numpy(force=True), len(grouped)) >= policy.min_rows
        if withheld := int((~is_shown).sum()):
            shared.changes.append(f"Withheld {withheld} fine points, each of too few people.")
        if is_shown.any():
            own = grouped.take(torch.from_numpy(is_shown).to(x.device))
            scatter = ((x - grouped.atoms[labels]) / own.lengthscales).square().sum()
            misfit = _misfit(own, x, residuals, asked["noise"])
    return {name: getattr(own, name) for name in BY_POINT} | {"scatter": scatter, "misfit": misfit}


def _misfit(layer: FineLayer, x: Tensor, residuals: Tensor, noise: Tensor) -> Tensor:
    """Sum the rows' squared errors beyond the layer's variance, and their nearness to its points.

    The layer takes a group's mean residual for the value at its mean input. That is far off where
    the function bends within a group. These rows made the points, so the excess is if anything low.
    """
    step = -(-len(x) // _CHECKED_ROWS)
    given = layer.condition(x[::step])
    errors = (residuals[::step] - layer.mean(given)).square() / noise
    excess = errors - (1 - layer.share + given.variance)
    return step * torch.stack([excess.sum(), (1 - given.variance / layer.share).sum()])


def _fuse(
    local: FineLayer, replies: Sequence[Arrays], noise: Tensor, max_points: int, seed: int
) -> tuple[FineLayer, Sequence[Tensor]]:
    """Match the points in the kernel's metric, and average the copies."""
    sizes = [len(reply["atoms"]) for reply in replies]
    if not len(local):
        return local, local.rows.long().split(sizes)
    fits = add_up([{name: reply[name] for name in ("scatter", "misfit")} for reply in replies])
    # Points are copies within the standard error of their place, or where noise hides their gap.
    error = math.sqrt(fits["scatter"] * len(local)) / float(local.rows.sum())
    radius = max(error, 1 - float(local.share))
    labels = match(local, sizes, radius, max_points, seed)
    between = _between_sites(local, noise)
    local = local.offset_by(between)
    more, near = fits["misfit"]
    blur = (more / near).clamp(0, local.share) if near > 0 else between
    layer = refitted(average(local, labels), local)
    return replace(layer, blur=blur.maximum(between)), labels.split(sizes)


def _between_sites(local: FineLayer, noise: Tensor) -> Tensor:
    """Return the variance that each point needs, beyond its rows' noise, to fit held-out ones."""
    between = noise.new_zeros(())
    if len(local) < 2 * _HELD_OUT:
        return between
    index = torch.arange(len(local), device=noise.device)
    is_held = index % max(len(local) // _CHECKED_ROWS, _HELD_OUT) == 0
    held = local.take(is_held)
    for _ in range(_BETWEEN_STEPS):
        rest = local.take(~is_held).offset_by(between)
        given = rest.condition(held.atoms)
        errors = (held.values - rest.mean(given)).square() / noise
        excess = errors - ((1 - local.share) / held.rows + between + given.variance)
        if not between and excess.mean() <= _CHANCE * excess.std() / len(held) ** 0.5:
            break
        # It adds to the held point's variance in full, and to each neighbour's by its weight.
        slope = 1 + given.weights.square().sum(1).mean()
        between = (between + excess.mean() / slope).clamp_min(0)
    return between
