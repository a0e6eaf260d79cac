"""From the sites' points and factors to the fused points, and a first kernel."""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import UnmatchedWarning
from torch_spahm.families import Family, Gaussian
from torch_spahm.fusion import Fusion
from torch_spahm.gp._maths.factors import Factor, condition, median, merged, stacked
from torch_spahm.gp._maths.hyperprior import Hyperprior
from torch_spahm.gp._maths.metric import lengthscales, log_spreads
from torch_spahm.gp._maths.points import enlarged, member_means, most_informative
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.search import (
    ascend,
    hyperparameter_scale,
    likely_starts,
    point_scale,
    position_of,
)
from torch_spahm.gp._messages import Layout, clients_behind, read_factor, read_limits

if TYPE_CHECKING:
    from torch_spahm.gp._aggregator import GPAggregator

_SEARCH_CLIENTS = 64
_SEARCH_POINTS = 200
_SEARCH_EVALUATIONS = 20
_MOVE_EVALUATIONS = 100
_MOST_PSEUDO_ROWS = 4000
_USUAL_RATIO = 10  # by which prior variances may differ among clients of one scale
_COPY_NOISE = 0.1  # of a lengthscale


class Matched(NamedTuple):
    """Fused atoms (L, D + T), how many clients hold each (L,), and each client's rows in them."""

    atoms: Tensor
    counts: Tensor
    assignments: Sequence[Tensor]

    @classmethod
    def of(cls, fusion: Fusion, atoms: Sequence[Tensor], holders: Sequence[Tensor]) -> "Matched":
        """`holders` says how many clients each local atom stands for."""
        labels = torch.cat(fusion.assignments)
        counts = sum_by_label(torch.cat(list(holders))[:, None], labels, len(fusion.counts))
        return cls(member_means(fusion, atoms), counts[:, 0].long(), fusion.assignments)

    def thinned(self, prior: Prior, limit: int) -> "Matched":
        if len(self.atoms) <= limit:
            return self
        kept = most_informative(prior, self.atoms[:, : prior.width], self.counts, limit)
        new_row = torch.full_like(self.counts, -1)
        new_row[kept] = torch.arange(limit, device=kept.device)
        return Matched(self.atoms[kept], self.counts[kept], [new_row[a] for a in self.assignments])


def _kernel_family(prior: Prior, atoms: Tensor) -> Family:
    """Return a family under which only points that the kernel can hardly tell apart are copies.

    A learned noise would take in whatever lies nearest, even a point a continent away.
    """
    points = atoms[:, : prior.width]
    # Two clients may know very different things at one place, so values count for little.
    values = prior.variance(points).mean(-1).reshape(-1) + atoms[:, prior.width :].var(0, False)
    variance = torch.cat([(_COPY_NOISE * lengthscales(prior, points)) ** 2, values])
    return Gaussian(noise_variance=torch.where(variance > 0, variance, 1.0))


def paper_family(atoms: Tensor) -> Family:
    """Return the paper's model: the same Gaussian noise for all copies, and independent columns.

    Heavy tails or correlation would let it average points that lie far apart.
    """
    variance = atoms.var(0, correction=0)
    return Gaussian(
        prior_variance=variance.where(variance > 0, 1.0),
        degrees_of_freedom=math.inf,
        client_degrees_of_freedom=math.inf,
    )


