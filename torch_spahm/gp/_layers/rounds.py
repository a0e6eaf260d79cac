"""Learning the shared layer in rounds of sums.

A row's latent value is features(x)·w + line(x)·u, where u is its site's own level and slopes. A
site integrates its u out of its sums, by a Schur complement, so their total has no entry for any
one site and still gives the exact posterior of w. For classes, each round is a Newton step.

Between rounds the server turns the kernel towards the directions in which the function varies,
by the mean outer product of its gradient, as recursive feature machines do. It needs no rows for
that, nor for the points: both come from a Gaussian with the inputs' mean and covariance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.totals import add_up
from torch_spahm.gp._layers.features import MOST_CURVE_WEIGHTS, MOST_STEPS, ROWS_A_WEIGHT, Features
from torch_spahm.gp._layers.links import POWERS, Classes, Link, Warp
from torch_spahm.gp._layers.shared import (
    LEARNING_ROWS,
    NOISE_ROWS,
    Rows,
    SharedGP,
    Ties,
    built,
    effect_groups,
    fit_effects,
    gram_of,
    tensors_of,
    turned,
    under,
    weighed,
)
from torch_spahm.gp._layers.weights import Weights, learn_weights, posterior, updated
from torch_spahm.gp._maths.linalg import (
    cholesky,
    pack_lower,
    packed_size,
    solve_lower,
    times,
    unpack_symmetric,
)

MOST_ROUNDS = {Warp: 4, Classes: 8}
_LEAST_ROUNDS = 3  # the sites' spread that the second round finds is first used in the third
_SETTLED = 0.01  # the share of the loss that a round must gain
_WARP_SLACK = 1.02  # the squared error that a likelier warp may have, over that of no warp
# Swept on three real and two made-up tables: the rows' spread in lengthscales, from 0.3 to 2, and
# the share of the mean relevance that every direction keeps, from 0.001 to 0.1. It is more at
# first, as curves alone cannot see an input that matters only together with another.
_RADIUS, _FLOOR, _FIRST_FLOOR = 1 / 3, 0.01, 0.3
_FIRST_CORRELATION = 0.5  # within groups, until the first sums show it


@dataclass(frozen=True, eq=False)
class Learning:
    """The state between rounds.

    Attributes:
        following: The features of the next sums.
        is_time: (D,) the inputs that the kernel is not shown. No row has a later time in another
            season, say, so it would guess wildly there.
        apart: () whether the sites have effects. Without, the function is that of their mixture.
        progress: (R,) the loss after each round.
    """

    model: SharedGP
    following: Features
    num_points: Tensor
    is_time: Tensor
    apart: Tensor
    progress: Tensor

    @classmethod
    def begin(
        cls,
        link: Link,
        is_curved: Tensor,
        is_time: Tensor,
        rows: int,
        most_points: int,
        apart: bool,
    ) -> "Learning":
        """Give the curves and the kernel as many weights as the `rows` of all the sites bear.

        With the line they are at most half as many as the rows, as a site's default policy asks.
        """
        spare, curves = max(rows // 2 - 1 - len(is_curved), 0), int(is_curved.sum())
        room = min(rows // ROWS_A_WEIGHT, spare // 2)
        thinning = max(len(link) / len(POWERS), 1) ** 0.5  # so that many classes send no more
        steps = min(MOST_STEPS, int(min(room, MOST_CURVE_WEIGHTS / thinning)) // max(curves, 1))
        features, outputs = Features.additive(is_curved, steps), len(link)
        blank = features.centre.new_zeros(outputs, len(features), 1)
        variances, noise = features.groups.usual.repeat(outputs, 1), 1 + blank[:, 0, 0]
        weights = Weights(blank[..., 0].clone(), blank, variances, noise)
        spread = effect_groups(len(is_curved)).usual.repeat(outputs, 1)
        sites, correlation = torch.tensor(0.0), noise.new_tensor(_FIRST_CORRELATION)
        model = SharedGP(link, features, weights, spread, features.metric, sites, correlation)
        points = min(room, math.ceil(most_points / thinning)) * (not is_time.all())
        return cls(
            model, features, torch.tensor(points), is_time.double(), torch.tensor(apart), noise[:0]
        )

    @property
    def is_settled(self) -> bool:
        rounds, losses = len(self.progress), self.progress[-2:]
        if rounds < _LEAST_ROUNDS:
            return False
        is_level = abs(losses[0] - losses[1]) < _SETTLED * losses[1]
        return rounds >= MOST_ROUNDS[type(self.model.link)] or bool(is_level)

    def write(self) -> dict[str, Tensor]:
        own = tensors_of(self.following) | tensors_of(self)
        return self.model.write() | {f"next/{name}": value for name, value in own.items()}

    @classmethod
    def read(cls, arrays: Arrays) -> "Learning":
        own = under("next/", arrays)
        rest = own["num_points"], own["is_time"], own["apart"], own["progress"]
        return cls(SharedGP.read(arrays), built(Features, own), *rest)


def statistics(state: Learning, rows: Rows) -> dict[str, Tensor]:
    """Return one site's sums."""
    model, link, noise, (x, y, _) = state.model, state.model.link, state.model.weights.noise, rows
    features, targets, ties = model.features(x), link.targets(y), model.ties(rows)
    shared = model.weights.mean @ features.T
    design = model.design(x, shared)
    effects, root = fit_effects(link, design, shared, targets, model.spread, noise, ties)
    # The effects are as unsure as the shared function is, which matters where sites are few.
    latent = shared + times(design, effects)
    weights, working = link.linearised(latent, targets)
    weighted = weighed(design, weights, ties).mT / noise[:, None, None]
    passed_on = root @ root.mT @ weighted @ features @ model.weights.root
    unsure = root.square().sum(2) + passed_on.square().sum(2)

    moved = times(design[..., :-1], _line_effects(state, rows, shared))
    gram = _gram(model, state.following, rows, shared + moved)
    sums = {
        "gram": pack_lower(_without_effects(state, gram)),
        "rows": x.new_tensor(len(x)),
        "sites": x.new_ones(()),
        "effects": torch.stack([effects.square(), 1 - unsure / model.spread]),
        "loss": link.losses(latent, targets).sum(),
        "ties": x.new_zeros(3),
    }
    if ties is not None:
        roots = weights.sqrt()[..., None]
        unknown = roots * (features - features.mean(0)) @ model.weights.root
        sums["ties"] = _alikeness(ties, roots * (working - latent)[..., None], unknown)
    if not len(state.progress):
        line = model.features.line(x)
        sums["inputs"] = pack_lower(line.T @ line)
    elif isinstance(link, Warp) and len(link) > 1:
        # Each row's prediction as if it had been left out, in the target's own units.
        leverage = ((features - features.mean(0)) @ model.weights.root).square().sum(2)
        leverage = (leverage + (design @ root).square().sum(2)) / noise[:, None]
        misses = (targets - latent) / (1 - leverage.clamp_max(0.9))
        spread = misses.square().mean(1, keepdim=True)
        guesses = [link.only(t).mean(targets[t] - misses[t], spread[t]) for t in range(len(link))]
        sums["errors"] = (torch.stack(guesses) - y).square().sum(1)
        own_noise = noise.lerp(spread[:, 0], len(x) / (len(x) + NOISE_ROWS))
        misfit = own_noise.log() + spread[:, 0] / own_noise
        sums["evidence"] = link.log_slopes(y).sum(1) - len(x) * misfit / 2
        sums["negative"] = (y < link.zero - 1e-9).sum().double()
    return sums


