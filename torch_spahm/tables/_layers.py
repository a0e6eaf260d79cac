"""The stages that fit a target: rounds of sums for the shared layer, and then each site's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from torch_spahm._checks import require_shapes
from torch_spahm._rounds.stages import Step
from torch_spahm.aggregation import Aggregate, Arrays, Match, Repeat, Shared, Sum
from torch_spahm.errors import InputError
from torch_spahm.gp._layers import rounds
from torch_spahm.gp._layers.own import Effects, Personal
from torch_spahm.gp._layers.rounds import MOST_ROUNDS, Learning
from torch_spahm.gp._layers.shared import LEARNING_ROWS, Rows, SharedGP, built, tensors_of
from torch_spahm.gp._maths.linalg import packed_size
from torch_spahm.tables._encoding import ENCODING, Encoding
from torch_spahm.tables._fused import FusedTable, write_effects
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._scores import add_scores, check_scores, summand
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._site_files import MODEL, write_site
from torch_spahm.tables._supervised import begin

_LATER, _SIZE, _SITE, _DRIFT = "_table/later", "table/size", "site", "drift"


@dataclass(frozen=True)
class Named:
    site: str


def layers(settings: Settings) -> list[Step]:
    def learning(state: Arrays) -> Learning:
        if "shared/mean" in state:
            return Learning.read(state)
        encoding = unpack(state, ENCODING, Encoding)
        return begin(encoding, settings, encoding.rows)

    def learn(state: Arrays, total: Arrays) -> Arrays:
        return rounds.step(learning(state), total).write() | {_LATER: total["later"]}

    def ask_rest(state: Arrays) -> Arrays:
        current = learning(state)
        size = min(len(current.model.features), int(state[_LATER]) // 2)
        return current.write() | {_SIZE: torch.tensor(size)}

    def take_rest(state: Arrays, total: Arrays) -> Arrays:
        model = rounds.with_later_rows(SharedGP.read(state), total["gram"])
        return {**model.write(), **add_scores(state, total)}

    def take_effects(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        named = [(unpack(reply, _SITE, Named).site, reply) for reply in replies]
        names = sorted(name for name, _ in named)
        shown = {
            name: built(Effects, reply)
            for name, reply in sorted(named, key=lambda each: each[0])
            if "weights" in reply and names.count(name) == 1
        }
        return Aggregate({**state, **write_effects(names, shown)})

    shared_layer = Sum(
        "layers",
        request=lambda state: learning(state).write(),
        statistics=_statistics,
        check=_check,
        finish=learn,
        features=lambda shared: len(Learning.read(shared).following),
    )
    rest = Sum(
        "rest",
        request=ask_rest,
        statistics=_rest,
        check=_check_rest,
        finish=take_rest,
        features=lambda shared: int(shared[_SIZE]),
    )
    effects = Match(
        "effects",
        request=lambda state: SharedGP.read(state).write(),
        upload=_own_layers,
        check=_check_effects,
        combine=take_effects,
    )
    return [
        Repeat(
            [shared_layer],
            max(MOST_ROUNDS.values()),
            until=lambda state: "shared/mean" in state and Learning.read(state).is_settled,
        ),
        Repeat([rest], 1, until=lambda state: not state.get(_LATER, 1)),
        effects,
    ]


def _statistics(site: Site, shared: Shared) -> Arrays:
    training, held = site.examples(unpack(shared, ENCODING, Encoding))
    if not len(training.x):
        raise InputError(f"{site.name}: expected rows with a usable target, got none.")
    learned = training.first(LEARNING_ROWS)
    later = torch.tensor(len(training.x) + len(held.x) - len(learned.x))
    return rounds.statistics(Learning.read(shared), learned) | {"later": later}


def _check(shared: Arrays, sums: Arrays) -> None:
    require_shapes(sums, {**rounds.shapes(Learning.read(shared)), "later": ()})


def _rest(site: Site, shared: Shared) -> Arrays:
    """Score the held-out rows, and then add them, and any others that are unread, to the model."""
    state, encoding = Learning.read(shared), unpack(shared, ENCODING, Encoding)
    site.keep(scores := site.score_layers(encoding, state.model))
    shared.memory[_DRIFT] = site.drift
    rows, count = _every_row(site, encoding), min(scores.rows, LEARNING_ROWS)
    later = rows.take(slice(count, None))
    gram = rounds.later_statistics(state, rows.first(count), later, int(shared[_SIZE]))
    return {"gram": gram, **summand(scores)}


def _check_rest(shared: Arrays, sums: Arrays) -> None:
    check_scores(shared, sums)
    outputs, size = len(shared["shared/noise"]), packed_size(int(shared[_SIZE]) + 1)
    require_shapes(sums, {"gram": (outputs, size)})


def _own_layers(site: Site, shared: Shared) -> Arrays:
    """Keep the site's layers in its folder, and send what the policy allows of its effects."""
    model, encoding = SharedGP.read(shared), unpack(shared, ENCODING, Encoding)
    rows = _every_row(site, encoding)
    effects = site.shown_effects(model, rows, True) if encoding.names_differ else None
    if site.out is not None and len(rows.x):
        own = Personal.fit(model, rows)
        write_site(
            site.out, site.name, replace(own, drift=shared.memory.get(_DRIFT, own.drift)), model
        )
        if site.keeps_model:
            FusedTable(encoding, model, [site.name]).save(site.out / MODEL)
    if effects is None and encoding.names_differ:
        shared.changes.append("Withheld this site's effects, which would rest on too few rows.")
    return {_SITE: pack(Named(site.name)), **(tensors_of(effects) if effects else {})}


def _every_row(site: Site, encoding: Encoding) -> Rows:
    pairs = zip(*site.examples(encoding), strict=True)
    return Rows(*(torch.cat([a, b]) for a, b in pairs if a is not None and b is not None))


def _check_effects(state: Arrays, reply: Arrays) -> None:
    unpack(reply, _SITE, Named)
    if "weights" in reply:
        outputs = len(state["shared/noise"])
        require_shapes(reply, {"weights": (outputs, 2), "noise": (outputs,), "doubt": (outputs,)})
        if (reply["noise"] <= 0).any() or (reply["doubt"] < 0).any():
            raise InputError("expected variances above 0")