class Search(NamedTuple):
    """The search for the hyperparameters and points under which the factors are likeliest.

    Attributes:
        hyperparameters: The clients' own, (J, P). Whatever they all agree on is left alone.
        limits: The least and the most that the clients' constraints allow, (2, P).
        points: All the clients' points, (C, D).
        moves: Whether any client's model learns its points, and so the server may too.
    """

    factors: Sequence[Factor]
    hyperparameters: Tensor
    limits: Tensor
    points: Tensor
    moves: bool
    hyperprior: Hyperprior | None

    @classmethod
    def of(cls, uploads: Sequence[Arrays], prior: Prior) -> "Search":
        layout = Layout(prior.width, prior.tasks)
        own = torch.stack([upload["hyperparameters"] for upload in uploads])
        limits = torch.stack(torch.cat([own, *map(read_limits, uploads)]).aminmax(dim=0))
        weighted = zip(uploads, _weights(uploads, prior), strict=True)
        factors = [read_factor(upload, layout).weighted(weight) for upload, weight in weighted]
        points = layout.points(torch.cat([upload["atoms"] for upload in uploads]))
        moves = any("fixed_points" not in upload for upload in uploads)
        return cls(factors, own, limits, points, moves, Hyperprior.of(uploads))

    def weighted(self, weights: Tensor) -> "Search":
        """`weights` is (J, *tasks)."""
        return self._replace(factors=[*map(Factor.weighted, self.factors, weights)])

    def posterior(self, basis: Basis) -> Posterior:
        return condition(basis, stacked(self.factors))[0]

    def prior(self, like: Prior, points: Tensor) -> Prior:
        """Learn the hyperparameters alone, from a sample of the clients and of `points`."""
        starts = likely_starts(self.hyperparameters)
        if len(points) > _SEARCH_POINTS:
            each = torch.ones(len(points), device=points.device)
            points = points[most_informative(like.at(starts[0]), points, each, _SEARCH_POINTS)]
        flat = points.reshape(-1)
        scale = torch.cat([hyperparameter_scale(like, self.hyperparameters), torch.ones_like(flat)])
        box = torch.cat([self._box(like), flat.expand(2, -1)], dim=1)
        factors = self.factors[:: -(-len(self.factors) // _SEARCH_CLIENTS)]
        positions = [torch.cat([start, flat]) for start in starts]
        budget = _SEARCH_EVALUATIONS
        return ascend(like, positions, factors, scale, box, None, budget, self.hyperprior).prior

    def basis(self, start: Basis) -> Basis:
        """Learn the hyperparameters and move the points, within the span of the clients'."""
        prior, factors, candidates = start.prior, self.factors, self.points
        if sum(factor.points.shape[-2] for factor in factors) > _MOST_PSEUDO_ROWS:
            rich = enlarged(prior, start.points, candidates, 2 * len(start.points))
            factors = [merged(Basis(prior, rich), factors)]
        span = torch.stack(torch.cat([candidates, start.points]).aminmax(dim=0))
        box = [self._box(prior), span.repeat(1, len(start.points))]
        scale = torch.cat([hyperparameter_scale(prior, self.hyperparameters), point_scale(start)])
        return ascend(
            prior,
            [position_of(start)],
            factors,
            scale,
            torch.cat(box, dim=1),
            None,
            _MOVE_EVALUATIONS,
            self.hyperprior,
        )

    def _box(self, prior: Prior) -> Tensor:
        """Stay within the clients' own values, and within the middle half of their scales.

        A factor holds nothing of how the function varies between its points. So the factors alone
        say less about a lengthscale than did the rows, from which the clients learned theirs.
        The exception is a feature of which each client sees only a part, such as latitude. Its
        lengthscale may be shorter than theirs by as much as their spread is than the whole.
        """
        ordered = self.hyperparameters.sort(dim=0).values
        quarter = len(ordered) // 4
        box = torch.where(prior.is_logarithm, ordered[[quarter, -1 - quarter]], ordered[[0, -1]])
        own = [log_spreads(prior, f.points.reshape(-1, prior.width)) for f in self.factors]
        unseen = (log_spreads(prior, self.points) - median(torch.stack(own))).nan_to_num(0, 0, 0)
        box[0] -= unseen.clamp_min(0) * (ordered[0] < ordered[-1])
        return box.clamp(*self.limits)


def place(
    server: "GPAggregator", uploads: Sequence[Arrays], search: Search, prior: Prior, room: float
) -> tuple[Matched, Basis]:
    """Match the points, unless they are given, and learn a kernel to go with them."""
    own = search.points
    if server.points is not None:
        points = server.points.to(own.device)
        unmatched = [own.new_full((len(u["atoms"]),), -1).long() for u in uploads]
        matched = Matched(points, points.new_zeros(len(points)).long(), unmatched)
        return matched, Basis(search.prior(prior, points), points)
    prior = search.prior(prior, own)
    family = _kernel_family(prior, torch.cat([upload["atoms"] for upload in uploads]))
    matched = match_atoms(server, uploads, prior, family, room)
    points = enlarged(prior, matched.atoms[:, : prior.width], own, server.num_inducing or 0)
    added = matched.counts.new_zeros(len(points) - len(matched.counts))
    matched = matched._replace(counts=torch.cat([matched.counts, added]))
    basis = Basis(prior, points)
    # Only a point that was dropped or averaged leaves anything to gain by moving the others.
    moves = len(points) < len(own) and not server.refinement_rounds  # refinement does it better
    return matched, search.basis(basis) if moves and search.moves else basis


def match_atoms(
    server: "GPAggregator", uploads: Sequence[Arrays], prior: Prior, family: Family, room: float
) -> Matched:
    atoms = [upload["atoms"] for upload in uploads]
    holders = [u.get("counts", torch.ones_like(u["atoms"][:, 0])).double() for u in uploads]
    # A site whose inputs lie apart from the others' shares no point, and that is no fault.
    with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):
        matched = Matched.of(server._fuse_atoms(atoms, family), atoms, holders)
    most = int(min(server.max_inducing, Layout(prior.width, prior.tasks).max_points, room))
    return matched.thinned(prior, server.num_inducing or server.num_atoms or most)


def _weights(uploads: Sequence[Arrays], prior: Prior) -> Tensor:
    """Weigh each client, (J, *tasks), so that none counts for more by having small targets.

    The fused GP has one noise, so no row is taken to be more precise than a typical client's.
    Where the noise is not known, the clients' prior variances show the scale of their targets.
    """
    clients = clients_behind(uploads)
    if all("noise" in upload for upload in uploads):
        noises = torch.stack([upload["noise"] for upload in uploads])
        return (noises / median(noises, clients)).clamp_max(1)
    variances = torch.stack(
        [
            prior.at(upload["hyperparameters"]).variance(upload["atoms"][:, : prior.width]).mean(-1)
            for upload in uploads
        ]
    )
    ratios = variances / median(variances, clients)
    return torch.where(ratios < 1 / _USUAL_RATIO, ratios, 1.0)
