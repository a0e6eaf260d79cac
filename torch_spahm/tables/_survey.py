"""The stages that settle the encoding.

Sites name their columns and their common labels, and then add the columns up. A label that is rare
at each site is counted by its fingerprint, and named in a third stage if it proves common overall.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import WIDTH, Moments, from_total, to_summand
from torch_spahm._rounds.stages import Step
from torch_spahm._rounds.tally import SHAPE, fingerprint, read_tally, tally
from torch_spahm.aggregation import Aggregate, Arrays, Match, Repeat, Shared, Sum
from torch_spahm.datasets._cells import name_key
from torch_spahm.datasets._names import require, resolve
from torch_spahm.errors import InputError
from torch_spahm.tables._agreement import MOST_CLASSES, Listing, Whole, agree
from torch_spahm.tables._columns import label_key
from torch_spahm.tables._encoding import ENCODING
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._scores import FINDINGS, Findings
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._summary import (
    BLANK,
    CYCLES,
    MOST_LEVELS,
    Own,
    Shown,
    Summary,
    least_for_logs,
)

_LISTING, _SURVEY, _WANTED, _LABELS = "columns", "table/survey", "table/wanted", "labels"
_LISTINGS, _TOTALS = "_table/listings", "_table/totals"
_CELLS = 3 + len(CYCLES)


@dataclass(frozen=True)
class Listings:
    sites: list[Listing]

    @property
    def min_rows(self) -> int:
        return max(site.min_rows for site in self.sites)


@dataclass(frozen=True)
class Asked:
    """What to add up of one column. Moments are asked for only where enough people have values."""

    levels: list[str]
    numbers: bool
    logs: bool
    days: bool
    is_tallied: bool


@dataclass(frozen=True)
class Survey:
    """The inputs' names, and what is asked of each of them and then of any target."""

    names: list[str]
    columns: list[Asked]

    def at(self, site: Site) -> list[Own]:
        columns, target = site.summaries
        own = resolve(self.names, columns)
        found = [columns[own[name]] if name in own else BLANK for name in self.names]
        return [*found, target] if target else found


@dataclass(frozen=True)
class Totals:
    """`unnamed` has, for each column, the rows by fingerprint of common labels that none named."""

    rows: tuple[int, int]
    columns: list[Summary]
    unnamed: list[dict[int, int]]


@dataclass(frozen=True)
class Labels:
    """For each column, labels by their fingerprints. In a request they are blank."""

    columns: list[dict[int, str]]


