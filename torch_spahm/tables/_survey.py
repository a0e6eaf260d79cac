"""The two stages that settle the encoding: sites name their columns, and then add them up."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import WIDTH, Moments, from_total, to_summand
from torch_spahm.aggregation import Aggregate, Arrays, Match, Sum
from torch_spahm.datasets._cells import name_key
from torch_spahm.datasets._names import require, resolve
from torch_spahm.errors import InputError
from torch_spahm.tables._agreement import Listing, Shown, Whole, agree
from torch_spahm.tables._columns import label_key
from torch_spahm.tables._encoding import ENCODING
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._report import FINDINGS, Findings
from torch_spahm.tables._settings import Settings
from torch_spahm.tables._site import Site
from torch_spahm.tables._summary import MIN_ROWS, MOST_LEVELS, Summary

_LISTING, _LISTINGS, _SURVEY = "columns", "_table/listings", "table/survey"
_BLANK = Summary(0, 0, Moments(), Moments(), Moments(), True, {})


@dataclass(frozen=True)
class Listings:
    sites: list[Listing]


@dataclass(frozen=True)
class Survey:
    """The columns to add up, the target's last if there is one, each with the labels to count."""

    names: list[str]
    levels: list[list[str]]


def list_columns(settings: Settings) -> Match:
    def check(state: Arrays, reply: Arrays) -> None:
        if (unpack(reply, _LISTING, Listing).target is None) != (settings.target is None):
            raise InputError("expected the target's labels if there is a target, and else none")

    def combine(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        sites = sorted((unpack(r, _LISTING, Listing) for r in replies), key=lambda s: s.site)
        return Aggregate({_LISTINGS: pack(Listings(sites))})

    return Match(_LISTING, upload=_list, check=check, combine=combine)


def _list(site: Site, shared: Arrays) -> Arrays:
    columns, target = site.summaries
    shown = {name: _show(summary) for name, summary in columns.items()}
    # Even a rare class needs its name. Any other rare value could point to one row.
    is_class = target and target.is_whole and target.distinct <= MOST_LEVELS
    listed = _show(target, 1 if is_class else MIN_ROWS) if target else None
    return {_LISTING: pack(Listing(site.name, shown, listed))}


def _show(own: Summary, least: int = MIN_ROWS) -> Shown:
    levels = [label for label, count in own.levels.items() if count >= least][:MOST_LEVELS]
    size = math.hypot(own.numbers.mean, own.numbers.variance**0.5)
    is_sized = own.numbers.count >= MIN_ROWS and own.numbers.varies
    return Shown(own.filled > 0, sorted(levels), float(f"{size:.2g}") * is_sized)


def add_columns(settings: Settings) -> Sum:
    def request(state: Arrays) -> Arrays:
        return {_SURVEY: pack(_survey(unpack(state, _LISTINGS, Listings).sites, settings))}

    def finish(state: Arrays, total: Arrays) -> Arrays:
        survey = unpack(request(state), _SURVEY, Survey)
        columns = _read(survey, total)
        target = columns.pop() if settings.target else None
        rows, unlabelled = total["rows"].long().tolist()
        whole = Whole(rows, unlabelled, dict(zip(survey.names, columns, strict=True)), target)
        encoding, notes = agree(unpack(state, _LISTINGS, Listings).sites, whole, settings)
        return {ENCODING: pack(encoding), FINDINGS: pack(Findings(notes, []))}

    return Sum("moments", request=request, statistics=_statistics, check=_check, finish=finish)


def _survey(sites: Sequence[Listing], settings: Settings) -> Survey:
    names: list[str] = []
    for site in sites:
        known = resolve(names, site.columns).values()
        names += [name for name in site.columns if name not in known]
    for wanted in settings.features or ():
        require(wanted, names, "The data")
    names.sort(key=lambda name: (name_key(name), name))
    held = [site.among(names) for site in sites]
    levels = [_spellings(own[name] for own in held if name in own) for name in names]
    if settings.target:
        levels.append(_spellings(site.target for site in sites if site.target))
    return Survey(names, levels)


def _spellings(shown: Iterable[Shown]) -> list[str]:
    """Return each label once, as most sites spell it."""
    counts = Counter(label for own in shown for label in own.levels)
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        usual.setdefault(label_key(label), label)
    return [*usual.values()]


def _statistics(site: Site, shared: Arrays) -> Arrays:
    survey, (columns, target) = unpack(shared, _SURVEY, Survey), site.summaries
    own = resolve(survey.names, columns)
    asked = [columns[own[name]] if name in own else _BLANK for name in survey.names]
    asked += [target] if target else []
    counts = []
    for summary, levels in zip(asked, survey.levels, strict=True):
        by_key: Counter[str] = Counter()
        for label, count in summary.levels.items() if levels else ():
            by_key[label_key(label)] += count
        counts += [by_key[label_key(label)] for label in levels]
    return {
        "rows": torch.tensor([site.num_training, site.unlabelled]),
        "cells": torch.tensor([(s.filled, s.distinct, not s.is_whole) for s in asked]).view(-1, 3),
        "moments": to_summand([each for s in asked for each in (s.numbers, s.logs, s.days)]),
        "levels": torch.tensor(counts, dtype=torch.int64),
    }


def _check(shared: Arrays, sums: Arrays) -> None:
    levels = unpack(shared, _SURVEY, Survey).levels
    counts = {"rows": (2,), "cells": (len(levels), 3), "levels": (sum(map(len, levels)),)}
    require_shapes(sums, {**counts, "moments": (3 * len(levels), WIDTH)})
    if any((sums[name] < 0).any() for name in counts):
        raise InputError("expected counts of at least 0")


def _read(survey: Survey, total: Arrays) -> list[Summary]:
    moments, counts = iter(from_total(total["moments"])), iter(total["levels"].long().tolist())
    found = []
    for levels, (filled, distinct, fractional) in zip(
        survey.levels, total["cells"].long().tolist(), strict=True
    ):
        common = Counter({label: next(counts) for label in levels}).most_common(MOST_LEVELS)
        three = next(moments), next(moments), next(moments)
        found.append(Summary(filled, distinct, *three, not fractional, dict(common)))
    return found
