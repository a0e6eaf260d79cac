"""Matching components by their means, with their covariances as a hint at the scale."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torch_spahm.families import Family, Gaussian
from torch_spahm.fusion import fuse, fuse_likeliest
from torch_spahm.mixtures._components import Components
from torch_spahm.prior import BetaBernoulli

_NOISE_SHARES = (0.3, 0.1, 0.03, 0.01)


def match(
    parts: Sequence[Components],
    family: Family | None,
    prior: BetaBernoulli | None,
    seed: int,
    *,
    num_atoms: int | None = None,
) -> list[Tensor]:
    """Return the global component of each client's components.

    A few means cannot show how far copies scatter, so a matcher that must learn it keeps them
    apart. But copies lie well within their component's own spread. So the noise is also tried at
    several shares of that, and the likeliest matching wins.
    """
    means = [part.means for part in parts]
    if family is not None:
        return fuse(means, family=family, prior=prior, seed=seed, num_atoms=num_atoms).assignments
    everyone = torch.cat(means)
    sizes = torch.cat([part.sizes for part in parts])
    within = sizes @ torch.cat([part.spreads(matrices=False) for part in parts]) / sizes.sum()
    # Columns that say nothing are left out, since each noise level would score them differently.
    varies = everyone.var(0, correction=0) > 1e-20 * (within + everyone.square().mean(0))
    if varies.any():
        means, within = [mean[:, varies] for mean in means], within[varies]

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
