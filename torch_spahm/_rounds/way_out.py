"""The one way by which anything leaves a site: past its policy, masked, and onto its record."""

import hashlib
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

        sent = as_arrays(
            client.reply(stage, shared) if isinstance(client, Client) else client, stage
        )
        shared.policy._require_offered(read_names(sent))
        arrays, notes = sent, greet(client, shared, vault) if GREET in shared.config else {}
        among = len(member.roster.cards) if member else 1
        if member and among > 1:
            sums = {name: value for name, value in sent.items() if name != NAMES}
            subject = known.subject if isinstance(known, Sum) else member.roster.subject
            masked, notes = member.mask(sums, subject, _digest(stage, shared))
            arrays = {**sent, **masked}
    record.add(stage, shared, sent, among, notes)
    return arrays, notes


def greet(client: Any, shared: Shared, vault: Vault) -> Notes:
    """Return the site's card."""
    shared.policy = getattr(client, "policy", None) or shared.policy
    rows = client._count_rows(shared) if isinstance(client, Site) else None
    return {CARD: introduce(vault, shared.policy, rows or 0)}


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
    if not all(card.rows for card in member.roster.cards):
        return  # some site cannot count its rows
    if (rows := member.roster.rows) < policy.min_rows:
        raise policy._refusal("min_rows", f"The total would be over {rows} row(s).")
    if features > (most := rows * policy.max_features_per_row):
        problem = f"The total would have {features} features for {rows} rows."
        raise policy._refusal("max_features_per_row", problem)
    shared.least_share = features / most
    if len(member.roster.cards) == 1 and policy.masks:
        # Each feature is one more equation in this site's own targets.
        vault["equations"] = vault.get("equations", 0) + features
        if vault["equations"] >= rows:
            problem = f"This site is alone, and its sums would determine its {rows} rows."
            raise policy._refusal("masks", problem)


def _digest(stage: str, shared: Shared) -> bytes:
    digest = hashlib.sha256(stage.encode())
    for name in sorted(name for name in shared if not name.startswith("assignment")):
        values = as_numpy(shared[name], name)
        digest.update(f"{name} {values.shape}".encode() + values.tobytes())
    return digest.digest()
