"""Setting aside, before the search, the atoms that would spoil what it learns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from torch_spahm.families import Family
from torch_spahm.search import repeats, strays
from torch_spahm.search.arrays import Flags, Indices, select, send
from torch_spahm.search.clients import Clients
from torch_spahm.search.likelihoods.dispatch import learner_for
from torch_spahm.search.likelihoods.plain import Learner


@dataclass(frozen=True)
class Roles:
    """Why each of N atoms is set aside, if it is. There is one reason at most.

    Attributes:
        originals: Its own row, or else that of its twin, if its client equals an earlier one.
        far: Its client lies far from the rest.
        outlier: It lies far from all other atoms.
        near_repeat: Its client all but repeats another.
    """

    originals: Indices
    far: Flags
    outlier: Flags
    near_repeat: Flags

    @cached_property
    def kept(self) -> Flags:
        is_original = self.originals == np.arange(len(self.originals))
        return is_original & ~(self.far | self.outlier | self.near_repeat)


def screen(
    atoms: Tensor, clients: Clients, ranks: Indices, family: Family
) -> tuple[Roles, Learner]:
    """Return the roles of atoms in canonical order, (N, D), and a learner for the kept ones."""

    def learner_without(roles: Roles) -> Learner:
        return learner_for(
            family, select(atoms, roles.kept), send(clients.owners[roles.kept], atoms)
        )

    roles = first = _strays(atoms, clients, family, np.arange(len(atoms)))
    learner = learner_without(roles)
    if not learner.num_noise_parameters:
        return roles, learner  # repeats mislead only about the noise
    if not np.array_equal(originals := repeats.originals(ranks, clients), roles.originals):
        roles = _strays(atoms, clients, family, originals)
    rest, near = clients.only(roles.kept), np.zeros(len(atoms), dtype=bool)
    near[roles.kept] = repeats.near_repeats(select(atoms, roles.kept), rest)[rest.owners]
    if near.any():
        roles = replace(roles, near_repeat=near)
    return roles, learner if roles is first else learner_without(roles)


def _strays(atoms: Tensor, clients: Clients, family: Family, originals: Indices) -> Roles:
    far, outlier, nobody = np.zeros((3, len(atoms)), dtype=bool)
    kept = originals == np.arange(len(atoms))
    rest = clients.only(kept)
    far[kept] = strays.far_clients(family, select(atoms, kept), rest.sizes)[rest.owners]
    kept &= ~far
    outlier[kept] = strays.outliers(family, select(atoms, kept))
    return Roles(originals, far, outlier, nobody)
