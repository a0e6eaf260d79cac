"""Differential privacy at a site: its budget, and its share of a total's Gaussian noise."""

import json
import math
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._atomic import atomic_path
from torch_spahm._columns import NAMES
from torch_spahm._rounds.masks.roster import Roster
from torch_spahm._rounds.masks.site import Vault
from torch_spahm._rounds.policy import Policy, require_budget
from torch_spahm.errors import FormatError, InputError, PolicyError

PRIVACY, VARIANCE = "privacy", "noise_variance"
"""A request's ε and δ, and an entry of the total: the variance of the noise on each other one."""

_GRID = -30  # sums and their noise are whole multiples of 2^-30, so no rounding can leak


class Privacy(NamedTuple):
    """A guarantee of (ε, δ)-differential privacy."""

    epsilon: float
    delta: float

    def write(self) -> dict[str, Tensor]:
        return {PRIVACY: torch.tensor(self, dtype=torch.float64)}

    @classmethod
    def read(cls, arrays: Arrays) -> "Privacy":
        if PRIVACY not in arrays or arrays[PRIVACY].shape != (2,):
            raise InputError("Expected a request with its epsilon and delta.")
        require_budget(*(values := arrays[PRIVACY].tolist()))
        return cls(*values)


def noised(sums: Arrays, sensitivity: float, cost: Privacy, sharers: int) -> dict[str, Tensor]:
    """Add so much noise that any `sharers` sites together add what the guarantee needs."""
    numbers = {name: value for name, value in sums.items() if name != NAMES}
    flat = torch.cat([value.detach().cpu().double().reshape(-1) for value in numbers.values()])
    scale = deviation(sensitivity, cost, len(flat)) / math.sqrt(sharers)
    drawn = torch.tensor(_gaussian(len(flat), scale)(flat.tolist()), dtype=torch.float64)
    parts = zip(numbers.items(), drawn.split([v.numel() for v in numbers.values()]), strict=True)
    noisy = {name: part.reshape(value.shape) for (name, value), part in parts}
    return {**sums, **noisy, VARIANCE: flat.new_tensor(scale**2)}


@lru_cache
def deviation(sensitivity: float, cost: Privacy, size: int) -> float:
    """Return the least noise for `size` sums, which one row can move by `sensitivity` in length."""
    dp = opendp()

    def mechanism(scale: float) -> Any:
        return dp.c.make_fix_delta(dp.c.make_zCDP_to_approxDP(_gaussian(size, scale)), cost.delta)

    return dp.binary_search_param(mechanism, d_in=sensitivity, d_out=tuple(cost))


def is_retry(vault: Vault, roster: Roster | None, request: bytes) -> bool:
    """Whether a reply repeats a sum that was never opened, so that it costs nothing more.

    Over two thirds of the sites open a noised total, and then refuse its request. So if two thirds
    are asked again and under a third collude, the earlier total and this one cannot both open.
    """
    if request in vault.get("opened", ()):
        raise PolicyError("This noised total has been opened already. Start a new run.", "epsilon")
    if roster is None or vault.get("unopened", [None])[0] != request:
        return False
    before = Roster.read(vault["unopened"][1])
    is_among = {*roster.cards} <= {*before.cards} and roster.server_round > before.server_round
    return is_among and len(roster.cards) >= max(2 / 3 * len(before.cards), 2)


def spend(cost: Privacy, policy: Policy, vault: Vault, tally: list[float]) -> None:
    """Charge a reply to the budget before it is noised, or refuse it.

    Without a ledger, both the node's `vault` and the client's own `tally` keep the count.
    """
    if policy.ledger is None:
        before = [*map(max, tally, vault.get("spent", tally))]
        tally[:] = vault["spent"] = _charged(before, cost, policy)
    else:
        path = Path(policy.ledger).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            spent = _charged(_read(path), cost, policy)
            with atomic_path(path, is_private=True) as scratch:
                scratch.write_text(json.dumps(Privacy(*spent)._asdict()))


def opendp() -> Any:
    try:
        import opendp.prelude as dp
    except ImportError as error:
        raise ImportError(
            "Differential privacy needs OpenDP: install torch-spahm[private]."
        ) from error
    dp.enable_features("contrib")
    return dp


def _gaussian(size: int, scale: float) -> Any:
    """OpenDP's exact discrete sampler, which draws on the system's entropy."""
    dp = opendp()
    vectors = dp.vector_domain(dp.atom_domain(T=float, nan=False), size=size)
    return dp.m.make_gaussian(vectors, dp.l2_distance(T=float), scale, k=_GRID)


def _charged(spent: list[float], cost: Privacy, policy: Policy) -> list[float]:
    after = [before + more for before, more in zip(spent, cost, strict=True)]
    for rule, before, total in zip(Privacy._fields, spent, after, strict=True):
        if total > getattr(policy, rule) * (1 + 1e-12):
            raise policy._refusal(rule, f"This would take {rule} from {before:g} to {total:g}.")
    return after


def _read(path: Path) -> list[float]:
    try:
        return [*map(float, Privacy(**json.loads(path.read_bytes())))] if path.exists() else [0, 0]
    except (ValueError, TypeError) as error:
        raise FormatError(f"{path} is damaged, so the budget that is left is unknown.") from error
