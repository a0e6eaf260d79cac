"""A site's two layers: its few effects, which it may show, and its correction, which it keeps."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor
from torch.nn.functional import pad

from torch_spahm._arrays import Arrays
from torch_spahm.gp._layers.features import LEVEL, LINE, Features, Groups
from torch_spahm.gp._layers.links import Link
from torch_spahm.gp._layers.rounds import Learning, learn
from torch_spahm.gp._layers.shared import (
    LEARNING_ROWS,
    NOISE_ROWS,
    Rows,
    SharedGP,
    built,
    fit_effects,
    gram_of,
    tensors_of,
    turned,
    under,
    weighed,
)
from torch_spahm.gp._layers.weights import LEAST_NOISE, Weights, learn_weights
from torch_spahm.gp._maths import fine_scales
from torch_spahm.gp._maths.fine_layer import FineLayer, each_row, join
from torch_spahm.gp._maths.linalg import times
from torch_spahm.gp._maths.posterior import CHUNK

_OWN_SHARE = 0.01  # of the usual variances, for a site's own curves and kernel to start from
_FOLDS, _ROWS_FOR_A_MEAN = 5, 512
_LEAST_ROWS = 8 * _FOLDS  # for the correction, whose tests a few lucky rows would pass
_MOST_ROWS = 2 * LEARNING_ROWS  # for the effects. The correction keeps all


class Latent(NamedTuple):
    """The latent values' mean and variance, and the noise about them, all (T, N).

    The noise is what no more rows would remove: that of a number, and how unseen sites differ.
    """

    mean: Tensor
    variance: Tensor
    noise: Tensor


def drift_of(link: Link, latent: Latent, y: Tensor) -> Tensor:
    """Return the least variance to add for the 95% intervals to hold 95% of the targets, (N,)."""
    needed = ((link.targets(y) - latent.mean) / ndtri(0.975)).square()
    return (needed - latent.variance - latent.noise).quantile(0.95).clamp_min(0)


def at_new_site(model: SharedGP, x: Tensor) -> Latent:
    """Predict for a site whose effects may be those of any site."""
    mean, variance = model.moments(x)
    among_sites = times(model.design(x, mean).square(), model.spread) * (model.sites > 0)
    # A few sites say little of how far others may lie, which Student's t allows for.
    widening = stdtrit(max(float(model.sites) - 1, 2), 0.975) / ndtri(0.975)
    noise = among_sites + model.weights.noise[:, None] * model.link.has_noise
    return Latent(mean, variance + (widening**2 - 1) * among_sites, noise)


@dataclass(frozen=True, eq=False)
class Effects:
    """A site's weights on the shared function and on the first of its features.

    Attributes:
        weights: (T, 1 + K) the gain, and then the level. The slopes and the rest may follow.
        noise: (T,).
        doubt: (T,) the share of the shared function's variance that is left at this site. Much of
            that variance is only about which part of a level is shared and which is the site's.
    """

    weights: Tensor
    noise: Tensor
    doubt: Tensor

    @classmethod
    def fit(cls, model: SharedGP, rows: Rows, kind: Literal["level", "few", "all"]) -> "Effects":
        """The "few" are the gain, the level and the noise, each of which rests on all the rows."""
        link, noise, rows = model.link, model.weights.noise, rows.first(_MOST_ROWS)
        (x, y, _), ties = rows, model.ties(rows)
        features, targets = torch.cat([*map(model.features, x.split(CHUNK))]), link.targets(y)
        shared = model.weights.mean @ features.T
        design, prior = model.design(x, shared).roll(1, 2), model.spread.roll(1, 1)
        if kind != "all":
            design, prior = design[..., :2], prior[:, :2]
            design[..., 0] *= kind == "few"
        mean, root = fit_effects(link, design, shared, targets, prior, noise, ties)
        weights, working = link.linearised(shared + times(design, mean), targets)
        if kind == "all" and len(x) >= len(model.features):  # enough to bend the function itself
            design = torch.cat([design[..., :1], features.expand(len(mean), -1, -1)], 2)
            gram = gram_of(design, weights, working - shared, ties)
            count = (len(x) - (ties.repeats if ties else 0)) * link.has_noise
            turn = torch.block_diag(prior.new_ones(1, 1), model.features.whitener)
            groups, start = own_groups(model.features, prior)
            found = learn_weights(turned(gram, turn), groups, start, noise, count or None)
            mean, root, variances, noise = found
            if not link.has_noise:
                prior = variances[:, groups.of]
                mean, root = fit_effects(link, design @ turn, shared, targets, prior, noise, ties)
            mean, root, cross = mean @ turn.T, turn @ root, gram[:, :-1, 1:-1]
        else:
            cross = weighed(design, weights, ties).mT @ features
        latent, some = shared + times(design, mean), slice(_ROWS_FOR_A_MEAN)
        reach, unsure = design[:, some] @ root, features[some] @ model.weights.root
        absorbed = reach @ (root.mT @ cross @ model.weights.root) / noise[:, None, None]
        variance = ((unsure - absorbed).square().sum(2) + reach.square().sum(2)).mean(1)
        if link.has_noise and kind != "level":
            misfit = (targets - latent).square().mean(1) + variance
            noise = noise.lerp(misfit, len(x) / (len(x) + NOISE_ROWS)).clamp_min(LEAST_NOISE)
        return cls(mean, noise, variance / unsure.square().sum(2).mean(1))

    def predict(self, model: SharedGP, x: Tensor) -> Latent:
        mean, variance = model.moments(x, self._on_features(model))
        noise = self.noise[:, None].expand_as(mean) * model.link.has_noise
        return Latent(mean, self.doubt[:, None] * variance, noise)

    def mean(self, model: SharedGP, x: Tensor) -> Tensor:
        return model.mean(x, self._on_features(model))

    def _on_features(self, model: SharedGP) -> Tensor:
        """Return the weights, (T, P), of the shared function and these effects together."""
        shared, gain, own = model.weights.mean, self.weights[:, :1], self.weights[:, 1:]
        weights = (1 + gain) * shared + pad(own, (0, shared.shape[1] - own.shape[1]))
        weights[:, :1] -= gain * model.middle
        return weights


def fit_bends(features: Features, residuals: Rows, steps: int) -> Weights:
    """Fit weights on `features` to standardised residuals, of a model that knows no sites."""
    whitener, ones = features.whitener, torch.ones_like(residuals.y[None, :1])
    grams = (gram_of(features(x), ones, y[None]) for x, y, _ in residuals.chunks())
    gram, count = turned(sum(grams, 0 * ones), whitener), len(residuals.y)
    found = learn_weights(gram, features.groups, features.groups.usual[None], ones[0], count, steps)
    return found._replace(mean=found.mean @ whitener.T, root=whitener @ found.root)


def own_groups(features: Features, spread: Tensor) -> tuple[Groups, Tensor]:
    """Return the groups of a gain and all the `features`, and their first variances, (T, G).

    `spread`, (T, D + 2), has those of the gain, the level and the slopes.
    """
    of, kinds, usual, _ = features.groups
    rest = _OWN_SHARE * usual[kinds > LINE]
    start = torch.cat([spread, rest.expand(len(spread), -1)], 1)
    first = of.new_zeros(1)
    of, kinds = (torch.cat([first, each + 1]) for each in (of, kinds))
    return Groups(of, kinds, start.mean(0), kinds != 1 + LEVEL), start


@dataclass(frozen=True, eq=False)
class Personal:
    """All that a site learns of itself. The `layers` hold its rows.

    Attributes:
        layers: For each output, a GP on the residuals of the rows nearest to an input, if they
            tell more than chance would. The prediction so far is one more input to it.
        drift: () a variance to add for later rows, since the noise is that of filling gaps.
    """

    effects: Effects
    layers: list[FineLayer | None]
    drift: Tensor

    @classmethod
    def fit(cls, model: SharedGP, rows: Rows, kind: Literal["few", "all"] = "all") -> "Personal":
        effects = Effects.fit(model, rows, kind)
        x, y, groups = rows.first(LEARNING_ROWS)
        spread = torch.cat([model.scatter.norm(dim=1), x.new_ones(1)])
        link, means = model.link, effects.mean(model, x)
        found = [
            _neighbours(link, torch.cat([x, mean[:, None]], 1), target, spread, groups)
            for mean, target in zip(means, link.targets(y), strict=True)
        ]
        if any(found):
            means = torch.cat([means, effects.mean(model, rows.x[len(x) :])], 1)
        layers, noise = list[FineLayer | None](), effects.noise.clone()
        for at, (mean, target) in enumerate(zip(means, link.targets(rows.y), strict=True)):
            layers.append(None)
            if own := found[at]:
                inputs = torch.cat([rows.x, mean[:, None]], 1)
                layers[at] = join(own[0], [each_row(inputs, target - link.response(mean))])
                noise[at] = own[1]
        return cls(replace(effects, noise=noise), layers, noise.new_zeros(()))

    def predict(self, model: SharedGP, x: Tensor) -> Latent:
        mean, variance, noise = (part.clone() for part in self.effects.predict(model, x))
        for at, layer in enumerate(self.layers):
            if layer is None:
                continue
            given = layer.condition(torch.cat([x, mean[at, :, None]], 1))
            mean[at] = model.link.corrected(mean[at], layer.mean(given))
            noise[at] *= 1 - layer.share + given.variance
        return Latent(mean, variance + self.drift, noise)

    def write(self) -> dict[str, Tensor]:
        layers = {at: layer.write() for at, layer in enumerate(self.layers) if layer}
        own = {f"{at}/{name}": value for at, part in layers.items() for name, value in part.items()}
        return tensors_of(self.effects) | tensors_of(self) | own

    @classmethod
    def read(cls, arrays: Arrays) -> "Personal":
        effects = built(Effects, arrays)
        outputs = range(len(effects.noise))
        layers = [FineLayer.read(under(f"{at}/", arrays)) for at in outputs]
        return cls(effects, layers, arrays.get("drift", torch.zeros(())))


def _neighbours(
    link: Link, inputs: Tensor, targets: Tensor, spread: Tensor, groups: Tensor | None
) -> tuple[Arrays, Tensor] | None:
    """Return a layer's kernel and the unit of its variances, if it helps on groups it is denied.

    The last of the `inputs`, (N, D + 1), is the latent value so far.
    """
    rows = torch.arange(len(inputs))
    units = rows if groups is None else groups.unique(return_inverse=True)[1]
    if len(rows) < _LEAST_ROWS or units.max() < _FOLDS:
        return None
    if not link.has_noise and 0 < 2 * min(targets.sum(), (1 - targets).sum()) < _LEAST_ROWS:
        return None  # the test would rest on the rarer outcome's few rows
    latent = inputs[:, -1]
    residuals = targets - link.response(latent)
    given = (part.numpy() for part in (inputs, residuals, spread))
    kernel = fine_scales.kernel_of(fine_scales.agree([fine_scales.learn(*given)]), inputs)
    if not kernel:
        return None
    layer, gains, misfits = join(kernel, [each_row(inputs, residuals)]), [], []
    for fold in range(_FOLDS):
        is_held = (units % _FOLDS == fold) & (rows < CHUNK)
        rest, before, truth = layer.take(~is_held), latent[is_held], targets[is_held]
        near = rest.condition(inputs[is_held])
        losses = link.losses(link.corrected(before, rest.mean(near)), truth)
        gains.append(link.losses(before, truth) - losses)
        misfits.append(losses / (1 - layer.share + near.variance))
    gain = torch.cat(gains)
    helps = gain.mean() > gain.std() / len(gain) ** 0.5
    return (kernel, torch.cat(misfits).mean().clamp_min(LEAST_NOISE)) if helps else None


def alone(start: Learning, rows: Rows) -> tuple[SharedGP, Personal]:
    """Fit the same layers to one site's rows, where there are no others to differ from."""
    model = learn(replace(start, apart=torch.tensor(False)), [rows])
    model = replace(model, spread=torch.full_like(model.spread, LEAST_NOISE))
    return model, Personal.fit(model, rows, "few")
