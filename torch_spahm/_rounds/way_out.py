"""The one way by which anything leaves a site: past its policy, noised, masked and recorded."""

import hashlib
import math
from typing import Any

from torch_spahm._arrays import Arrays, as_numpy
from torch_spahm._columns import NAMES, read_names
from torch_spahm._rounds import record
from torch_spahm._rounds.client import Client, Shared
from torch_spahm._rounds.masks.roster import (
    CARD,
    DEAL,
    GREET,
    ROSTER,
    SALT,
    SHARES,
    Notes,
)
from torch_spahm._rounds.masks.site import Member, Vault, introduce
from torch_spahm._rounds.noise import Privacy, is_retry, noised, spend
from torch_spahm._rounds.site import Site, as_arrays
from torch_spahm._rounds.stages import Sum


def answer(client: Any, stage: str, shared: Shared, vault: Vault) -> tuple[Arrays, Notes]:
    """Return a site's reply, given its `Client`, or the arrays or atoms that it has ready."""
    shared.policy = getattr(client, "policy", None) or shared.policy
    with record.refusals(stage, shared):
        member = Member(vault, shared.config[ROSTER]) if ROSTER in shared.config else None
        if member and SALT in shared.config:
            shared.salt = member.read_salt(shared.config[SALT])
        known = client._find(stage, shared)[0] if isinstance(client, Site) else None
        if isinstance(known, Sum):
            _admit(known, shared, member, vault)
        sensitivity = known.sensitivity if isinstance(known, Sum) else None
        if shared.policy.epsilon is not None:
            vault["has_budget"] = True
            _require_guarantee(sensitivity, stage, shared, member, vault)

        sent = as_arrays(
            client.reply(stage, shared) if isinstance(client, Client) else client, stage
        )
        shared.policy._require_offered(read_names(sent))
        among = len(member.roster.cards) if member else 1
        request = _digest(stage, shared) if among > 1 or sensitivity is not None else b""
        if sensitivity is not None:
            cost = Privacy.read(shared)
            is_free = is_retry(vault, member.roster if member else None, request)
            if shared.policy.epsilon is not None and not is_free:
                spend(cost, shared.policy, vault, client._spent)
            if member:
                vault["unopened"] = [request, member.roster.write()]
            honest = math.ceil(shared.policy.honest_share * among - 1e-9)
            sent = noised(sent, sensitivity, cost, max(honest, 1))
            shared.changes.append(f"Added noise for ε = {cost.epsilon:g} and δ = {cost.delta:g}.")
        arrays, notes = sent, greet(client, shared, vault) if GREET in shared.config else {}
        if member and among > 1:
            sums = {name: value for name, value in sent.items() if name != NAMES}
            subject = known.subject if isinstance(known, Sum) else member.roster.subject
            masked, notes = member.mask(sums, subject, request)
            arrays = {**sent, **masked}
    record.add(stage, shared, sent, among, notes)
    return arrays, notes


def greet(client: Any, shared: Shared, vault: Vault) -> Notes:
    """Return the site's card."""
    shared.policy = getattr(client, "policy", None) or shared.policy
    rows = client._count_rows(shared) if isinstance(client, Site) else None
    if shared.policy.epsilon is not None:  # even its number of rows would be outside the budget
        rows, vault["has_budget"] = None, True
    return {CARD: introduce(vault, shared.policy, rows)}


def assist(query: str, notes: Notes, vault: Vault) -> Notes:
    """Answer a query about a roster, which takes no rows."""
    member = Member(vault, notes[ROSTER])
    return {SALT: member.deal()} if query == DEAL else member.open(notes[SHARES])


def _admit(stage: Sum, shared: Shared, member: Member | None, vault: Vault) -> None:
    """Refuse a total that would have too few rows behind it, before any is read."""
    policy, features = shared.policy, stage.features(shared) if stage.features else 0
    if member is None:
        if policy.masks:
            raise policy._refusal("masks", "The server asked for sums without masks.")
        return
    is_unmasked = policy.masks and sum(card.rows != 0 for card in member.roster.cards) == 1
    if (rows := member.roster.rows) is None:
        if is_unmasked and stage.sensitivity is None:
            raise policy._refusal("masks", "This site is alone, and was not given its num_rows.")
        return
    if rows < policy.min_rows:
        raise policy._refusal("min_rows", f"The total would be over {rows} row(s).")
    if features > (most := rows * policy.max_features_per_row):
        problem = f"The total would have {features} features for {rows} rows."
        raise policy._refusal("max_features_per_row", problem)
    shared.least_share = features / most
    if is_unmasked:
        # Each feature is one more equation in this site's own targets.
        vault["equations"] = vault.get("equations", 0) + features
        if vault["equations"] >= rows:
            problem = f"This site is alone, and its sums would determine its {rows} rows."
            raise policy._refusal("masks", problem)


def _require_guarantee(
    sensitivity: float | None, stage: str, shared: Shared, member: Member | None, vault: Vault
) -> None:
    """Under a budget, refuse all but a noised sum whose cost will be remembered."""
    policy, roster = shared.policy, member.roster if member else None
    if sensitivity is None:
        raise policy._refusal("epsilon", f"The stage {stage!r} has no guarantee of privacy.")
    if roster and not roster.is_complete:  # else sites that collude could cut the honest ones apart
        raise policy._refusal("epsilon", "The server asked for masks with too few of the sites.")
    if policy.ledger is None and vault.get("is_deployed"):
        raise policy._refusal("ledger", "A node forgets what it has spent when a run ends.")


def _digest(stage: str, shared: Shared) -> bytes:
    digest = hashlib.sha256(stage.encode())
    for name in sorted(name for name in shared if not name.startswith("assignment")):
        values = as_numpy(shared[name], name)
        digest.update(f"{name} {values.shape}".encode())
        digest.update(values.reshape(-1).data)
    return digest.digest()