def _alikeness(ties: Ties, errors: Tensor, unknown: Tensor) -> Tensor:
    """Return the sums of the errors' products within groups and of their squares, and the repeats.

    To the `errors`, (T, N, 1), is added what the fit may have absorbed, a root of shape (T, N, P).
    """
    others, absorbed = ties.sizes - 1, ties.sums(unknown).square().sum((0, 2)) / ties.sizes
    squares = ties.sums(errors.square()).sum((0, 2)) + absorbed
    whole = ties.sums(errors).square().sum((0, 2)) + absorbed * ties.sizes
    products = (whole - squares) / others.clamp_min(1)
    return errors.new_tensor([products.sum(), squares[others > 0].sum(), ties.repeats])


def shapes(state: Learning) -> dict[str, tuple[int, ...]]:
    """Return those of `statistics`."""
    (outputs, effects), link = state.model.spread.shape, state.model.link
    found = {"gram": (outputs, packed_size(len(state.following) + 1)), "rows": (), "loss": ()}
    found |= {"sites": (), "ties": (3,), "effects": (2, outputs, effects)}
    if not len(state.progress):
        return {**found, "inputs": (packed_size(effects - 1),)}
    warps = {"errors": (outputs,), "evidence": (outputs,), "negative": ()}
    return {**found, **(warps if isinstance(link, Warp) and outputs > 1 else {})}


