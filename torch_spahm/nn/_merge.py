"""Building one network from several whose units have been matched.

It starts from the networks side by side, with their outputs averaged. A fused unit is the average
of its members before their activation. Each layer then reads the fused units below it as the best
linear stand-ins for the ones that it used to read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_spahm._moments import sum_by_label
from torch_spahm.nn import _steps as ops
from torch_spahm.nn._matching import Units
from torch_spahm.nn._probes import Recording, rms, sample
from torch_spahm.nn._structure import INPUT, Layers, Structure

_RIDGE = 1e-3


@dataclass(frozen=True)
class _Pooling:
    """How the N units of one stream, over all clients, become L.

    Attributes:
        labels: (N,), with L for a unit that is dropped.
        shares: (N,) a unit's weight among its fellow members.
        ratios: (N,) its size over the fused unit's.
    """

    labels: Tensor
    shares: Tensor
    ratios: Tensor
    width: int

    def average(self, values: Tensor) -> Tensor:
        """Average what does not scale with the units, from (N,) to (L,)."""
        return sum_by_label(self.shares * values, self.labels, self.width + 1)[:-1]

    def merge(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        """Average what does, from (n, ...), for these `rows` of the N, to (L, ...)."""
        scaled = (values.movedim(0, -1) * (self.shares / self.ratios)[rows]).movedim(-1, 0)
        return sum_by_label(scaled, self.labels[rows], self.width + 1)[:-1]


class Merge:
    """The fused layers of `networks`.

    Args:
        units: By group, but for the inputs'.
        shares: (J, C) each network's part in each output.
    """

    def __init__(
        self,
        structure: Structure,
        networks: Sequence[Layers],
        recordings: Sequence[Recording],
        units: Sequence[Units],
        shares: Tensor,
    ) -> None:
        self.structure, self.networks, self.recordings = structure, networks, recordings
        inputs = [each.samples[structure.source][0] for each in recordings]
        self.units = dict(enumerate(units)) | {INPUT: _in_place(list(map(torch.ones_like, inputs)))}
        streams = set(structure.stream.values())
        self.poolings = {stream: self._pooling(stream) for stream in streams}
        outputs = torch.cat(list(_in_place(list(shares)).labels))
        flat = shares.flatten()
        self.output = _Pooling(outputs, flat, torch.ones_like(flat), shares.shape[1])

    def layers(self, probes: Tensor) -> Layers:
        """Make each layer from the values that the fused ones below it give on the probes."""
        structure = self.structure
        fused: dict[str, Any] = {}
        for at, value in structure.run(fused, probes):
            for user in (user for user in structure.users[at] if user in structure.layers):
                step = structure.steps[user]
                own = [network[step.name] for network in self.networks]
                if step.op in ops.MIXING:
                    tensors = self._mixing(user, own, value)
                elif step.op in ops.NORMS:
                    tensors = self._batch_norm(user, own)
                else:
                    tensors = {"weight": self._slopes(user, own)}
                fused[step.name] = ops.build_layer(step, tensors)
        return {step.name: fused[step.name] for step in structure.layers.values()}

    def _of(self, at: int) -> _Pooling:
        return (
            self.output if at == self.structure.last else self.poolings[self.structure.stream[at]]
        )

    def _values(self, at: int) -> Tensor:
        return torch.cat([each.samples[at] for each in self.recordings], 1)

    def _sizes(self, stream: int) -> tuple[Tensor, Tensor]:
        """Return what to divide the units by so that they can be averaged, and their own sizes."""
        structure = self.structure
        on_it = [at for at, own in structure.stream.items() if own == stream]
        sizes = torch.stack([rms(self._values(at), 0) for at in on_it]).amax(0)
        if structure.is_rigid(stream):
            return (torch.ones_like(sizes),) * 2
        users = structure.users[stream]
        if len(on_it) == len(users) == 1 and structure.steps[users[0]].op in ops.NORMS:
            # Averaging as the batch norm's outputs are averaged makes the two together exact.
            norms = [network[structure.steps[users[0]].name] for network in self.networks]
            return self._sizes(structure.stream[users[0]])[0] / _affine(norms)[0], sizes
        return sizes, sizes

    def _pooling(self, stream: int) -> _Pooling:
        units = self.units[self.structure.group[stream]]
        labels, width = torch.cat(list(units.labels)), units.width
        labels = labels.where(labels >= 0, width)
        weights = torch.cat(list(units.importance))
        weights = (weights / rms(weights)).square() + torch.finfo(weights.dtype).eps
        shares = weights / sum_by_label(weights, labels, width + 1)[labels]
        divisors, sizes = self._sizes(stream)
        # Of all the scales that give the same function, the members' own is the one to train on.
        natural = sum_by_label(shares * sizes / divisors.abs(), labels, width + 1)
        natural = sum_by_label(shares * sizes.log(), labels, width + 1).exp() / natural
        return _Pooling(labels, shares, divisors / natural[labels], width)

    def _mixing(self, at: int, own: Sequence[Any], value: Tensor) -> Mapping[str, Tensor]:
        step = self.structure.steps[at]
        (read,), has_bias = step.inputs, step.kwargs["bias"]
        is_padded = step.kwargs.get("padding", "valid") not in ("valid", [0], [0] * 2, [0] * 3)
        standins, offsets = self._standins(read, value, centred=has_bias and not is_padded)
        sizes = [each.samples[read].shape[1] for each in self.recordings]
        pooling, weight, biases, end = self._of(at), value.new_zeros(()), [], 0
        for j, (layer, size) in enumerate(zip(own, sizes, strict=True)):
            old = new = layer.weight.reshape(len(layer.weight), size, -1)
            columns = slice(start := sum(sizes[:j]), start + size)
            if standins is not None:
                new = torch.einsum("oik,il->olk", old, standins[columns])
            weight = weight + pooling.merge(new, slice(end, end := end + len(old)))
            if has_bias:
                biases.append(layer.bias + old.sum(2) @ offsets[columns])
        weight = weight.reshape(len(weight), -1, *own[0].weight.shape[2:]).contiguous()
        return {"weight": weight} | ({"bias": pooling.merge(torch.cat(biases))} if biases else {})

    def _standins(self, at: int, value: Tensor, centred: bool) -> tuple[Tensor | None, Tensor]:
        """Regress the N old units of a step on the L fused ones: slopes (N, L) and offsets (N,).

        The ridge pulls each toward its own fused unit alone, which is exact for true copies.
        """
        pooling = self._of(at)
        if self.structure.stream[at] == self.structure.source:
            return None, torch.zeros_like(pooling.shares)
        own = value.new_zeros(len(pooling.labels), pooling.width + 1)
        own = own.scatter_(1, pooling.labels[:, None], pooling.ratios[:, None])[:, :-1]
        fused = sample(value, pooling.width)
        missed = self._values(at) - fused @ own.T
        columns, sizes = fused - centred * fused.mean(0), rms(fused, 0)
        least = torch.finfo(sizes.dtype).eps ** 0.5 * sizes.maximum(sizes.median())
        columns = columns / (sizes := rms(columns, 0).maximum(least))
        gram = (columns.T @ columns).double()
        gram.diagonal().add_(_RIDGE * len(fused))
        slopes = torch.linalg.solve(gram, (columns.T @ missed).double()).T.to(value) / sizes
        return own + slopes, centred * (missed.mean(0) - slopes @ fused.mean(0))

    def _batch_norm(self, at: int, own: Sequence[Any]) -> Mapping[str, Tensor]:
        """The weight and bias are the true spread and mean of the outputs, so they are averaged."""
        pooling, (slopes, offsets) = self._of(at), _affine(own)
        slope = _off_zero(
            pooling.merge(slopes * self._of(self.structure.steps[at].inputs[0]).ratios)
        )
        weight, bias = torch.ones_like(slope), torch.zeros_like(slope)
        if own[0].affine:
            weight = pooling.merge(torch.cat([norm.weight for norm in own]).abs())
        if own[0].bias is not None:
            bias = pooling.merge(torch.cat([norm.bias for norm in own]))
        variance = ((weight / slope).square() - own[0].eps).clamp_min(0)
        tensors = {"running_mean": (bias - pooling.merge(offsets)) / slope, "running_var": variance}
        learned = {"weight": slope * (variance + own[0].eps).sqrt(), "bias": bias}
        return tensors | {name: learned[name] for name, _ in own[0].named_parameters()}

    def _slopes(self, at: int, own: Sequence[Any]) -> Tensor:
        slopes = torch.cat([prelu.weight for prelu in own])
        is_single = all(prelu.num_parameters == 1 for prelu in own)
        return slopes.mean(0, keepdim=True) if is_single else self._of(at).average(slopes)


def _in_place(importance: Sequence[Tensor]) -> Units:
    """Units that line up already, as inputs and outputs do."""
    return Units([torch.arange(len(own), device=own.device) for own in importance], importance)


def _affine(norms: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the slope and the offset, (N,), of the batch norms side by side."""
    slopes = [(n.weight if n.affine else 1) / (n.running_var + n.eps).sqrt() for n in norms]
    offsets = [
        (0 if n.bias is None else n.bias) - slope * n.running_mean
        for n, slope in zip(norms, slopes, strict=True)
    ]
    return _off_zero(torch.cat(slopes)), torch.cat(offsets)


def _off_zero(values: Tensor) -> Tensor:
    least = torch.finfo(values.dtype).tiny ** 0.25
    return values.where(values.abs() > least, least)
