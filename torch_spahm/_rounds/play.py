"""One round: from the server's state and the clients' uploads to its next state."""

import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torch_spahm._arrays import Arrays
from torch_spahm._rounds.aggregator import MATCH, Aggregator, for_stage, is_match
from torch_spahm._rounds.identities import find_predecessors
from torch_spahm._rounds.masks.server import Ask, Masks
from torch_spahm._rounds.program import Program, due_sum
from torch_spahm._rounds.screening import Screening, commonest
from torch_spahm._rounds.stages import Sum
from torch_spahm._rounds.state import ClientId, Match, State, Upload, in_order


@dataclass(frozen=True)
class Rules:
    """How a round treats faults: the strategy's options, or `strict` to raise at the first.

    With `await_newcomers`, a stage waits even for a failed client that is not yet in the result.
    """

    min_replies: int = 1
    max_retries: int = 0
    max_ratio: float = math.inf
    strict: bool = False
    await_newcomers: bool = False


@dataclass(frozen=True)
class RoundInfo:
    """What happened in a round.

    Attributes:
        rejected: Why each upload that was left out could not be used.
        missing: The clients that the stage needs, and still lacks.
        error: What made the aggregation fail, if no client is to blame.
        is_redrawn: Whether a masked sum is to be asked for again, without the missing clients.
    """

    aggregated: bool
    rejected: Mapping[ClientId, str]
    missing: Set[ClientId]
    error: Exception | None = None
    is_redrawn: bool = False


class Masking(NamedTuple):
    """The means to open a masked total. `commit` stores whom it is over, before it is opened."""

    masks: Masks
    ask: Ask
    commit: Callable[[State], object] = lambda state: None


def play(
    aggregator: Aggregator,
    state: State,
    uploads: Mapping[ClientId, Upload],
    rules: Rules,
    failed: Set[ClientId] = frozenset(),
    superseded: Set[ClientId] = frozenset(),
    masking: Masking | None = None,
) -> tuple[State, RoundInfo]:
    """Screen the answers to the aggregator's next stage, and aggregate them. No state is changed.

    A sum over some of the clients would silently stand for all. So, unless the stage may be
    sampled, the uploads wait in the state while the missing clients are asked again.
    A `Sum` that still lacks a client of its earlier totals ends there.

    Args:
        failed: The clients that were asked, and sent nothing that could be read.
        superseded: Names under which no client will answer again, whose uploads are to be dropped.
    """
    stage = aggregator.next_stage(state.arrays)
    assert stage is not None
    earlier = _earlier_match(aggregator, state, stage, uploads.values())
    answers = {c: upload for c, upload in state.pending.items() if c not in superseded}
    due = due_sum(aggregator, state.arrays)
    masks = masking.masks if masking and due else None
    screening = Screening(
        aggregator, state.arrays, earlier, rules.strict, {**answers, **uploads}, masks
    )
    screening.run(rules.max_ratio)
    accepted, rejected = screening.accepted, screening.rejected

    members = state.summed.get(due.subject) if due else None
    needed: Set[ClientId] = frozenset()
    if members is not None:
        needed, accepted = members, screening.keep(members)
    elif (accepted or state.clients) and not aggregator.may_sample(stage):
        newcomers = {*failed, *rejected, *state.awaited} if rules.await_newcomers else set()
        needed = newcomers.union(state.clients).difference(superseded)
    missing = needed - state.absent - accepted.keys()
    failed = {*state.failed, *failed, *rejected}.difference(superseded)
    state = replace(state, server_round=state.server_round + 1, failed=failed)
    if missing and state.attempts < rules.max_retries:
        state = replace(state, attempts=state.attempts + 1, num_retries=state.num_retries + 1)
        state = replace(state, pending=accepted, awaited=missing)
        return state, RoundInfo(False, rejected, missing)
    absent = {*state.absent, *missing} - accepted.keys() if accepted else state.absent
    state = replace(state, pending={}, awaited=frozenset(), attempts=0, absent=absent - superseded)
    if due:
        return _add(aggregator, state, due, screening, rules, missing, masking)

    while len(accepted) >= rules.min_replies:
        try:
            updated = _aggregate(aggregator, state, earlier, accepted, superseded)
        except Exception as error:
            if rules.strict:
                raise
            culprits = screening.find_culprits()
            for client, fault in culprits.items():
                screening.reject(client, fault)
            if not (culprits and accepted):  # no client stands out, so the fault may be ours
                return state, RoundInfo(False, rejected, missing, error)
        else:
            return updated, RoundInfo(True, rejected, missing)
    return state, RoundInfo(False, rejected, missing)


