"""The match: of components by their means, with their covariances as a hint at the scale."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_spahm._arrays import pack_words
from torch_spahm._checks import require_shapes
from torch_spahm._columns import read_names, write_names
from torch_spahm._inputs import working_device
from torch_spahm.aggregation import Aggregate, Aggregator, Arrays, Match, Shared
from torch_spahm.errors import InputError
from torch_spahm.families import Gaussian
from torch_spahm.fusion import fuse, fuse_likeliest
from torch_spahm.mixtures._components import Components, common_kind, pool
from torch_spahm.mixtures._privacy import as_allowed
from torch_spahm.mixtures._refine import summarize
from torch_spahm.mixtures._scaling import Scaling, agree

if TYPE_CHECKING:
    from torch_spahm.mixtures._client import MixtureClient

_NOISE_SHARES = (0.3, 0.1, 0.03, 0.01)


def match_components(server: Aggregator) -> Match:
    return Match(
        request=lambda state: {},
        upload=_upload,
        check=_check,
        layout=lambda reply: "a scaler first" if "scale" in reply else "no scaler",
        combine=partial(_combine, server),
    )


def _upload(site: "MixtureClient", shared: Shared) -> Arrays:
    own, worth = site._components, site._worth(shared)
    if own.kind == "kmeans" and site._rows is not None and len(site._rows):
        # The model records one variance for all its clusters, but the rows show each one's.
        measured, _ = summarize(own, site._in(site._scaling), worth)
        own = measured._replace(sizes=measured.sizes / worth.sum(), means=own.means)
    own, scaling = as_allowed(site, own, shared)
    return own.write() | {
        "atoms": own.means.float() if site._is_single else own.means,
        "min_rows": torch.tensor(shared.policy.min_rows),
        "num_rows": torch.tensor(site._num_rows or 0, dtype=torch.float64),
        "reg_covar": torch.tensor(site._reg_covar, dtype=torch.float64),
        **write_names(site._features),
        **(scaling._asdict() if scaling else {}),
    }


def _check(state: Arrays, reply: Arrays) -> None:
    sent = Components.read(reply)
    Scaling.read(reply)
    require_shapes(reply, {"num_rows": (), "min_rows": (), "reg_covar": ()})
    if reply["num_rows"] < 0 or reply["reg_covar"] < 0:
        raise InputError("expected no negative count or reg_covar")
    if len(read_names(reply) or ()) not in (0, sent.means.shape[1]):
        raise InputError(f"feature_names: expected none or {sent.means.shape[1]}")


def _combine(server: Aggregator, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
    device = working_device([reply["atoms"] for reply in replies], server.device)
    everyone, replies = replies, [reply for reply in replies if reply["sizes"].any()]
    if not replies:
        raise InputError("Expected a site with a component of rows enough for its policy to show.")
    parts = [Components.read(reply, device) for reply in replies]
    counted = [float(reply["num_rows"]) for reply in replies]
    typical = sum(counted) / sum(map(bool, counted)) if any(counted) else 1.0
    kind = common_kind(part.kind for part in parts)
    reg_covar = max(float(reply["reg_covar"]) for reply in replies)
    scalings = [own for reply in replies if (own := Scaling.read(reply))]
    if common := scalings and agree(scalings, [rows or typical for rows in counted]):
        parts = [common.convert(*each, reg_covar) for each in zip(parts, scalings, strict=True)]
    used = []
    for part, num_rows in zip(parts, counted, strict=True):
        scaled = part._replace(sizes=part.sizes / part.sizes.sum() * (num_rows or typical))
        # A k-means cluster may have no spread at all, which no Gaussian can stand for.
        floor = reg_covar if part.kind == "kmeans" else 0.0
        used.append(scaled.take(part.sizes > 0).with_added_variance(floor))
    targets = _match(used, server)
    fused = pool(used, targets, kind).write() | {
        "counts": torch.cat(targets).bincount(),
        "features": pack_words(read_names(*replies) or ()),
        "single": torch.tensor(all(r["atoms"].dtype == torch.float32 for r in replies)),
        "scores": torch.zeros(0, dtype=torch.float64),
        "_min_rows": torch.stack([reply["min_rows"].cpu() for reply in everyone]).max(),
        "_reg_covar": torch.tensor(reg_covar, dtype=torch.float64),
        **(common._asdict() if common else {}),
    }
    assignments, found = [], iter(targets)
    for reply in everyone:
        is_shown = (reply["sizes"] > 0).to(device)
        rows = targets[0].new_full(is_shown.shape, -1)
        assignments.append(rows.masked_scatter_(is_shown, next(found)) if is_shown.any() else rows)
    return Aggregate(fused, assignments)


def _match(parts: Sequence[Components], server: Aggregator) -> list[Tensor]:
    """Return the global component of each client's components.

    A few means cannot show how far copies scatter, so a matcher that must learn it keeps them
    apart. But copies lie well within their component's own spread. So the noise is also tried at
    several shares of that, and the likeliest matching wins. A learned noise pays one nat for each
    of its variances, which is Akaike's correction.
    """
    means = [part.means for part in parts]
    if server.family is not None:
        return server._fuse_atoms(means).assignments
    everyone = torch.cat(means)
    sizes = torch.cat([part.sizes for part in parts])
    within = sizes @ torch.cat([part.spreads(matrices=False) for part in parts]) / sizes.sum()
    # Columns that say nothing are left out, since each noise level would score them differently.
    varies = everyone.var(0, correction=0) > 1e-20 * (within + everyone.square().mean(0))
    if varies.any():
        means, within = [mean[:, varies] for mean in means], within[varies]

    prior, seed, num_atoms = server.prior, server.seed, server.num_atoms
    if not (within > 1e-100).all():
        return fuse(means, prior=prior, seed=seed, num_atoms=num_atoms).assignments
    # A variance learned for each column would trust most those that say least, such as pixels that
    # are nearly always blank. And a mean far from the rest is a blend of two clusters, not a copy
    # in a heavy tail. So the noise keeps the components' shape, and only its size is learned.
    scaled = [mean * within.rsqrt() for mean in means]
    shaped = partial(Gaussian, isotropic=True, degrees_of_freedom=math.inf)
    learned = (scaled, shaped(), -1)  # the learned variance has Akaike's price
    given = [(scaled, shaped(noise_variance=share), 0) for share in _NOISE_SHARES]
    return fuse_likeliest([learned, *given], prior, seed, num_atoms).assignments