def later_statistics(state: Learning, learned: Rows, later: Rows, size: int) -> Tensor:
    """Return what a site's `later` rows add to those `learned` from, as a packed Gram matrix.

    It is over the first `size` columns of the weights' root. Sums over all the features could be
    solved for the targets of those few rows.
    """
    model, link, (mean, root, _, _) = state.model, state.model.link, state.model.weights
    effects = _line_effects(state, learned, model.mean(learned.x))

    def gram(rows: Rows) -> Tensor:
        latent = effects @ model.features.line(rows.x).T
        latent = latent if link.has_noise else latent + model.mean(rows.x)
        return _gram(model, model.features, rows, latent)

    before = after = gram(learned)
    for rows in later.chunks():
        after = after + gram(rows)
    added = _without_effects(state, after) - _without_effects(state, before)
    turn = pad(torch.cat([root[..., :size], -mean[..., None]], 2), (0, 0, 0, 1))
    turn[:, -1, -1] = 1
    return pack_lower(turn.mT @ added @ turn)


def with_later_rows(model: SharedGP, total: Tensor) -> SharedGP:
    """Condition the model on the total of the sites' `later_statistics`."""
    gram, (mean, root, variances, noise) = unpack_symmetric(total), model.weights
    size = gram.shape[1] - 1
    move, narrowing = posterior(gram, torch.ones_like(gram[:, 0, 1:]), noise)
    mean = mean + times(root[..., :size], move)
    root = torch.cat([root[..., :size] @ narrowing, root[..., size:]], 2)
    return replace(model, weights=Weights(mean, root, variances, noise))


def _line_effects(state: Learning, rows: Rows, shared: Tensor) -> Tensor:
    """Return the level and slopes, (T, 1 + D), about which the classes' loss is expanded."""
    model, prior = state.model, state.model.spread[:, :-1]
    if model.link.has_noise or not state.apart or not len(state.progress):
        return torch.zeros_like(prior)
    line, targets = model.features.line(rows.x), model.link.targets(rows.y)
    noise, ties = model.weights.noise, model.ties(rows)
    return fit_effects(model.link, line, shared, targets, prior, noise, ties)[0]


def _gram(model: SharedGP, features: Features, rows: Rows, latent: Tensor) -> Tensor:
    total, link, parts = rows.x.new_zeros(()), model.link, [*rows.chunks()]
    for own, at in zip(parts, latent.split(len(parts[0].x), 1), strict=True):
        weights, working = link.linearised(at, link.targets(own.y))
        total = total + gram_of(features(own.x), weights, working, model.ties(own))
    return total


def _without_effects(state: Learning, gram: Tensor) -> Tensor:
    """Integrate out a site's level and slopes, which are on the first of the features."""
    if not state.apart:
        return gram
    ridge = state.model.weights.noise[:, None] / state.model.spread[:, :-1]
    size = ridge.shape[1]
    lower = cholesky(gram[:, :size, :size] + torch.diag_embed(ridge))
    explained = solve_lower(lower, gram[:, :size])
    return gram - explained.mT @ explained


