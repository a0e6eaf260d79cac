"""The first round: each site shows its points and what it knows there, and they are matched."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torch_spahm._arrays import unpack_words
from torch_spahm._checks import require_shapes
from torch_spahm._columns import read_names, write_names
from torch_spahm._rounds.aggregator import public
from torch_spahm.aggregation import Aggregate, Arrays, Match, Shared
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.disagreement import disagreement
from torch_spahm.gp._maths.factors import Factor, median, widened
from torch_spahm.gp._maths.hyperprior import OFFSETS
from torch_spahm.gp._maths.linalg import pack_lower, unpack_lower
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior, decode, summarize
from torch_spahm.gp._messages import (
    MAX_POINTS,
    NARROW,
    Layout,
    check_factor,
    clients_behind,
    narrowed,
    on_device,
    read_room,
    write_factor,
    write_prior,
    write_room,
)
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._models.upload import of_posterior, of_site, without_factor
from torch_spahm.gp._modes import Mode, read_mode
from torch_spahm.gp._result.fused import FusedGP, check_prior, write_fused
from torch_spahm.gp._stages import refine, sums
from torch_spahm.gp._stages.agreement import common_description
from torch_spahm.gp._stages.placing import Matched, Search, match_atoms, paper_family, place

if TYPE_CHECKING:
    from torch_spahm.gp._aggregator import GPAggregator


_DISAGREEMENT_STEPS = 3  # factors that count for less are fitted less closely, which shows more


class Uploads(NamedTuple):
    """The sites' uploads, their median prior, their mean noise, and the most points of a sum."""

    each: Sequence[Arrays]
    prior: Prior
    noise: Tensor | None
    room: float


Fuse = Callable[["GPAggregator", Uploads], tuple[Matched, Arrays]]


