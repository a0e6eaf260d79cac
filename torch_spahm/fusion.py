"""`fuse`, the library's front door, and `Fusion`, its result."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torch_spahm import _inputs
from torch_spahm._checks import require_count
from torch_spahm._columns import by_name
from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import ConvergenceWarning, InputError, UnmatchedWarning
from torch_spahm.families import Family, Gaussian, _stored
from torch_spahm.prior import BetaBernoulli, BlockPrior
from torch_spahm.search.arrays import Indices, send, to_host
from torch_spahm.search.clients import Clients

__all__ = ["Fusion", "fuse"]

_FORMAT_VERSION = 2
_MAX_ITERATIONS = 1000
_MOST_NAMED = 10
_SURPRISE = 0.01


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fusion:
    """The global atoms, and which of them each local atom is a copy of.

    Attributes:
        atoms: (L, D) the global atoms' posterior means, the most shared first. They are float32 if
            every client sent floats of at most that size, and float64 otherwise.
        assignments: One (L_j,) int64 tensor a client, in input order, so that
            ``atoms[assignments[j]]`` lines up with client j's rows.
        counts: (L,) how many clients hold each global atom.
        confidence: One (L_j,) tensor a client: the probability that each atom belongs where
            `assignments` puts it, given the other clients' matches. It is NaN in a fusion that
            release 0.1 saved.
        log_joint: The log probability of the local atoms and their partition, or a lower bound on
            it if the noise has heavy tails or differs by client.
        converged: Whether the search stopped because it had next to nothing left to gain.
        family: The likelihood, with the learned hyperparameters filled in.
        prior: The prior, with the learned hyperparameters filled in.
    """

    atoms: Tensor
    assignments: list[Tensor]
    counts: Tensor
    confidence: list[Tensor] = field(default_factory=list)
    log_joint: float
    converged: bool
    family: Family
    prior: BetaBernoulli
    _blocks: Tensor = field(repr=False)
    _width: int = field(repr=False)  # of the local atoms, which may have more columns than `atoms`
    _columns: list[str] | None = None  # their names, if they came as data frames

    def __repr__(self) -> str:
        return (
            f"Fusion({len(self.atoms)} atoms of width {self.atoms.shape[1]} from "
            f"{len(self.assignments)} clients, log_joint={self.log_joint:.2f}, "
            f"converged={self.converged})"
        )

    def match(self, atoms: Any) -> Tensor:
        """Match a new client's atoms, (n, D), leaving this fusion as it is.

        A data frame's columns are picked by name, if those that were fused had names.

        Returns:
            (n,) int64 distinct rows of `self.atoms`, with -1 for an atom that is none of them.
        """
        atoms = by_name(atoms, self._columns, "The new client")
        client = [_inputs.read_atoms(atoms, "The new client")]
        table = _inputs.stack(client, self.atoms.device, "The new client")
        if table.shape[1] == self._width:
            _inputs.check_support(self.family, table, client, "The new client")
        return send(self._match(table, np.array([len(table)])), self.atoms)

    def _match(self, atoms: Tensor, sizes: Indices) -> Indices:
        if len(atoms) == 0 or len(self.atoms) == 0:
            return np.full(len(atoms), -1)
        if atoms.shape[1] != self._width:
            raise InputError(
                f"Expected atoms of width {self._width}, as in the earlier fusion, "
                f"got width {atoms.shape[1]}."
            )
        from torch_spahm._matching import match_newcomers  # numba is slow to import

        counts, blocks = to_host(self.counts), self._blocks.to(atoms.device)
        prior = BlockPrior.fit(self.prior, counts, len(self.assignments) + 1)
        return match_newcomers(atoms, Clients(sizes), self.family, blocks, counts, prior)[0]

    def save(self, path: PathLike) -> None:
        """Write one versioned safetensors file, atomically."""
        description, tensors = _stored.describe(self.family)
        tensors.update(
            atoms=self.atoms,
            counts=self.counts,
            blocks=self._blocks,
            assignments=torch.cat(self.assignments),
            confidence=torch.cat(self.confidence),
        )
        fields = {
            "sizes": [len(assignment) for assignment in self.assignments],
            "width": self._width,
            "columns": self._columns,
            "log_joint": self.log_joint,
            "converged": self.converged,
            "family": description,
            "prior": {"concentration": self.prior.concentration, "mass": self.prior.mass},
        }
        write_tensors(path, "fusion", _FORMAT_VERSION, tensors, fields)

    @classmethod
    def load(cls, path: PathLike, *, families: Iterable[type[Family]] = ()) -> "Fusion":
        """Read what `save` wrote, onto the CPU. Nothing is unpickled.

        Args:
            families: The classes of any families of your own that the fusion used.

        Raises:
            FormatError: If the file is damaged, of another kind, or from a newer release.
        """
        version, tensors, fields = read_tensors(path, "fusion", _FORMAT_VERSION)
        if version == 1:
            tensors["confidence"] = tensors["atoms"].new_full((sum(fields["sizes"]),), torch.nan)
        return cls(
            atoms=tensors["atoms"],
            assignments=list(tensors["assignments"].split(fields["sizes"])),
            counts=tensors["counts"],
            confidence=list(tensors["confidence"].split(fields["sizes"])),
            log_joint=fields["log_joint"],
            converged=fields["converged"],
            family=_stored.restore(fields["family"], tensors, families),
            prior=BetaBernoulli(**fields["prior"]),
            _blocks=tensors["blocks"],
            _width=fields["width"],
            _columns=fields.get("columns"),
        )


def fuse(
    local_atoms: Iterable[Any],
    *,
    family: Family | None = None,
    prior: BetaBernoulli | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    warm_start: Fusion | None = None,
    max_iterations: int = _MAX_ITERATIONS,
    num_atoms: int | None = None,
    restarts: int = 0,
) -> Fusion:
    """Find which of the clients' atoms are copies of the same global atom, and estimate those.

    The result does not depend on the order of the clients or of their atoms.

    Args:
        local_atoms: One (L_j, D) tensor, array or nested list a client. L_j may be 0.
        family: The likelihood. By default a `Gaussian` with every hyperparameter learned.
        prior: The prior on sharing. By default a `BetaBernoulli` with both values learned.
        seed: Orders the clients for the first pass. Global random state is not touched.
        device: Where the costs are built and the result lives. By default, where the atoms are.
        warm_start: An earlier fusion to start from. The clients need not be the same.
        max_iterations: The most steps of one climb. A step refits and then tries every move. The
            logger ``torch_spahm.search`` shows each at the level DEBUG.
        num_atoms: How many global atoms there are to be, from the largest client's number of atoms
            up to the total. By default it is learned.
        restarts: How often to search again from far away, keeping the parts that come out better.
            Each takes about as long as the first search, and pays where groups overlap.

    Raises:
        InputError: For atoms that cannot be fused, naming the client and the cause, and for a
            `num_atoms` that cannot be met.

    Warns:
        ConvergenceWarning: If `max_iterations` ended the search.
        UnmatchedWarning: If a client matches nobody, though the others share their atoms.
    """
    fusion = _fuse(
        local_atoms, family, prior, seed, device, warm_start, max_iterations, num_atoms, restarts
    )
    _warn(fusion, max_iterations)
    return fusion


def fuse_likeliest(
    trials: Iterable[tuple[Iterable[Any], Family | None, float]],
    prior: BetaBernoulli | None,
    seed: int,
    num_atoms: int | None = None,
) -> Fusion:
    """Fuse at each of several noise levels, and return the likeliest fusion.

    A trial is the local atoms, a family, and what to add to its log joint to make it comparable.
    """

    def scored(atoms: Iterable[Any], family: Family | None, offset: float) -> tuple[float, Fusion]:
        fusion = _fuse(atoms, family, prior, seed, num_atoms=num_atoms)
        return fusion.log_joint + offset, fusion

    best = max((scored(*trial) for trial in trials), key=lambda each: each[0])[1]
    _warn(best, _MAX_ITERATIONS)
    return best


def _fuse(
    local_atoms: Iterable[Any],
    family: Family | None,
    prior: BetaBernoulli | None,
    seed: int,
    device: torch.device | str | None = None,
    warm_start: Fusion | None = None,
    max_iterations: int = _MAX_ITERATIONS,
    num_atoms: int | None = None,
    restarts: int = 0,
    labels: Tensor | None = None,
) -> Fusion:
    """`labels`, (N,) with -1 for none, are a warm start for atoms in new coordinates."""
    from torch_spahm._matching import Settings, find_matching  # numba is slow to import

    family = _option("family", family, Family) or Gaussian()
    prior = _option("prior", prior, BetaBernoulli) or BetaBernoulli()
    _option("warm_start", warm_start, Fusion)
    for name, value, least in (("seed", seed, 0), ("max_iterations", max_iterations, 1)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"Expected {name} to be an integer from {least} up, got {value!r}.")
    require_count(restarts, "restarts", least=0)

    clients, names = _inputs.read_clients(local_atoms)
    if names and warm_start and warm_start._columns not in (None, names):
        raise InputError(f"warm_start has the columns {warm_start._columns}, got {names}.")
    sizes, dtype = np.array([own.shape[0] for own in clients]), _inputs.result_dtype(clients)
    if num_atoms is not None:
        _inputs.check_num_atoms(num_atoms, sizes)
    atoms = _inputs.stack(clients, _inputs.working_device(clients, device))
    if len(atoms) == 0:
        return _empty_fusion(atoms.to(dtype), len(sizes), family, prior)

    _inputs.check_support(family, atoms, clients)
    warm_labels = None if labels is None else to_host(labels)
    if warm_start is not None:
        warm_labels = warm_start._match(atoms, sizes)
    settings = Settings(family, prior, seed, max_iterations, restarts, num_atoms)
    found = find_matching(atoms, sizes, settings, warm_labels)
    counts = np.bincount(found.labels)
    fitted = BlockPrior.fit(prior, counts, len(sizes))
    log_prior = fitted.scores[counts].sum() + fitted.constant - Clients(sizes).log_orderings
    return Fusion(
        atoms=found.atoms.to(dtype),
        assignments=list(send(found.labels, atoms).split(sizes.tolist())),
        counts=send(counts, atoms),
        confidence=list(send(found.confidence, atoms).to(dtype).split(sizes.tolist())),
        log_joint=float(found.log_likelihood + log_prior),
        converged=found.converged,
        family=found.family,
        prior=BetaBernoulli(concentration=fitted.concentration, mass=fitted.mass),
        _blocks=found.blocks,
        _width=atoms.shape[1],
        _columns=names,
    )


def _warn(fusion: Fusion, max_iterations: int) -> None:
    if not fusion.converged:
        warnings.warn(
            f"The search was still improving after max_iterations={max_iterations}. "
            "Raise max_iterations, or pass this result as warm_start.",
            ConvergenceWarning,
            stacklevel=3,
        )
    if unmatched := _unmatched_clients(fusion):
        names = ", ".join(map(str, unmatched[:_MOST_NAMED]))
        names += f" and {len(unmatched) - _MOST_NAMED} more" * (len(unmatched) > _MOST_NAMED)
        who = f"Client {names} shares" if len(unmatched) == 1 else f"Clients {names} share"
        warnings.warn(
            f"{who} no atom with the rest, who share theirs with one another. "
            "Check for other units, another origin or another order of the columns.",
            UnmatchedWarning,
            stacklevel=3,
        )


def _unmatched_clients(fusion: Fusion) -> list[int]:
    """Return the clients that no chain of shared atoms links to the majority, if it has one.

    A client with so few atoms that they could all be rare by chance is left out.
    """
    clients = Clients(np.array([own.shape[0] for own in fusion.assignments]))
    counts, labels = to_host(fusion.counts), to_host(torch.cat(fusion.assignments))
    # Nearly always, every client shares an atom with a holder of the most shared one.
    is_near, is_met = np.zeros(len(clients), dtype=bool), np.zeros(len(counts), dtype=bool)
    is_near[clients.owners[labels == 0]] = True
    is_met[labels[is_near[clients.owners]]] = True
    is_near[clients.owners[is_met[labels]]] = True
    if (is_near | (clients.sizes == 0)).all():
        return []
    size = len(clients) + len(counts)
    graph = coo_array((np.ones(len(labels)), (clients.owners, len(clients) + labels)), (size, size))
    groups = connected_components(graph, directed=False)[1][: len(clients)]
    linked = groups == np.bincount(groups).argmax()
    if linked.sum() <= max(1, np.count_nonzero(clients.sizes) / 2):
        return []
    alone = counts[labels[linked[clients.owners]]] == 1
    chance = (alone.sum() + 1) / (len(alone) + 2)
    return np.flatnonzero(~linked & (chance**clients.sizes < _SURPRISE)).tolist()


def _option(name: str, value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"Expected {name} to be a {kind.__name__} instance or None, got {value!r}.")
    return value


def _empty_fusion(atoms: Tensor, num_clients: int, family: Family, prior: BetaBernoulli) -> Fusion:
    nothing = atoms.new_empty(0, dtype=torch.int64)
    log_joint = 0.0  # a learned mass is zero, under which no atoms are certain
    if prior.mass is not None:
        log_joint = BlockPrior.tabulate(prior.concentration or 1, prior.mass, num_clients).constant
    return Fusion(
        atoms=atoms,
        assignments=[nothing] * num_clients,
        counts=nothing,
        confidence=[atoms.new_empty(0)] * num_clients,
        log_joint=log_joint,
        converged=True,
        family=family,
        prior=prior,
        _blocks=atoms,
        _width=atoms.shape[1],
    )
