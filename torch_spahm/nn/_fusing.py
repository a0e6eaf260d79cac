"""From the clients' layers to the fused network's."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.aggregation import Aggregator
from torch_spahm.errors import InputError, UnmatchedWarning
from torch_spahm.nn._budget import within_budget
from torch_spahm.nn._matching import Units, match, side_by_side
from torch_spahm.nn._merge import Merge
from torch_spahm.nn._place import may_lie_far, recorded_moments
from torch_spahm.nn._probes import draw, record, rms
from torch_spahm.nn._structure import Layers, Structure

_CHECKED = 256
_MOST_MISSED = 0.25
_UNEVEN = 2.0
_EXACT = 1e-6  # as true copies fuse


@torch.no_grad()
def fuse_layers(
    structure: Structure,
    networks: Sequence[Layers],
    shape: Sequence[int],
    class_counts: Tensor,
    options: Aggregator,
    widths: Sequence[int | None],
    earlier: Sequence[Sequence[Tensor]] | None = None,
    moments: Tensor | None = None,
    is_far: bool | None = None,
) -> tuple[Layers, list[Units]]:
    """Match each group of units, and merge the networks.

    Args:
        shape: Of one input to the first fused layer.
        class_counts: (J, C) each client's rows for each output.
        widths: One for each group, or None to learn it.
        earlier: By group and then by client, the labels, (n_j,), to start from.
        moments: As for `draw`.
        is_far: Whether the rows lie far from the origin, if a client has said.
    """
    # A logit's standard error falls as the root of its class's rows.
    shares = (class_counts + 1e-6).sqrt()
    if earlier:  # all began from one function, so their changes are averaged as FedAvg does
        shares = (class_counts + 1e-6).sum(1, keepdim=True).expand_as(shares)
    shares = shares / shares.sum(0)
    moments = recorded_moments(structure, networks) if moments is None else moments
    probes = draw(structure, networks, shape, torch.Generator().manual_seed(options.seed), moments)
    recordings = [
        record(structure, layers, probes, own, options.seed)
        for layers, own in zip(networks, shares, strict=True)
    ]
    units = []
    for group, (head, width) in enumerate(zip(structure.heads, widths, strict=True)):
        sizes = [len(layers[head.name].weight) for layers in networks]
        if width is not None and not max(sizes) <= width <= sum(sizes):
            raise InputError(
                f"width (num_atoms): expected {max(sizes)} to {sum(sizes)} for {head}, from the "
                f"widest client's to all the clients' together; got {width}."
            )
        start = earlier[group] if earlier else None
        found = match(structure, group, recordings, options, width, start)
        if found.width < max(sizes):  # dead units were dropped, but each slice must fit
            found = match(structure, group, recordings, options, max(sizes), found.labels)
        units.append(found)
    learned = [each.width for each in units]
    for group, width in enumerate(within_budget(structure, networks, learned, widths)):
        if width < learned[group]:
            units[group] = match(structure, group, recordings, options, width, units[group].labels)
    fused = Merge(structure, networks, recordings, units, shares).layers(probes)
    missed = _missed(structure, fused, networks, shares, probes[:_CHECKED])
    if is_far is None:
        is_far = may_lie_far(structure, networks, probes[:_CHECKED] / rms(probes))
    if is_far and moments is None and missed > _EXACT:
        # Only the networks side by side are sure to be right wherever the rows lie.
        apart = [side_by_side(own, earlier[g] if earlier else None) for g, own in enumerate(units)]
        if any(w and w < own.width for w, own in zip(widths, apart, strict=True)):
            _warn("These networks seem to read columns that are far from standardised.")
            return fused, units
        if (shares.amax(1) > _UNEVEN * shares.amin(1)).any():
            _warn("On columns in their own units, clients of uneven classes can mislead.")
        units = [own if w else each for w, own, each in zip(widths, units, apart, strict=True)]
        return Merge(structure, networks, recordings, units, shares).layers(probes), units
    if missed > _MOST_MISSED:
        _warn(f"It misses {missed:.0%} of the variance of the clients' output on random inputs.")
    return fused, units


def _missed(
    structure: Structure, fused: Layers, networks: Sequence[Layers], shares: Tensor, probes: Tensor
) -> float:
    """Hold the fused network to the average of the clients' outputs, which it stands for."""
    got, *each = (structure.outputs(own, probes).movedim(1, -1) for own in (fused, *networks))
    wanted = torch.stack([own * share for own, share in zip(each, shares, strict=True)]).sum(0)
    if torch.allclose(got, wanted, rtol=1e-3):
        return 0.0
    return float(((got - wanted).square().mean() / wanted.var(0).mean()).nan_to_num())


def _warn(cause: str) -> None:
    message = f"Check the fused network's accuracy, and raise width or pass data. {cause}"
    warnings.warn(message, UnmatchedWarning, stacklevel=3)
