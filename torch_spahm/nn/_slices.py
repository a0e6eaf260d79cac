"""A client's slice of the fused network, and the way back for what it learns there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.nn import _steps as ops
from torch_spahm.nn._matching import Units, importance
from torch_spahm.nn._merge import Merge
from torch_spahm.nn._probes import record
from torch_spahm.nn._structure import Layers, Structure


@torch.no_grad()
def slice_layers(
    structure: Structure, fused: Layers, probes: Tensor, held: Sequence[Tensor]
) -> tuple[Layers, list[Tensor]]:
    """Narrow the fused network to a client's units, keeping its function as far as they can.

    Args:
        held: By group, (n,): the fused unit that each of the client's became, or -1.

    Returns:
        The layers, and by group an order of all the fused units that begins with the slice's.
        The most important other units take the place of each -1.
    """
    shares = probes.new_ones(len(fused[structure.steps[structure.last].name].weight))
    recording = record(structure, fused, probes, shares, seed=0)
    units, chosen = [], []
    for group, own in enumerate(held):
        weights = importance(structure, group, recording)
        order, own = weights.argsort(descending=True), own.to(weights.device, copy=True)
        spare, gaps = order[~torch.isin(order, own)], (own < 0).nonzero()[:, 0]
        own[gaps] = spare[: len(gaps)]
        chosen.append(torch.cat([own, spare[len(gaps) :]]))
        labels = torch.full_like(order, -1).index_put((own,), torch.arange(len(own)).to(own))
        units.append(Units([labels], [weights]))
    return Merge(structure, [fused], [recording], units, shares[None]).layers(probes), chosen


@torch.no_grad()
def add_changes(
    structure: Structure, fused: Layers, orders: Sequence[Tensor], before: Layers, after: Layers
) -> Layers:
    """Return the fused network, with its units in these `orders`, plus what training changed.

    A slice only approximates the fused network, so fusing the slices themselves would lose a
    little of it in every round.
    """
    changed = {}
    for at, step in structure.layers.items():
        tensors, old, new = {}, before[step.name].state_dict(), after[step.name].state_dict()
        rows, columns = (structure.group.get(own, -1) for own in (at, step.inputs[0]))
        for key, value in fused[step.name].state_dict().items():
            if not value.is_floating_point():
                continue
            change, shape = new[key].to(value) - old[key], value.shape
            is_by_unit = rows >= 0 and len(value) == len(orders[rows])
            value = value[orders[rows]] if is_by_unit else value.clone()
            value, change = value.reshape(len(value), -1), change.reshape(len(change), -1)
            if len(shape) > 1 and columns >= 0:
                value = value.unflatten(1, (len(orders[columns]), -1))[:, orders[columns]].flatten(
                    1
                )
            value[: len(change), : change.shape[1]] += change
            tensors[key] = (value.clamp_min(0) if key == "running_var" else value).reshape(shape)
        changed[step.name] = ops.build_layer(step, tensors)
    return changed
