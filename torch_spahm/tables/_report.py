"""How each site did alone and fused, and whether federating helped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt

from torch_spahm._arrays import as_tensors
from torch_spahm._column_moments import Moments
from torch_spahm.plots import Figure
from torch_spahm.plots._sites import plot_sites
from torch_spahm.tables._fused import FusedTable
from torch_spahm.tables._records import unpack
from torch_spahm.tables._tasks import task_of

FINDINGS = "table/findings"


@dataclass(frozen=True)
class SiteScores:
    """The losses of a site's held-out rows. A row's `gain` is its local less its fused loss."""

    site: str
    rows: NonNegativeInt
    local: Moments
    fused: Moments
    gain: Moments


@dataclass(frozen=True)
class Findings:
    """`tally` counts the sites that did better and worse fused, where `sites` is only a total."""

    notes: list[str]
    sites: list[SiteScores]
    tally: tuple[int, int] | None = None


def tally(sites: Sequence[SiteScores]) -> tuple[int, int]:
    return sum(site.gain.mean > 0 for site in sites), sum(site.gain.mean < 0 for site in sites)


class Report:
    """The fused model and its scores on the held-out rows. Get one from `fit` or `from_arrays`.

    Attributes:
        model: The `FusedTable`.
        metric: ``"rmse"``, ``"accuracy"`` or ``"log_likelihood"``.
        scores: Each method's score on all the held-out rows. ``"local"`` is each site's own model
            on its own rows, and is absent unless every scored site has one.
        sites: A row a site: its ``rows`` in training, those ``held_out``, and each method's score.
        notes: What was dropped or filled.
        verdict: Whether federating helped, in a sentence or two.
        records: After `fit`, each site's list of all that it sent, by its name.
    """

    def __init__(
        self,
        model: FusedTable,
        findings: Findings,
        controls: Mapping[str, Sequence[Moments]] | None = None,
        records: Mapping[str, str] | None = None,
    ) -> None:
        self.records = dict(records or {})
        task, sites = task_of(model._encoding), findings.sites
        self.model, self.metric, self.notes = model, task.metric, findings.notes
        losses = {"local": [s.local for s in sites], "fused": [s.fused for s in sites]}
        losses |= {method: list(own) for method, own in (controls or {}).items()}
        held_out = [site.fused.count for site in sites]
        self.sites = pd.DataFrame(
            {"rows": [site.rows for site in sites], "held_out": held_out}
            | {
                m: [task.score(e.mean) if e.count else np.nan for e in own]
                for m, own in losses.items()
            },
            index=pd.Index([site.site for site in sites], name="site"),
        )
        totals = {method: Moments.pooled(own) for method, own in losses.items()}
        self.scores: dict[str, float] = {
            m: task.score(total.mean)
            for m, total in totals.items()
            if total.count == sum(held_out) > 0
        }
        gain = Moments.pooled(site.gain for site in sites)
        self.verdict = _verdict(gain, *(findings.tally or tally(sites)), sum(held_out))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Report":
        """Read a `TableAggregator`'s result. It has one row, for all the sites together.

        It has no pooled model, as nobody has all the rows.
        """
        model = FusedTable.from_arrays(arrays)
        return cls(model, unpack(as_tensors(arrays), FINDINGS, Findings))

    def plot(self) -> Figure:
        """Draw each site's score alone, fused and pooled."""
        shown = self.sites[self.sites["held_out"] > 0]
        methods = [method for method in ("local", "fused", "pooled") if method in shown]
        return plot_sites(
            list(shown.index),
            {method: shown[method].to_numpy() for method in methods},
            self.scores,
            self.heading,
            self.verdict.partition(". ")[0].removesuffix("."),
        )

    @property
    def heading(self) -> str:
        """The metric, in words."""
        return {
            "rmse": f"RMSE of {self.model.target} on held-out rows (lower is better)",
            "accuracy": f"Accuracy of {self.model.target} on held-out rows (higher is better)",
            "log_likelihood": "Log likelihood of a held-out row, standardised (higher is better)",
        }[self.metric]

    def __str__(self) -> str:
        table = self.sites.to_string(float_format="{:.4g}".format, na_rep="")
        return "\n".join([*self.notes, self.heading, table, self.verdict])


def _verdict(total: Moments, better: int, worse: int, held_out: int) -> str:
    """Judge the paired losses. A difference counts if it is over twice its standard error."""
    if not held_out:
        return "No rows were held out, so there are no scores."
    if not total.count:
        return "The held-out sites have no model of their own to compare with."
    tally = f"The fused model scored better at {better} site(s) and worse at {worse}."
    if (total.count - 1) * total.mean**2 <= 4 * total.variance:
        return f"Federating did not clearly help: the difference is within chance. {tally}"
    if total.mean > 0:
        return f"Federating helped. {tally}"
    return f"Federating did not help: the sites did better alone. {tally}"