def step(state: Learning, total: Arrays) -> Learning:
    """Return the state after the `total` of all the sites' `statistics`."""
    model, features, rows = state.model, state.following, float(total["rows"])
    link, (_, _, variances, noise) = model.link, model.weights
    whitener = features.whitener
    gram = turned(unpack_symmetric(total["gram"]), whitener)
    products, squares, repeats = total["ties"]
    worth = rows - float(repeats) if link.has_noise else None
    found = learn_weights(gram, features.groups, variances, noise, worth)
    told = torch.linalg.eigh(found.root.mT @ gram[:, :-1, :-1] @ found.root)[1].flip(2)
    weights = found._replace(mean=found.mean @ whitener.T, root=whitener @ found.root @ told)
    sites, correlation = total["sites"] * state.apart, (products / (squares + 1e-9)).clamp(0, 1)
    model = replace(model, features=features, weights=weights, sites=sites, correlation=correlation)
    if len(state.progress):
        groups = effect_groups(len(features.centre))
        squares, known = total["effects"]
        spread = updated(model.spread, squares, known, groups, tied=not link.has_noise)
        model = replace(model, spread=spread)
    else:
        model = _surveyed(model, total)
    if isinstance(link, Warp) and "errors" in total:
        model = _with_best_warp(model, link, total)
    loss = model.weights.noise[:1] if link.has_noise else total["loss"][None] / rows
    following = model.features
    if state.num_points:
        following = _turned(model, int(state.num_points), 1 - state.is_time)
    progress = torch.cat([state.progress, loss])
    return replace(state, model=model, following=following, progress=progress)


def learn(state: Learning, sites: Sequence[Rows]) -> SharedGP:
    """Play the rounds where all the rows are at hand."""
    while not state.is_settled:
        total = add_up([statistics(state, rows.first(LEARNING_ROWS)) for rows in sites])
        state = step(state, total)
    return state.model


def _surveyed(model: SharedGP, total: Arrays) -> SharedGP:
    """Take the inputs' mean and covariance from the first sums."""
    moments = unpack_symmetric(total["inputs"]) / total["rows"]
    centre, moments = moments[1:, 0], moments[1:, 1:]
    eye = model.features.metric
    scatter = cholesky(moments - centre.outer(centre) + 1e-6 * eye)
    mean, root = (part.clone() for part in model.weights[:2])
    mean[:, 0] += mean[:, 1 : 1 + len(centre)] @ centre
    root[:, 0] += centre @ root[:, 1 : 1 + len(centre)]
    weights = model.weights._replace(mean=mean, root=root)
    features = replace(model.features, centre=centre)
    return replace(model, features=features, weights=weights, scatter=scatter)


def _with_best_warp(model: SharedGP, link: Warp, total: Arrays) -> SharedGP:
    """Keep the likeliest warp, which has the best intervals, of those that predict well."""
    evidence = total["evidence"]
    predicts_well = total["errors"] <= _WARP_SLACK * total["errors"][0]
    best = int(evidence.where(predicts_well, -torch.inf).argmax())
    if total["negative"] > 0.5:
        link, best = Warp.candidates(-torch.inf), 0
    weights = Weights(*(part[best, None] for part in model.weights))
    return replace(model, link=link.only(best), weights=weights, spread=model.spread[best, None])


def _turned(model: SharedGP, num_points: int, is_shown: Tensor) -> Features:
    features, x = model.features, model.draws(max(num_points, 256))
    outer = torch.zeros_like(features.metric)
    with torch.enable_grad():
        at = x.clone().requires_grad_()
        for output in model.mean(at):
            (slopes,) = torch.autograd.grad(output.sum(), at, retain_graph=True)
            outer += slopes.T @ slopes
    is_first = not len(features.points)
    outer = outer * is_shown.outer(is_shown)
    values, vectors = torch.linalg.eigh(outer.diag().diag() if is_first else outer)
    floor = (_FIRST_FLOOR if is_first else _FLOOR) * values.mean()
    metric = is_shown[:, None] * vectors * (values.clamp_min(0) + floor + 1e-30).sqrt()
    metric = metric * _RADIUS / (model.scatter.T @ metric).norm()
    return replace(features, metric=metric, points=x[:num_points].clone())