def survey(settings: Settings) -> list[Step]:
    def check(state: Arrays, reply: Arrays) -> None:
        if (unpack(reply, _LISTING, Listing).target is None) != (settings.target is None):
            raise InputError("expected the target's labels if there is a target, and else none")

    def combine(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        sites = sorted((unpack(r, _LISTING, Listing) for r in replies), key=lambda s: s.site)
        counts, seen = Counter(own.site for own in sites), Counter[str]()
        for at, own in enumerate(sites):
            if counts[own.site] > 1:
                seen[own.site] += 1
                sites[at] = replace(own, site=f"{own.site} ({seen[own.site]})", has_twin=True)
        return Aggregate({_LISTINGS: pack(Listings(sites))})

    def request(state: Arrays) -> Arrays:
        return {_SURVEY: pack(_plan(unpack(state, _LISTINGS, Listings), settings))}

    def conclude(state: Arrays, totals: Totals) -> Arrays:
        names, columns = unpack(request(state), _SURVEY, Survey).names, totals.columns
        target = columns[-1] if settings.target else None
        whole = Whole(*totals.rows, dict(zip(names, columns, strict=False)), target)
        encoding, notes = agree(unpack(state, _LISTINGS, Listings).sites, whole, settings)
        return {ENCODING: pack(encoding), FINDINGS: pack(Findings(notes, []))}

    def finish(state: Arrays, total: Arrays) -> Arrays:
        least = unpack(state, _LISTINGS, Listings).min_rows
        totals = _read(unpack(request(state), _SURVEY, Survey), total, least)
        return {_TOTALS: pack(totals)} if any(totals.unnamed) else conclude(state, totals)

    def ask_names(state: Arrays) -> Arrays:
        wanted = [dict.fromkeys(own, "") for own in unpack(state, _TOTALS, Totals).unnamed]
        return {**request(state), _WANTED: pack(Labels(wanted))}

    def take_names(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        sent = [unpack(reply, _LABELS, Labels) for reply in replies]
        return Aggregate(conclude(state, _named(unpack(state, _TOTALS, Totals), sent)))

    naming = Match(
        _LABELS,
        request=ask_names,
        upload=_name,
        check=lambda state, reply: unpack(reply, _LABELS, Labels),
        combine=take_names,
    )
    return [
        Match(_LISTING, upload=_list, check=check, combine=combine),
        Sum("moments", request=request, statistics=_add, check=_check, finish=finish, salted=True),
        Repeat([naming], 1, until=lambda state: _TOTALS not in state),
    ]


def _list(site: Site, shared: Shared) -> Arrays:
    (columns, target), least = site.summaries, shared.policy.min_rows
    shown = {name: own.shown(least) for name, own in columns.items()}
    if hidden := [name for name, own in columns.items() if own.has_rare_text(least)]:
        shared.changes.append(f"Withheld the rare labels of {', '.join(map(repr, hidden))}.")
    listing = Listing(site.name, shown, target.shown(least) if target else None, least)
    return {_LISTING: pack(listing)}


def _plan(listings: Listings, settings: Settings) -> Survey:
    names: list[str] = []
    for site in listings.sites:
        known = resolve(names, site.columns).values()
        names += [name for name in site.columns if name not in known]
    for wanted in settings.features or ():
        require(wanted, names, "The data")
    names.sort(key=lambda name: (name_key(name), name))

    def ask(shown: Sequence[Shown], is_target: bool = False) -> Asked:
        numbers = (count := sum(own.numbers for own in shown)) >= listings.min_rows
        logs = count >= least_for_logs(listings.min_rows) and all(own.is_positive for own in shown)
        days = sum(own.days for own in shown) >= listings.min_rows
        is_tallied = is_target or any(own.has_text for own in shown)
        levels = _spellings(label for own in shown for label in own.levels)
        return Asked(levels, numbers, logs, days, is_tallied)

    held = [site.among(names) for site in listings.sites]
    columns = [ask([own[name] for own in held if name in own]) for name in names]
    if settings.target:
        columns.append(ask([site.target for site in listings.sites if site.target], True))
    return Survey(names, columns)


def _spellings(labels: Iterable[str]) -> list[str]:
    """Return each label once, as most sites spell it."""
    counts, usual = Counter(labels), dict[str, str]()
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(label_key(label), label)
    return [*usual.values()]


def _add(site: Site, shared: Shared) -> Arrays:
    plan = unpack(shared, _SURVEY, Survey)
    shared.memory["salt"] = torch.tensor([*shared.salt], dtype=torch.uint8)
    cells, moments, levels, tallies = [], [], [], [torch.zeros(0, *SHAPE, dtype=torch.int64)]
    for own, asked in zip(plan.at(site), plan.columns, strict=True):
        whole = own.summary
        cycles = (period in whole.cycles for period in CYCLES)
        cells.append((whole.filled, whole.distinct, not whole.is_whole, *cycles))
        moments += [
            whole.numbers if asked.numbers else Moments(whole.numbers.count),
            whole.logs if asked.logs else Moments(),
            whole.days if asked.days else Moments(whole.days.count),
        ]
        counts = own.by_key() if asked.levels or asked.is_tallied else {}
        levels += [counts.pop(label_key(label), (0, 0))[1] for label in asked.levels]
        if asked.is_tallied:
            rare = {
                fingerprint(key, shared.salt): (min(people, shared.policy.min_rows), rows)
                for key, (people, rows) in counts.items()
                if whole.distinct <= MOST_LEVELS
            }
            tallies.append(tally(rare)[None])
    return {
        "rows": torch.tensor([site.num_training, site.unlabelled]),
        "cells": torch.tensor(cells).view(-1, _CELLS),
        "moments": to_summand(moments),
        "levels": torch.tensor(levels, dtype=torch.int64),
        "tallies": torch.cat(tallies),
    }


def _check(shared: Arrays, sums: Arrays) -> None:
    asked = unpack(shared, _SURVEY, Survey).columns
    counts = {
        "rows": (2,),
        "cells": (len(asked), _CELLS),
        "levels": (sum(len(each.levels) for each in asked),),
        "tallies": (sum(each.is_tallied for each in asked), *SHAPE),
    }
    require_shapes(sums, {**counts, "moments": (3 * len(asked), WIDTH)})
    if any((sums[name] < 0).any() for name in counts):
        raise InputError("expected counts of at least 0")


def _read(plan: Survey, total: Arrays, least: int) -> Totals:
    moments, counts = iter(from_total(total["moments"])), iter(total["levels"].long().tolist())
    tallies, columns, unnamed = iter(total["tallies"]), [], []
    for asked, cells in zip(plan.columns, total["cells"].long().tolist(), strict=True):
        filled, distinct, fractional, *shows = cells
        levels, cycles = {k: next(counts) for k in asked.levels}, (*compress(CYCLES, shows),)
        three = next(moments), next(moments), next(moments)
        found = read_tally(next(tallies)) if asked.is_tallied else {}
        is_counted = sum(levels.values()) + sum(rows for _, rows in found.values()) == filled
        distinct = len(levels) + len(found) if is_counted else distinct
        summary = Summary(
            filled, distinct, *three, not fractional, _commonest(levels), is_counted, cycles
        )
        may_be_labels = 2 * three[0].count < filled or (is_counted and distinct <= MOST_CLASSES)
        common = {mark: rows for mark, (people, rows) in found.items() if people >= least}
        columns.append(summary)
        unnamed.append(common if may_be_labels else {})
    rows, unlabelled = total["rows"].long().tolist()
    return Totals((rows, unlabelled), columns, unnamed)


def _name(site: Site, shared: Shared) -> Arrays:
    salt, found = bytes(shared.memory.get("salt", torch.zeros(0)).tolist()), []
    wanted = unpack(shared, _WANTED, Labels).columns
    for own, marks in zip(unpack(shared, _SURVEY, Survey).at(site), wanted, strict=True):
        labels = own.summary.levels if marks and own.summary.distinct <= MOST_LEVELS else ()
        by_mark = {fingerprint(label_key(label), salt): label for label in labels}
        found.append({mark: by_mark[mark] for mark in marks if mark in by_mark})
    return {_LABELS: pack(Labels(found))}


def _named(totals: Totals, sent: Sequence[Labels]) -> Totals:
    columns = []
    for at, (summary, rows) in enumerate(zip(totals.columns, totals.unnamed, strict=True)):
        levels = dict(summary.levels)
        for mark, count in rows.items():
            spelt = _spellings(own.columns[at][mark] for own in sent if mark in own.columns[at])
            levels |= dict.fromkeys(spelt[:1], count)
        columns.append(replace(summary, levels=_commonest(levels)))
    return replace(totals, columns=columns)


def _commonest(levels: dict[str, int]) -> dict[str, int]:
    return dict(sorted(levels.items(), key=lambda each: (-each[1], each[0]))[:MOST_LEVELS])