def _add(
    program: Aggregator,
    state: State,
    stage: Sum,
    screening: Screening,
    rules: Rules,
    missing: Set[ClientId],
    masking: Masking | None,
) -> tuple[State, RoundInfo]:
    """Take a total, unless it lacks a client that its masks or an earlier total have."""
    assert isinstance(program, Program)
    accepted, rejected = screening.accepted, screening.rejected
    masked = set(masking.masks.masked if masking else ())
    if accepted and (gone := state.summed.get(stage.subject, set()) - accepted.keys()):
        arrays = program._skip(stage, state.arrays)
        spare = arrays is not state.arrays  # the round is left for a resumed run
        state = replace(state, arrays=arrays, num_retries=state.num_retries + spare)
        return state, RoundInfo(False, rejected, gone)
    if len(accepted) < rules.min_replies:
        return state, RoundInfo(False, rejected, missing)
    if masking and (gone := masked - accepted.keys()):
        masking.masks.dropped[stage.subject] |= gone
        state = replace(state, absent={*state.absent, *gone}, num_retries=state.num_retries + 1)
        return state, RoundInfo(False, rejected, gone, is_redrawn=True)

    state = replace(state, summed={**state.summed, stage.subject: frozenset(accepted)})
    replies = [upload.arrays for client, upload in accepted.items() if client not in masked]
    try:
        if masking and masked:
            masking.commit(replace(state, server_round=state.server_round - 1))
            replies.append(masking.masks.open(accepted, masking.ask))
        arrays = program.aggregate(stage.name, state.arrays, replies).state
    except Exception as error:
        if rules.strict:
            raise
        return state, RoundInfo(False, rejected, missing, error)
    return _moved_on(state, stage.name, arrays, accepted), RoundInfo(True, rejected, missing)


def _moved_on(state: State, stage: str, arrays: Arrays, clients: Collection[ClientId]) -> State:
    state = replace(state, arrays=arrays, num_aggregated=state.num_aggregated + 1)
    return replace(state, clients=frozenset(clients), played={*state.played, stage})


def _earlier_match(
    aggregator: Aggregator, state: State, stage: str, uploads: Collection[Upload]
) -> Match:
    """Find what is remembered of this stage.

    An aggregator may give two sets of atoms one stage's name. That shows when most clients send a
    new width while it still has stages to go through for the first time.
    """
    known = [match for match in reversed(state.matches) if match.stage == stage]
    sent = (upload.arrays.get("atoms") for upload in uploads)
    widths = [atoms.shape[1:] for atoms in sent if atoms is not None and atoms.numel()]
    width = commonest(widths)
    for match in known:
        if (example := match.example) is None or width in (None, example["atoms"].shape[1:]):
            return match
    is_first_pass = state.num_aggregated < aggregator.num_rounds
    is_new = not known or (
        is_first_pass and 2 * sum(w == width for w in widths) > len(state.clients)
    )
    return Match(stage) if is_new else known[0]


def _aggregate(
    aggregator: Aggregator,
    state: State,
    earlier: Match,
    fresh: Mapping[ClientId, Upload],
    superseded: Set[ClientId],
) -> State:
    stage, revises = earlier.stage, aggregator.revises_match(earlier.stage)
    if revises:
        earlier = next(match for match in reversed(state.matches) if match.stage == MATCH)
        fresh = {c: _revised(earlier.uploads.get(c), upload) for c, upload in fresh.items()}
    uploads = {**{c: old for c, old in earlier.uploads.items() if c not in superseded}, **fresh}
    clients = sorted(uploads, key=lambda client: (uploads[client].digest, in_order(client)))
    arrays, matches = state.arrays, state.matches
    if state.clients and state.clients != uploads.keys():
        arrays = aggregator.clients_changed(arrays)
    step = aggregator.aggregate(stage, arrays, [uploads[c].arrays for c in clients])
    arrays = step.state
    if revises:
        matches = tuple(replace(m, uploads=uploads) if m is earlier else m for m in matches)
    elif is_match(stage) and step.assignments is not None:
        matched = {
            client: replace(uploads[client], assignment=assignment.cpu())
            for client, assignment in zip(clients, step.assignments, strict=True)
        }
        arrays, match = _carry_identities(aggregator, arrays, earlier, matched)
        matches = (*(other for other in matches if other is not earlier), match)
    return _moved_on(replace(state, matches=matches), stage, arrays, clients)


def _revised(old: Upload | None, new: Upload) -> Upload:
    """Keep the assignment, with the round of the upload whose rows it numbers."""
    return new if old is None else replace(old, arrays=new.arrays, digest=new.digest)


def _carry_identities(
    aggregator: Aggregator, arrays: Arrays, earlier: Match, uploads: dict[ClientId, Upload]
) -> tuple[Arrays, Match]:
    used = (max(upload.assignment.tolist(), default=-1) + 1 for upload in uploads.values())
    count = max(len(arrays.get(for_stage("atoms", earlier.stage), ())), *used)
    rows = find_predecessors(earlier.uploads.values(), uploads.values(), count)
    predecessors = earlier.atom_ids.new_tensor(rows)
    is_new = predecessors < 0
    ids = earlier.next_id + is_new.cumsum(0) - 1
    ids[~is_new] = earlier.atom_ids[predecessors[~is_new]]
    order = ids.argsort()
    if earlier.stage == MATCH and (ids.diff() < 0).any():
        reordered = aggregator.reorder(arrays, order)
        if reordered is not None:
            arrays, ids = reordered, ids[order]
            new_row = torch.cat([order.argsort(), order.new_tensor([-1])])  # -1 stays -1
            uploads = {c: replace(u, assignment=new_row[u.assignment]) for c, u in uploads.items()}
    return arrays, Match(earlier.stage, uploads, ids, earlier.next_id + int(is_new.sum()))
