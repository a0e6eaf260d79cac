"""Learning the shared layer in rounds of sums.

A row's latent value is features(x)·w + line(x)·u, where u is its site's own level and slopes. A
site integrates its u out of its sums, by a Schur complement, so their total has no entry for any
one site and still gives the exact posterior of w. For classes, each round is a Newton step.

Between rounds the server turns the kernel towards the directions in which the function varies,
by the mean outer product of its gradient, as recursive feature machines do. It needs no rows for
that, nor for the points: both come from a Gaussian with the inputs' mean and covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm.gp._layers.features import Features
from torch_spahm.gp._layers.links import Classes, Link, Warp
from torch_spahm.gp._layers.shared import (
    LEARNING_ROWS,
    Rows,
    SharedGP,
    built,
    effect_groups,
    fit_effects,
    gram_of,
    tensors_of,
    under,
)
from torch_spahm.gp._layers.weights import Weights, learn_weights, updated
from torch_spahm.gp._maths.linalg import cholesky, pack_lower, times, unpack_lower
from torch_spahm.gp._maths.posterior import CHUNK

MOST_ROUNDS = {Warp: 4, Classes: 8}
_LEAST_ROUNDS = 3  # the sites' spread that the second round finds is first used in the third
_SETTLED = 0.01  # the share of the loss that a round must gain
_ROWS_A_WEIGHT = 5
_MOST_STEPS, _MOST_CURVE_WEIGHTS = 16, 200
_WARP_SLACK = 1.02  # the squared error that a likelier warp may cost
# Swept on three real and two made-up tables: the rows' spread in lengthscales, from 0.3 to 2, and
# the share of the mean relevance that every direction keeps, from 0.001 to 0.1. It is more at
# first, as curves alone cannot see an input that matters only together with another.
_RADIUS, _FLOOR, _FIRST_FLOOR = 1 / 3, 0.01, 0.3


@dataclass(frozen=True, eq=False)
class Learning:
    """The state between rounds.

    Attributes:
        following: The features of the next sums.
        progress: (R,) the loss after each round.
    """

    model: SharedGP
    following: Features
    num_points: Tensor
    progress: Tensor

    @classmethod
    def begin(cls, link: Link, is_curved: Tensor, edges: Tensor, rows: int, most_points: int) -> "Learning":
        """Give the curves and the kernel as many weights as the `rows` of all the sites bear."""
        room, curves = rows // _ROWS_A_WEIGHT, max(int(is_curved.sum()), 1)
        steps = min(_MOST_STEPS, max(min(room, _MOST_CURVE_WEIGHTS) // curves, 2))
        features, outputs = Features.additive(is_curved, edges, steps), len(link)
        blank = features.centre.new_zeros(outputs, len(features), 1)
        variances, noise = features.groups.usual.repeat(outputs, 1), 1 + blank[:, 0, 0]
        weights = Weights(blank[..., 0].clone(), blank, variances, noise)
        spread = effect_groups(len(is_curved)).usual.repeat(outputs, 1)
        model = SharedGP(link, features, weights, spread, features.metric)
        return cls(model, features, torch.tensor(min(room, most_points)), noise[:0])

    @property
    def is_settled(self) -> bool:
        rounds, losses = len(self.progress), self.progress[-2:]
        if rounds < _LEAST_ROUNDS:
            return False
        is_level = abs(losses[0] - losses[1]) < _SETTLED * losses[1]
        return rounds >= MOST_ROUNDS[type(self.model.link)] or bool(is_level)

    def staying(self) -> "Learning":
        """Ask for the next sums at the features that the model has."""
        return replace(self, following=self.model.features)

    def write(self) -> dict[str, Tensor]:
        own = tensors_of(self.following) | tensors_of(self)
        return self.model.write() | {f"next/{name}": value for name, value in own.items()}

    @classmethod
    def read(cls, arrays: Arrays) -> "Learning":
        own = under("next/", arrays)
        return cls(SharedGP.read(arrays), built(Features, own), own["num_points"], own["progress"])


def statistics(state: Learning, rows: Rows) -> dict[str, Tensor]:
    """Return one site's sums."""
    model, link, (_, _, _, noise) = state.model, state.model.link, state.model.weights
    x, y = rows.first(LEARNING_ROWS)
    features, targets = model.features(x), link.targets(y)
    shared = model.weights.mean @ features.T
    design = model.design(x, shared)
    effects, root = fit_effects(link, design, shared, targets, model.spread, noise)
    latent = shared + times(design, effects)
    # The effects are as unsure as the shared function is, which matters where sites are few.
    weighted = design.mT * link.linearised(latent, targets)[0][:, None] / noise[:, None, None]
    passed_on = root @ root.mT @ weighted @ features @ model.weights.root
    unsure = root.square().sum(2) + passed_on.square().sum(2)

    gram = torch.zeros(())
    for part, own in zip(rows.x.split(CHUNK), map(link.targets, rows.y.split(CHUNK)), strict=True):
        at = own
        if not link.has_noise:
            at = model.mean(part)
            at = at + times(model.design(part, at), effects) * bool(len(state.progress))
        gram = gram + gram_of(state.following(part), *link.linearised(at, own))
    size = 1 + x.shape[1]  # the line's features come first, and a site's effects are on them too
    lower = cholesky(gram[:, :size, :size] + torch.diag_embed(noise[:, None] / model.spread[:, :-1]))
    explained = torch.linalg.solve_triangular(lower, gram[:, :size], upper=False)
    sums = {
        "gram": pack_lower(gram - explained.mT @ explained),
        "rows": x.new_tensor(len(rows.x)),
        "effects": torch.stack([effects.square(), 1 - unsure / model.spread]),
        "loss": link.losses(latent, targets).sum() * len(rows.x) / max(len(x), 1),
    }
    if not len(state.progress):
        line = model.features.line(rows.x)
        sums["inputs"] = pack_lower(line.T @ line)
    elif isinstance(link, Warp) and len(link) > 1:
        # Each row's prediction as if it had been left out, in the target's own units.
        leverage = ((features - features.mean(0)) @ model.weights.root).square().sum(2)
        leverage = (leverage + (design @ root).square().sum(2)) / noise[:, None]
        misses = (targets - latent) / (1 - leverage.clamp_max(0.9))
        spread = misses.square().mean(1, keepdim=True).nan_to_num()
        guesses = [link.only(t).mean(targets[t] - misses[t], spread[t]) for t in range(len(link))]
        sums["errors"] = (torch.stack(guesses) - y).square().sum(1)
        sums["log_slopes"] = link.log_slopes(rows.y).sum(1)
        sums["negative"] = (rows.y < link.zero - 1e-9).sum().double()
    return sums


