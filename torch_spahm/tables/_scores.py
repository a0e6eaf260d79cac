"""The last stage: the sites' losses on their held-out rows, as one sum."""

import torch

from torch_spahm._checks import require_shapes
from torch_spahm._column_moments import WIDTH, from_total, to_summand
from torch_spahm.aggregation import Arrays, Shared, Sum
from torch_spahm.tables._records import pack, unpack
from torch_spahm.tables._report import FINDINGS, Findings, SiteScores, tally
from torch_spahm.tables._site import Site


def _statistics(site: Site, shared: Shared) -> Arrays:
    own = site.scores(shared, site.model(shared))
    site.keep(own)
    return {
        "losses": to_summand([own.local, own.fused, own.gain]),
        "counts": torch.tensor([own.rows, *tally([own])]),
    }


def _finish(state: Arrays, total: Arrays) -> Arrays:
    rows, better, worse = total["counts"].long().tolist()
    everyone = SiteScores("all sites", rows, *from_total(total["losses"]))
    notes = unpack(state, FINDINGS, Findings).notes
    return {FINDINGS: pack(Findings(notes, [everyone], (better, worse)))}


SCORES = Sum(
    "holdout",
    statistics=_statistics,
    check=lambda shared, sums: require_shapes(sums, {"losses": (3, WIDTH), "counts": (3,)}),
    finish=_finish,
)
