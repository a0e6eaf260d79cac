"""Which of the clients' hidden units are the same one."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_spahm.aggregation import Aggregator
from torch_spahm.errors import UnmatchedWarning
from torch_spahm.families import Gaussian
from torch_spahm.fusion import _fuse
from torch_spahm.nn import _steps as ops
from torch_spahm.nn._probes import Recording, noise, rms
from torch_spahm.nn._structure import Structure

# Chosen on MNIST and scikit-learn's digits, with dense and with convolutional networks.
_DIMENSIONS = 64
_NOISE = 0.2  # of the units' variance
_LEAST_WEIGHT = 0.3  # with less, even true copies give too little evidence to be matched
_NEGLIGIBLE = 1e-3
_SAME = 1e-3


@dataclass(frozen=True)
class Units:
    """One group's units, each as one tensor a client.

    Attributes:
        labels: (n_j,) the fused unit that each becomes, or -1.
        importance: (n_j,) how much the outputs would change without it.
    """

    labels: Sequence[Tensor]
    importance: Sequence[Tensor]

    @property
    def width(self) -> int:
        return max(int(own.max()) for own in self.labels) + 1


def importance(structure: Structure, group: int, recording: Recording) -> Tensor:
    taps = {structure.steps[at].inputs[0] for at in structure.readers(group)}
    effects = [rms(recording.samples[at], 0) * recording.gains[at] for at in taps]
    return torch.stack(effects).norm(dim=0)


def match(
    structure: Structure,
    group: int,
    recordings: Sequence[Recording],
    options: Aggregator,
    width: int | None,
    earlier: Sequence[Tensor] | None,
) -> Units:
    """Match one group, perhaps from `earlier` labels, which are -1 where there is none."""
    weights = [importance(structure, group, each) for each in recordings]
    sizes = [len(own) for own in weights]
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes)).to(weights[0].device)
    weight = torch.cat(weights)
    before, after = _profiles(structure, group, recordings)
    after = after.where(after.any(1, keepdim=True), before)  # units that never fire still differ
    is_kept = _live(weight, before, owners, width)
    weight = (weight[is_kept] / rms(weight[is_kept])).sqrt().clamp_min(_LEAST_WEIGHT)
    atoms = _principal(after[is_kept], weight, options.seed)
    warm = None
    if earlier is not None:
        warm = torch.cat(list(earlier)).to(owners)[is_kept]
        warm[warm >= 0] = warm[warm >= 0].unique(return_inverse=True)[1]
    table = torch.cat([atoms, weight[:, None]], 1)
    local = [table[owners[is_kept] == client] for client in range(len(sizes))]
    family = options.family or _family(atoms)
    with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):
        fusion = _fuse(local, family, options.prior, options.seed, num_atoms=width, labels=warm)
    labels = torch.full_like(owners, -1).masked_scatter(is_kept, torch.cat(fusion.assignments))
    return Units(labels.split(sizes), weights)


def side_by_side(found: Units, earlier: Sequence[Tensor] | None) -> Units:
    """Match no units but those that had the same `earlier` label."""
    sizes = [len(own) for own in found.labels]
    labels = torch.full_like(torch.cat(list(found.labels)), -1)
    labels = torch.cat(list(earlier)).to(labels) if earlier else labels
    fresh = labels.max() + 1 + torch.arange(len(labels)).to(labels)
    labels = labels.where(labels >= 0, fresh).unique(return_inverse=True)[1]
    return Units(labels.split(sizes), found.importance)


def _family(atoms: Tensor) -> Gaussian:
    """The noise is given, since a learned one merges units that are only alike."""
    spread = atoms.var(0, correction=0).mean() + 1e-12
    return Gaussian(
        mean=atoms.mean(0), prior_variance=spread, noise_variance=_NOISE * spread, weighted=True
    )


def _profiles(
    structure: Structure, group: int, recordings: Sequence[Recording]
) -> tuple[Tensor, Tensor]:
    """Return the units' values before their activations and after, each (N, F), of length 1."""
    steps, members = structure.steps, structure.members(group)
    bends = [at for at in members if steps[at].op in ops.RECTIFIERS | ops.CURVES]
    taps = sorted({steps[at].inputs[0] for at in structure.readers(group)})

    def profile(places: Sequence[int]) -> Tensor:
        parts = [torch.cat([each.samples[at] for each in recordings], 1) for at in places]
        count = min(map(len, parts))
        joined = torch.cat([(part / rms(part, 0))[: -(-count // len(parts))] for part in parts])
        return joined.T / len(joined) ** 0.5

    return profile([steps[at].inputs[0] for at in bends] or taps), profile(bends or taps)


def _live(weight: Tensor, before: Tensor, owners: Tensor, width: int | None) -> Tensor:
    """Say which units, (N,), are matched.

    A unit that does nothing on the probes may still act on real rows, so it stays if that costs
    no accuracy: where another client has the very same one, or to make up a `width`.
    """
    is_live = weight > _NEGLIGIBLE * rms(weight)
    if not is_live.any() or owners[-1] == 0:
        return torch.ones_like(is_live)
    idle = (~is_live).nonzero()[:, 0]
    has_twin = (before[idle] @ before.T > 1 - _SAME) & (owners[idle, None] != owners)
    is_live[idle] = has_twin.any(1)
    if width is not None and (lacking := width - int(is_live.sum())) > 0:
        is_live[weight.masked_fill(is_live, -1).argsort(descending=True)[:lacking]] = True
    return is_live


def _principal(profiles: Tensor, weight: Tensor, seed: int) -> Tensor:
    """Project (N, F) onto their leading directions, by two steps of subspace iteration."""
    centred = profiles - profiles.mean(0)
    size = min(_DIMENSIONS, *centred.shape)
    basis = noise((centred.shape[1], size), torch.Generator().manual_seed(seed), centred)
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (weight[:, None] * (centred @ basis))).Q
    return centred @ basis
