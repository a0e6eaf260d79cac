"""Where the rows lie, as far as the networks show it. Units can be compared only there.

On columns in their own units the rows fill a thin cone far from the origin, and two units that are
alike anywhere else may differ in just what tells the rows apart.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.nn import _steps as ops
from torch_spahm.nn._structure import Layers, Structure

# On six tables, raw and standardised, one round failed only where logits spread by under 1.2.
# Standardised, and on MNIST, they spread by 3.8 or more. Raw columns left about half of the units
# untouched, and standardised ones at most 0.13.
_LEAST_SPREAD = 2.0
_MOST_UNTOUCHED = 1 / 3
_FAR = 5.0  # standard deviations
_UPDATES = 300


def recorded_moments(structure: Structure, networks: Sequence[Layers]) -> Tensor | None:
    """Return each input's mean and spread, (2, D), if a batch norm has recorded enough."""
    at, step = next(iter(structure.layers.items()))
    after = structure.steps[structure.users[at][0]]
    if step.op in ops.NORMS:
        norms = [layers[step.name] for layers in networks]
        means = torch.stack([norm.running_mean for norm in norms])
        within = torch.stack([norm.running_var + norm.eps for norm in norms]).mean(0)
        return torch.stack([means.mean(0), (within + means.var(0, correction=0)).sqrt()])
    if step.op != "Linear" or after.op not in ops.NORMS:
        return None
    # Each unit has recorded one projection of the rows' mean, and one of their variances.
    pairs = [(layers[step.name], layers[after.name]) for layers in networks]
    spreads = torch.cat([(norm.running_var + norm.eps).sqrt() for _, norm in pairs]).double()
    means = torch.cat([n.running_mean - (0 if e.bias is None else e.bias) for e, n in pairs])
    weights = torch.cat([layer.weight for layer, _ in pairs]) / spreads[:, None]
    squares = weights.square() + 1e-30
    variances = torch.ones_like(squares[0])
    for _ in range(_UPDATES):  # Richardson and Lucy's, which keep the solution positive
        variances = variances * (squares.T @ (1 / (squares @ variances))) / squares.sum(0)
    mean = torch.linalg.pinv(weights, rtol=1e-6) @ (means / spreads)
    return torch.stack([mean, variances.sqrt()])


def lie_far(inputs: Tensor) -> bool:
    """Say whether a dense layer's inputs, (N, D), are unlike probes of about unit size."""
    inputs = inputs.double()
    is_thin = inputs.mean(0).norm() > _FAR * inputs.std(0, correction=0).norm()
    return inputs.ndim == 2 and bool(is_thin or inputs.square().mean(0).max() > _FAR**2)


def may_lie_far(structure: Structure, networks: Sequence[Layers], probes: Tensor) -> bool:
    """Say whether dense networks show a sign of columns that were not standardised.

    One is logits that hardly move on `probes`, (P, D), of unit size, as they did on the rows. The
    other is units that are still as torch drew them, since every row lay on their flat side.
    """
    first = next(iter(structure.layers.values()))
    if first.op != "Linear":
        return False
    logits = torch.stack([structure.outputs(layers, probes) for layers in networks])
    spread = (logits - logits.mean(2, keepdim=True)).var(1).mean().sqrt()
    reader = structure.steps[structure.readers(0)[0]].name
    untouched = []
    for layers in networks:
        into, out = (
            w.abs() * w.shape[1] ** 0.5 for w in (layers[n].weight for n in (first.name, reader))
        )
        untouched.append((into.amax(1) > 0.5) & (into.amax(1) <= 1) & (out.amax(0) <= 1))
    is_flat = logits.shape[2] > 1 and spread < _LEAST_SPREAD
    return bool(is_flat or torch.cat(untouched).double().mean() > _MOST_UNTOUCHED)
