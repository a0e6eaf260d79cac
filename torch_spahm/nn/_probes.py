"""Made-up inputs, and what each client's units do on them.

Units are compared by their values on these probes, and not by their weights. That is free of the
order and the scale of every earlier layer's units, and needs no data.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_spahm.nn import _steps as ops
from torch_spahm.nn._place import recorded_moments
from torch_spahm.nn._structure import Layers, Structure

SAMPLES = 4096
_MOST_VALUES = 2**24  # of one step on all the probes, which bounds the memory
_FEWEST_PROBES = 64
_PER_UNIT = 10  # enough to regress on a fused layer a few times as wide
_FOR_GRADIENTS = 8  # one probe in so many
_OFFSET = 0.5
_FINGERPRINT = 16


@dataclass(frozen=True)
class Recording:
    """One network on the probes.

    Attributes:
        samples: By step, (S, n): its n units' values at S pairs of a probe and a position.
        gains: By step, (n,): the root mean square gradient of the outputs by each unit.
    """

    samples: dict[int, Tensor]
    gains: dict[int, Tensor]


def draw(
    structure: Structure,
    networks: Sequence[Layers],
    shape: Sequence[int],
    random: torch.Generator,
    moments: Tensor | None = None,
) -> Tensor:
    """Draw inputs, (P, *shape), of which half is noise and half lies along the first layer's units.

    Training adds sums of the rows to those weights, so they lie much as the rows do. Each probe
    has its own contrast and offset, since real images are flat in places and seldom centred.

    Args:
        moments: (2, shape[0]) the mean and spread of each column or channel, if they are known.
    """
    first, step = next((at, s) for at, s in structure.layers.items() if s.op in ops.MIXING)
    like = networks[0][step.name].weight
    sizes = [v.numel() for _, v in structure.run(networks[0], like.new_zeros(1, *shape))]
    widest = max(max(structure.widths(layers)) for layers in networks)
    wanted = min(max(_PER_UNIT * widest, SAMPLES // 4), SAMPLES)
    count = min(max(_MOST_VALUES // max(sizes), _FEWEST_PROBES), wanted)
    x = noise((count, *shape), random, like)
    moments = recorded_moments(structure, networks) if moments is None else moments
    if moments is not None:
        moments = moments.to(like).view(2, -1, *[1] * (len(shape) - 1))

    def first_values(layers: Layers, x: Tensor) -> Tensor:
        x = x if moments is None else moments[0] + moments[1] * x
        return next(value for at, value in structure.run(layers, x) if at == first)

    pulled = torch.zeros_like(x)
    with torch.enable_grad():
        leaf = x.clone().requires_grad_()
        for layers in networks:
            value = first_values(layers, leaf) - first_values(layers, torch.zeros_like(x[:1]))
            pulled += torch.autograd.grad(value, leaf, value.detach())[0]
    contrast, offset = noise((2, count, *[1] * len(shape)), random, like)
    x = (x + pulled / rms(pulled)) * contrast + _OFFSET * offset
    if moments is not None:
        return moments[0] + moments[1] * x / rms(x)
    return x * _scale(structure, first, networks, x)


def _scale(structure: Structure, first: int, networks: Sequence[Layers], x: Tensor) -> Tensor:
    """Guess the inputs' size from a batch norm's statistics, or else from the biases."""
    step, after = structure.steps[first], structure.steps[structure.users[first][0]]
    guesses = []
    for layers in networks:
        layer = layers[step.name]
        at_zero = layer(torch.zeros_like(x[:1]))
        varied = rms(layer(x[:_FEWEST_PROBES]) - at_zero)
        if after.op in ops.NORMS:
            guesses.append(layers[after.name].running_var.mean().sqrt() / varied)
        else:
            usual = rms(layer.weight) * layer.weight[0].numel() ** 0.5
            guesses.append(usual.maximum(rms(at_zero)) / varied)
    return torch.stack(guesses).median()


def record(
    structure: Structure, layers: Layers, probes: Tensor, shares: Tensor, seed: int
) -> Recording:
    """Run one network, whose outputs count for `shares`, (C,), of the fused ones."""
    widths = dict(enumerate(structure.widths(layers))) | {-1: probes.shape[1]}
    width = {at: widths[group] for at, group in structure.group.items()}
    run = structure.run(layers, probes)
    samples = {at: sample(value, width[at]) for at, value in run if at in width}
    with torch.enable_grad():
        few = probes[: len(probes) // _FOR_GRADIENTS].clone().requires_grad_()
        values = dict(structure.run(layers, few))
        outputs = values.pop(structure.last)
        push = noise(outputs.shape, torch.Generator().manual_seed(seed), outputs)
        push = (push.transpose(1, -1) * shares).transpose(1, -1)
        gradients = torch.autograd.grad(outputs, list(values.values()), push)
    gains = {
        at: gradient.reshape(len(few), width[at], -1).square().sum(2).mean(0).sqrt()
        for at, gradient in zip(values, gradients, strict=True)
    }
    return Recording(samples, gains)


@torch.no_grad()
def fingerprints(
    structure: Structure, layers: Layers, shape: Sequence[int], held: Sequence[int]
) -> Tensor:
    """Describe each group's first `held` units, (N, 1 + F), by their values on fixed inputs.

    The rounds tell by these which fused unit is which of the last round's.
    """
    like = layers[structure.heads[0].name].weight
    x = noise((_FINGERPRINT, *shape), torch.Generator().manual_seed(0), like)
    values, parts = dict(structure.run(layers, x)), []
    for group, width in enumerate(structure.widths(layers)):
        value = values[structure.members(group)[0]].reshape(len(x), width, -1)
        value = value[:, : held[group], value.shape[2] // 2]
        parts.append(pad((value / rms(value, 0)).T, (1, 0), value=float(group * _FINGERPRINT)))
    return torch.cat(parts)


def sample(value: Tensor, width: int) -> Tensor:
    """Take (S, width) of a step's values, at the same probes and positions for any network."""
    value = value.reshape(len(value), width, -1)
    count, _, positions = value.shape
    if positions == 1:
        return value[:, :, 0]
    random = torch.Generator().manual_seed(0)
    places = torch.randint(positions, (SAMPLES,), generator=random, device="cpu")
    return value[torch.arange(SAMPLES, device="cpu") % count, :, places]


def noise(shape: Sequence[int], random: torch.Generator, like: Tensor) -> Tensor:
    return torch.randn(tuple(shape), generator=random, device="cpu", dtype=torch.float32).to(like)


def rms(values: Tensor, dim: int | None = None) -> Tensor:
    """The root mean square, kept above zero so that it can divide."""
    return values.square().mean(dim).sqrt().clamp_min(torch.finfo(values.dtype).tiny ** 0.25)
