"""The sites' scores on their held-out rows, and the one sum in which the server gets them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from pydantic import NonNegativeInt

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import WIDTH, Moments, from_total, to_summand
from torch_spahm.aggregation import Arrays
from torch_spahm.tables._metrics import COUNTS, Score
from torch_spahm.tables._records import pack, unpack

FINDINGS, ALL_SITES = "table/findings", "all sites"
_METHODS = "local", "fused", "personal"


@dataclass(frozen=True)
class SiteScores:
    """A row's `gain` is its loss alone less its personal loss, or its fused one in a clustering."""

    site: str
    rows: NonNegativeInt
    methods: dict[str, Score] = field(default_factory=dict)
    gain: Moments = field(default_factory=Moments)

    @classmethod
    def pooled(cls, sites: Sequence["SiteScores"]) -> "SiteScores":
        names = dict.fromkeys(name for site in sites for name in site.methods)
        methods = {k: Score.pooled(site.methods.get(k, Score()) for site in sites) for k in names}
        gain = Moments.pooled(site.gain for site in sites)
        return cls(ALL_SITES, sum(site.rows for site in sites), methods, gain)

    @property
    def held_out(self) -> int:
        return self.methods.get("fused", Score()).losses.count


@dataclass(frozen=True)
class Findings:
    """`tally` counts the sites that did better and worse, where `sites` is only a total."""

    notes: list[str]
    sites: list[SiteScores]
    tally: tuple[int, int] | None = None


def tally(sites: Sequence[SiteScores]) -> tuple[int, int]:
    return sum(site.gain.mean > 0 for site in sites), sum(site.gain.mean < 0 for site in sites)


def summand(own: SiteScores) -> Arrays:
    scores = [own.methods.get(name, Score()) for name in _METHODS]
    return {
        "losses": to_summand([*(score.losses for score in scores), own.gain]),
        "hits": torch.tensor([score.counts for score in scores], dtype=torch.float64),
        "counts": torch.tensor([own.rows, *tally([own])]),
    }


def check_scores(shared: Arrays, sums: Arrays) -> None:
    count = len(_METHODS)
    require_shapes(sums, {"losses": (count + 1, WIDTH), "hits": (count, COUNTS), "counts": (3,)})


def add_scores(state: Arrays, total: Arrays) -> Arrays:
    rows, better, worse = total["counts"].long().tolist()
    *losses, gain = from_total(total["losses"])
    scores = zip(_METHODS, map(Score, losses, total["hits"].tolist()), strict=True)
    everyone = SiteScores(ALL_SITES, rows, {k: v for k, v in scores if v.losses.count}, gain)
    notes = unpack(state, FINDINGS, Findings).notes
    return {FINDINGS: pack(Findings(notes, [everyone], (better, worse)))}