def step(state: Learning, total: Arrays) -> Learning:
    """Return the state after the `total` of all the sites' `statistics`."""
    model, features, rows = state.model, state.following, float(total["rows"])
    link, (_, _, variances, noise) = model.link, model.weights
    gram, whitener = unpack_lower(total["gram"]), features.whitener
    turn = torch.block_diag(whitener, whitener.new_ones(1, 1))
    gram = turn.T @ (gram + gram.tril(-1).mT) @ turn
    found = learn_weights(gram, features.groups, variances, noise, rows if link.has_noise else None)
    weights = found._replace(mean=found.mean @ whitener.T, root=whitener @ found.root)
    model = replace(model, features=features, weights=weights)
    if len(state.progress):
        groups = effect_groups(len(features.centre))
        spread = updated(model.spread, *total["effects"], groups, tied=not link.has_noise)
        model = replace(model, spread=spread)
    else:
        model = _surveyed(model, total)
    if isinstance(link, Warp) and "errors" in total:
        model = _with_best_warp(model, link, total)
    loss = model.weights.noise[:1] if link.has_noise else total["loss"][None] / rows
    following = _turned(model, int(state.num_points))
    return Learning(model, following, state.num_points, torch.cat([state.progress, loss]))


def learn(state: Learning, sites: Sequence[Rows]) -> SharedGP:
    """Play the rounds where all the rows are at hand."""
    while not state.is_settled:
        total: dict[str, Tensor] = {}
        for rows in sites:
            sums = statistics(state, rows.first(LEARNING_ROWS))
            total = {name: total.get(name, 0) + own for name, own in sums.items()}
        state = step(state, total)
    return state.model


def _surveyed(model: SharedGP, total: Arrays) -> SharedGP:
    """Take the inputs' mean and covariance from the first sums."""
    moments = unpack_lower(total["inputs"]) / total["rows"]
    centre, moments = moments[1:, 0], moments[1:, 1:] + moments[1:, 1:].tril(-1).T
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
    evidence = total["log_slopes"] - total["rows"] * model.weights.noise.log() / 2
    predicts_well = total["errors"] <= _WARP_SLACK * total["errors"].min()
    best = int(evidence.where(predicts_well, -torch.inf).argmax())
    if total["negative"] > 0.5:
        link, best = Warp.candidates(-torch.inf), 0
    weights = Weights(*(part[best, None] for part in model.weights))
    return replace(model, link=link.only(best), weights=weights, spread=model.spread[best, None])


def _turned(model: SharedGP, num_points: int) -> Features:
    features, x = model.features, model.draws(max(num_points, 256))
    outer = torch.zeros_like(features.metric)
    with torch.enable_grad():
        at = x.clone().requires_grad_()
        for output in model.mean(at):
            (slopes,) = torch.autograd.grad(output.sum(), at, retain_graph=True)
            outer += slopes.T @ slopes
    is_first = not len(features.points)
    values, vectors = torch.linalg.eigh(outer.diag().diag() if is_first else outer)
    floor = (_FIRST_FLOOR if is_first else _FLOOR) * values.mean()
    metric = vectors * (values.clamp_min(0) + floor + 1e-30).sqrt()
    metric = metric * _RADIUS / (model.scatter.T @ metric).norm()
    return replace(features, metric=metric, points=x[:num_points].clone())
