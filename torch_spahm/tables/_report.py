"""How each site did alone and federated, whether that helped, and which inputs matter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import stdtrit

from torch_spahm._arrays import as_tensors
from torch_spahm._column_moments import Moments
from torch_spahm._storage import PathLike
from torch_spahm.gp._layers.own import Personal
from torch_spahm.gp._layers.shared import SharedGP
from torch_spahm.plots import Figure
from torch_spahm.plots._inputs import Curve, plot_inputs
from torch_spahm.plots._sites import plot_sites
from torch_spahm.tables._agreement import listed
from torch_spahm.tables._fused import FusedTable
from torch_spahm.tables._influence import influence
from torch_spahm.tables._metrics import METRICS, metric
from torch_spahm.tables._records import unpack
from torch_spahm.tables._scores import ALL_SITES, FINDINGS, Findings, SiteScores, tally
from torch_spahm.tables._site_files import MODEL, write_site

_ORDER = "local", "fused", "personal", "pooled", "linear", "trees"
_MOST_INPUTS = 20  # that are printed


class Report:
    """The model and its scores on the held-out rows. Get one from `fit` or `from_arrays`.

    Attributes:
        model: The `FusedTable` that may be shared: it has the sites' effects, and no rows.
        personal: After `fit`, that model with each site's own correction, which holds its rows.
        metric: ``"rmse"``, ``"log_loss"`` or ``"log_likelihood"``.
        scores: Each method's `metric` on all the held-out rows. ``"local"`` is absent unless every
            scored site has a model of its own.
        metrics: A row a method, with the intervals' ``coverage`` too; or the ``auc`` within sites,
            the ``calibration_error`` and the ``accuracy``.
        sites: A row a site: its ``rows`` in training, those ``held_out``, each method's score, its
            ``gain`` over staying alone, and the ``margin`` of that gain's 95% interval.
        gain: That gain and margin over all the sites.
        notes: What was dropped, filled or left out.
        verdict: Whether federating helped, in a sentence or two.
        records: After `fit`, each site's list of all that it sent, by its name.
    """

    def __init__(
        self,
        model: FusedTable,
        findings: Findings,
        personal: Mapping[str, Personal] | None = None,
        records: Mapping[str, str] | None = None,
    ) -> None:
        self.model, self.personal, self.records = model, copy(model), dict(records or {})
        self.personal._personal = dict(personal or {})
        self.metric, self.notes = METRICS[model.task], list(findings.notes)
        if hidden := [site for site in model.sites if site not in model._effects]:
            is_named = model._encoding.names_differ
            why = "have too few rows or groups" if is_named else "cannot be told apart"
            self.notes.append(
                f"The shared model takes {listed(hidden)} for new sites, as they {why} for it to "
                "hold their effects. Their own files have them."
            )
        total = SiteScores.pooled(findings.sites)
        methods = [name for name in _ORDER if name in total.methods or name in _ORDER[:2]]
        self.sites = pd.DataFrame(
            [self._row(site, methods) for site in findings.sites],
            index=pd.Index([site.site for site in findings.sites], name="site"),
        )
        found = {
            name: total.methods[name].metrics(model._encoding)
            for name in methods
            if name in total.methods and total.methods[name].losses.count == total.held_out > 0
        }
        self.metrics = pd.DataFrame.from_dict(found, "index").rename_axis("method")
        self.scores: dict[str, float] = {name: own[self.metric] for name, own in found.items()}
        self._overall = self._row(total, methods) | dict.fromkeys({*methods} - {*found}, math.nan)
        self.gain = self._overall["gain"], self._overall["margin"]
        better, worse = findings.tally or tally(findings.sites)
        self.verdict = _verdict(total.gain, better, worse, total.held_out)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Report":
        """Read a `TableAggregator`'s result. It has one row, for all the sites together.

        It has no pooled model, as nobody has all the rows.
        """
        model, found = (
            FusedTable.from_arrays(arrays),
            unpack(as_tensors(arrays), FINDINGS, Findings),
        )
        if model.lost:
            found.notes.append(
                f"Lost {listed(model.lost)}, which failed or stopped answering, and is left out "
                "of every round from then on. The server's log says when, and the site's own why."
            )
        if model.skipped:
            found.notes.append(f"Cut short or skipped the stages {listed(model.skipped)}.")
        sites = found.sites or [SiteScores(ALL_SITES, model._encoding.rows)]
        return cls(model, Findings(found.notes, sites, found.tally))

    def save(self, folder: PathLike) -> None:
        """Write ``model.safetensors``, and under ``sites`` the file that each site is to keep."""
        self.model.save((folder := Path(folder).expanduser()) / MODEL)
        for site, own in self.personal._personal.items():
            write_site(folder, site, own, self.model.model)

    @property
    def inputs(self) -> pd.DataFrame:
        """What a change in each input does to the shared prediction, with the others held.

        The ``effect``, from ``lower`` to ``upper``, is in the target's units, or an odds ratio.
        ``importance`` is the standard deviation that the input alone gives the prediction, or the
        log odds. A clustering has no rows here.
        """
        return self._influence[0]

    def plot(self) -> Figure:
        """Draw each site's scores and its gain."""
        shown = self._table[self._table["held_out"] > 0]
        scores = {str(name): own.to_numpy() for name, own in shown.items()}
        return plot_sites([*shown.index], scores, self.heading, self.verdict.partition(". ")[0])

    def plot_inputs(self) -> Figure:
        """Draw how the strongest inputs change the prediction."""
        return plot_inputs(self._influence[1], self._effect, self.model.task == "classification")

    @property
    def heading(self) -> str:
        """The metric, in words."""
        return {
            "rmse": f"RMSE of {self.model.target} on held-out rows (lower is better)",
            "log_loss": f"Log loss of {self.model.target} on held-out rows (lower is better)",
            "log_likelihood": "Log likelihood of a held-out row, standardised (higher is better)",
        }[self.metric]

    def __str__(self) -> str:
        parts = [f"{title}\n{own.to_string(index=False)}\n" for title, own in self._tables()]
        return "\n".join([*self.notes, "", *parts, self.verdict]).strip()

    def _tables(self) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield each table's title, and its cells as text."""
        if len(self.inputs):
            inputs = self.inputs.head(_MOST_INPUTS)
            cells = inputs.iloc[:, 2:].map(lambda value: f"{float(f'{value:.3g}'):,.12g}")
            title = f"{self._effect}, with 95% intervals, for the strongest inputs"
            yield title, pd.concat([inputs.iloc[:, :2], cells], axis=1)
        if not self.scores:
            return
        # Four digits of the overall score, and as many decimals in every other cell.
        decimals = max(0, 3 - math.floor(math.log10(abs(self.scores["fused"]) or 1)))
        counts = (
            self._table.iloc[:, :2].map("{:,.0f}".format).rename(columns={"held_out": "held out"})
        )
        cells = self._table.iloc[:, 2:].map(f"{{:,.{decimals}f}}".format, "ignore").fillna("")
        cells["gain"] = (cells["gain"] + " ± " + cells.pop("margin")).str.strip(" ±")
        yield self.heading, pd.concat([counts, cells], axis=1).reset_index()
        if len(others := self.metrics.iloc[:, 1:].dropna(how="all").T):
            cells = others.map("{:.3f}".format, "ignore").fillna("").rename_axis("metric")
            yield "Over all the sites", cells.reset_index()

    @property
    def _table(self) -> pd.DataFrame:
        overall = pd.DataFrame([self._overall], pd.Index([ALL_SITES], name="site"))
        return overall if [*self.sites.index] == [ALL_SITES] else pd.concat([self.sites, overall])

    @property
    def _effect(self) -> str:
        target = self.model._encoding.target
        if target is None or not target.levels:
            return f"Change in {self.model.target}"
        return f"Odds ratio of {target.name}" + f" being {target.levels[1]}" * (
            len(target.levels) == 2
        )

    @cached_property
    def _influence(self) -> tuple[pd.DataFrame, list[Curve]]:
        if not isinstance(self.model.model, SharedGP):
            return pd.DataFrame(), []
        return influence(self.model.model, self.model._encoding)

    def _row(self, site: SiteScores, methods: Sequence[str]) -> dict[str, float]:
        encoding, gain = self.model._encoding, site.gain
        row: dict[str, float] = {"rows": site.rows, "held_out": site.held_out}
        for name in methods:
            found = site.methods[name].metrics(encoding) if name in site.methods else {}
            row[name] = found.get(self.metric, math.nan)
        unit = 1.0 if gain.count else math.nan
        if (
            gain.count and encoding.target and not encoding.target.levels
        ):  # a² - b² = (a - b)(a + b)
            alone = site.methods["local"].losses.mean
            both = metric(alone, encoding) + metric(max(alone - gain.mean, 0), encoding)
            unit = encoding.target.scale**2 / (both or 1)
        return row | {"gain": unit * gain.mean, "margin": unit * _margin(gain)}


def _margin(gain: Moments) -> float:
    """Return the reach of a mean's 95% interval, by Student's t."""
    if gain.count < 2:
        return math.nan
    return float(stdtrit(gain.count - 1, 0.975)) * math.sqrt(gain.variance / (gain.count - 1))


def _verdict(total: Moments, better: int, worse: int, held_out: int) -> str:
    """Judge the paired losses. A difference counts if its interval leaves out 0."""
    if not held_out:
        return "No rows were held out, so there are no scores."
    if not total.count:
        return "The held-out sites have no model of their own to compare with."
    tally = f"{better} site(s) scored better than alone, and {worse} worse."
    if not abs(total.mean) > _margin(total):
        return f"Federating did not clearly help: the difference is within chance. {tally}"
    if total.mean > 0:
        return f"Federating helped. {tally}"
    return f"Federating did not help: the sites did better alone. {tally}"