def points(server: "GPAggregator", fuse: Fuse) -> Match:
    """`fuse` is one of `values`, `posteriors` and `start`."""

    def combine(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        device = server.device or replies[0]["atoms"].device
        replies = [on_device(reply, device) for reply in replies]
        # Ordered by content: the search would magnify rounding that depended on the clients' order.
        order = sorted(range(len(replies)), key=lambda j: replies[j]["atoms"].tolist())
        if not (order := [j for j in order if len(replies[j]["atoms"])]):
            raise InputError("Expected a site with rows enough for its policy to show a model.")
        about = common_description(replies, server._asks.is_exact)
        sent = _gather(server, [replies[j] for j in order], read_room(replies))
        matched, fused = fuse(server, sent)
        about |= {"counts": matched.counts, "num_clients": clients_behind(sent.each).sum()}
        shown = dict(zip(order, matched.assignments, strict=True))
        assignments = [shown.get(j, matched.counts[:0]) for j in range(len(replies))]
        return Aggregate({**fused, **server._asks.write(), **about}, assignments)

    return Match(
        upload=_upload,
        combine=combine,
        request=lambda state: public(state) | server._asks.write(),
        check=lambda state, reply: _check(server, on_device(reply, server.device)),
        layout=lambda reply: summarize(decode(reply["blueprint"])),
    )


def _upload(site: Local | FusedGP, shared: Shared) -> Arrays:
    mode = read_mode(shared)
    if isinstance(site, FusedGP):
        upload = _upload_fused(site, mode)
    else:
        if mode.is_exact:
            site.require_gaussian()
        if mode.is_fine and (site.view.tasks or site.view.noise is None):
            raise InputError("The fine mode needs one output, with one noise level for all rows.")
        room = write_room(len(site.require_rows()[0]), shared.policy) if mode.plan else {}
        upload = of_site(site, mode, shared) | room | write_names(site.names)
    return upload if mode.sends_factor else without_factor(upload)


def _upload_fused(fused: FusedGP, mode: Mode) -> dict[str, Tensor]:
    """Answer for the clients in a fused GP, which have gone."""
    if mode.is_exact:
        raise InputError(
            f"mode={mode.name!r} needs every client's rows, and a FusedGP has none. "
            "Use mode='posterior' or mode='refine'."
        )
    fused._warn_of_fine_layer("Fusing again keeps")
    wide, kept = fused._posterior, fused._for_late_sites
    upload = of_posterior(wide, fused.noise) | fused._about | {"counts": fused.counts.clamp_min(1)}
    upload["num_clients"] = kept.get("num_clients", upload["counts"].max().double())
    if mode.sends_factor and not mode.plan and "narrow_root" in kept:
        narrow = Posterior(wide.basis, wide.mean, unpack_lower(kept["narrow_root"]))
        upload |= {NARROW + k: v for k, v in write_factor(Factor.of_posterior(narrow)).items()}
    return upload


def values(server: "GPAggregator", sent: Uploads) -> tuple[Matched, Arrays]:
    """Average the copies of each point and its value, as the paper does."""
    family = paper_family(torch.cat([upload["atoms"] for upload in sent.each]))
    matched = match_atoms(server, sent.each, sent.prior, family, sent.room)
    prior = write_prior(sent.prior, matched.atoms[:, : sent.prior.width], sent.noise)
    return matched, prior | {"atoms": matched.atoms}


def posteriors(server: "GPAggregator", sent: Uploads) -> tuple[Matched, Arrays]:
    """Multiply the sites' factors, and widen the result for what they all miss or disagree on."""
    search = Search.of([*map(narrowed, sent.each)], sent.prior)
    matched, basis = place(server, sent.each, search, sent.prior, sent.room)
    between, weight = _between_sites(sent, search, basis)
    posterior = narrow = search.weighted(weight).posterior(basis)
    if any(NARROW + "targets" in upload for upload in sent.each):
        # An earlier fusion's error stays in the intervals, but costs it no weight.
        wide = Search.of(sent.each, sent.prior).weighted(weight).posterior(basis)
        posterior = Posterior(basis, posterior.mean, wide.root)
    noise = None if sent.noise is None else sent.noise + between
    fused = write_fused(FusedGP(widened(posterior, search.weighted(weight).factors), noise))
    return matched, fused | _row_noise(sent, between) | {"narrow_root": pack_lower(narrow.root)}


def _between_sites(sent: Uploads, search: Search, basis: Basis) -> tuple[Tensor, Tensor]:
    """Return that variance, and what it leaves of each factor's precision, (J, *tasks)."""
    weights = basis.points.new_ones(len(sent.each), *basis.prior.tasks)
    between = torch.zeros_like(weights[0])
    if sent.noise is not None:
        noises = sent.noise * weights
    elif all("row_noise" in upload for upload in sent.each):
        noises = torch.stack([upload["row_noise"][1] for upload in sent.each])
    else:
        return between, weights
    layout = Layout(basis.prior.width, basis.prior.tasks)
    means = [
        layout.own_values(u["atoms"], f.points)
        for u, f in zip(sent.each, search.factors, strict=True)
    ]
    for _ in range(_DISAGREEMENT_STEPS):
        between = disagreement(search.weighted(weights).posterior(basis), search.factors, means)
        weights = noises / (noises + between)
        if not between.any():
            break
    return between, weights


def start(server: "GPAggregator", sent: Uploads) -> tuple[Matched, Arrays]:
    """Multiply the sites' factors, for the rounds of sums to go on from."""
    search = Search.of(sent.each, sent.prior)
    matched, basis = place(server, sent.each, search, sent.prior, sent.room)
    if known := _row_noise(sent, 0):  # no round learns such a noise, so none would widen it
        between, weights = _between_sites(sent, search, basis)
        search, known = search.weighted(weights), _row_noise(sent, between) | {"between": between}
    fused = FusedGP(search.posterior(basis), sent.noise)
    noises = [upload["noise"] for upload in sent.each if "noise" in upload]
    state = write_fused(fused) | sums.begin(basis, any((own != noises[0]).any() for own in noises))
    state |= known | (search.hyperprior.write() if search.hyperprior else {})
    if server.refinement_rounds:
        state |= refine.begin(server, fused, search, sent.room)
    return matched, state


def _gather(server: "GPAggregator", uploads: Sequence[Arrays], room: float) -> Uploads:
    own = torch.stack([upload["hyperparameters"] for upload in uploads])
    prior = server._prior_of(
        {**uploads[0], "hyperparameters": median(own, clients_behind(uploads))}
    )
    noisy = [upload for upload in uploads if "noise" in upload]
    return Uploads(uploads, prior, _mean(noisy, "noise") if noisy else None, room)


def _row_noise(sent: Uploads, between: Tensor | float) -> dict[str, Tensor]:
    is_known = all("row_noise" in upload for upload in sent.each)
    return {"row_noise": _mean(sent.each, "row_noise") + between} if is_known else {}


def _mean(uploads: Sequence[Arrays], name: str) -> Tensor:
    weights = clients_behind(uploads)
    return (torch.stack([upload[name] for upload in uploads], -1) * weights).sum(-1) / weights.sum()


def _check(server: "GPAggregator", reply: Arrays) -> None:
    if "room" in reply:
        require_shapes(reply, {"room": (2,)})
    if "blueprint" in reply and "atoms" in reply and reply["atoms"].shape[:1] == (0,):
        return  # the site withholds its model
    if missing := {"atoms", "blueprint", "hyperparameters"} - reply.keys():
        raise InputError(f"expected the arrays {sorted(missing)} too, as a GPClient sends")
    atoms, layout, mode = reply["atoms"], Layout.of(reply), server._asks
    shapes = {
        "atoms": (max(atoms.shape[0] if atoms.ndim else 0, 1), layout.atom_width),
        "hyperparameters": (reply["hyperparameters"].numel(),),
    }
    optional = {"counts": shapes["atoms"][:1], "num_clients": (), "row_noise": (2, *layout.tasks)}
    shapes |= {name: shape for name, shape in optional.items() if name in reply}
    if "noise" in reply or (mode.is_exact and "known_noise" not in reply):
        shapes["noise"] = layout.tasks
    if "limits" in reply:
        shapes["limits"] = (2, *shapes["hyperparameters"])
    if "hyperprior" in reply:
        count = shapes["hyperparameters"][0] + reply.get("noise", atoms[:0]).numel()
        shapes["hyperprior"] = (count, len(OFFSETS))
    require_shapes(reply, shapes)
    for name in ("noise", "row_noise"):
        if name in reply and not (reply[name] > 0).all():
            raise InputError(f"{name}: expected a positive variance, got {reply[name].tolist()}")
    if reply.get("num_clients", 1) < 1:
        raise InputError(f"num_clients: expected at least 1, got {float(reply['num_clients'])}")
    if server.points is not None and server.points.shape[1] != layout.width:
        raise InputError(
            f"expected {server.points.shape[1]} features, as `points` has, got {layout.width}"
        )
    if (size := server.num_inducing or 0) > layout.max_points:
        raise InputError(
            f"num_inducing: expected at most {layout.max_points} for {layout.tasks[0]} latent "
            f"functions, or {MAX_POINTS} for one; got {size}."
        )
    if "likelihood" in reply and len(unpack_words(reply, "likelihood")) != 1:
        raise InputError("likelihood: expected one name")
    names = read_names(reply)
    if names is not None and (
        len(names) != layout.width or server._point_names not in (None, names)
    ):
        wanted = server._point_names or layout.width
        raise InputError(f"feature_names: expected the columns {wanted}, got {names}")
    if mode.sends_factor:
        check_factor(reply, layout)
        check_factor(narrowed(reply), layout)
    prior, probe = server._prior_of(reply), layout.points(atoms[:8])
    try:
        mean, covariance = prior.mean(probe), prior.covariance(probe)
    except (RuntimeError, IndexError) as error:
        raise InputError(f"blueprint: expected a prior that fits the atoms ({error})") from error
    if mean.shape[:-1] != layout.tasks or not (mean.sum() + covariance.sum()).isfinite():
        raise InputError("hyperparameters: expected a finite mean and covariance for each task")
    check_prior(prior, probe, reply)
