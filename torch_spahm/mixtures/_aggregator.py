"""The server's half."""

from collections.abc import Hashable, Sequence
from numbers import Real

import torch
from torch import Tensor

from torch_spahm._arrays import unpack_words
from torch_spahm._checks import require_count, require_shapes
from torch_spahm._inputs import working_device
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.mixtures._components import STATISTICS, Components, common_kind, pool
from torch_spahm.mixtures._em import maximize
from torch_spahm.mixtures._matching import match
from torch_spahm.mixtures._scaling import Scaling, agree
from torch_spahm.prior import BetaBernoulli


class MixtureAggregator(Aggregator):
    """Fuses k-means and Gaussian mixtures, for `SPAHMStrategy`. Its clients are `MixtureClient`s.

    Args:
        refinement_rounds: The most rounds of federated EM (for k-means, Lloyd's steps) after the
            match. With none, every round is a match.
        tol: Refinement ends once a round gains less than this in log likelihood a row or, for
            k-means, as a share of the inertia.
        family: For the matcher. By default a Gaussian, helped by the components' covariances.
        prior: For the matcher.
        seed: For the matcher.
        num_atoms: How many fused components. By default it is learned.
        device: Where the server computes. By default, where the replies are.
    """

    def __init__(
        self,
        refinement_rounds: int = 0,
        *,
        tol: float = 1e-4,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        num_atoms: int | None = None,
    ) -> None:
        super().__init__(family=family, prior=prior, seed=seed, device=device, num_atoms=num_atoms)
        require_count(refinement_rounds, "refinement_rounds", least=0)
        if not (isinstance(tol, float | Real) and tol >= 0):
            raise InputError(f"tol: expected a number of at least 0, got {tol!r}.")
        self.refinement_rounds, self.tol = refinement_rounds, tol

    @property
    def num_rounds(self) -> int:
        """How many rounds to allow."""
        return 1 + self.refinement_rounds

    def next_stage(self, state: Arrays) -> str | None:
        if "scores" not in state or not self.refinement_rounds:
            return MATCH
        if len(state["scores"]) >= self.refinement_rounds or self._has_converged(state):
            return None
        return STATISTICS

    def may_sample(self, stage: str) -> bool:
        return not self.refinement_rounds  # else the match is the only one

    def clients_changed(self, state: Arrays) -> Arrays:
        return {**state, "_first_comparable": torch.tensor(len(state["scores"]))}

    def request(self, stage: str, state: Arrays) -> Arrays:
        return {} if stage == MATCH else self.result(state)

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage != MATCH:
            return ()  # `check` has held each array to the state's sizes
        names = unpack_words(reply, "features")
        found = f"the features {names}" if names else f"{reply['atoms'].shape[1]} unnamed features"
        return found + " through a scaler" * ("scale" in reply)

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        sent = Components.read(reply)
        if stage != MATCH:
            require_shapes(reply, {"atoms": tuple(state["atoms"].shape), "score": ()})
            if sent.kind != (kind := Components.read(state).kind):
                raise InputError(f"expected statistics of the kind {kind!r}, got {sent.kind!r}")
            return
        Scaling.read(reply)
        require_shapes(reply, {"num_rows": (), "reg_covar": ()})
        if reply["num_rows"] < 0 or reply["reg_covar"] < 0 or not sent.sizes.sum() > 0:
            raise InputError("expected a component with rows, and no negative count or reg_covar")
        if len(unpack_words(reply, "features")) not in (0, sent.means.shape[1]):
            raise InputError(f"features: expected no names or {sent.means.shape[1]}")

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        device = working_device([reply["atoms"] for reply in replies], self.device)
        parts = [Components.read(reply, device) for reply in replies]
        if stage == MATCH:
            return self._match(parts, replies)
        num_rows = sum(float(part.sizes.sum()) for part in parts)
        if not num_rows:
            raise InputError("Expected rows to refine the mixture on, but no client has any.")
        fused = Components.read(state, parts[0].means.device)
        refined = maximize(fused, parts, float(state["_reg_covar"]), "_first_comparable" in state)
        score = sum(float(reply["score"]) for reply in replies) / num_rows
        scores = torch.cat([state["scores"], state["scores"].new_tensor([score])])
        return Aggregate({**state, **refined.write(), "scores": scores})

    def reorder(self, state: Arrays, order: Tensor) -> Arrays:
        order = order.to(state["atoms"].device)
        reordered = Components.read(state).take(order)
        return {**state, **reordered.write(), "counts": state["counts"][order]}

    def _match(self, parts: Sequence[Components], replies: Sequence[Arrays]) -> Aggregate:
        counted = [float(reply["num_rows"]) for reply in replies]
        typical = sum(counted) / sum(map(bool, counted)) if any(counted) else 1.0
        kind = common_kind(part.kind for part in parts)
        reg_covar = max(float(reply["reg_covar"]) for reply in replies)
        scalings = [own for reply in replies if (own := Scaling.read(reply))]
        if common := scalings and agree(scalings, [rows or typical for rows in counted]):
            parts = [common.convert(*each, reg_covar) for each in zip(parts, scalings, strict=True)]
        used = []
        for part, num_rows in zip(parts, counted, strict=True):
            scaled = part._replace(sizes=part.sizes / part.sizes.sum() * (num_rows or typical))
            # A k-means cluster may have no spread at all, which no Gaussian can stand for.
            floor = reg_covar if part.kind == "kmeans" else 0.0
            used.append(scaled.take(part.sizes > 0).with_added_variance(floor))
        targets = match(used, self.family, self.prior, self.seed, num_atoms=self.num_atoms)
        state = pool(used, targets, kind).write() | {
            "counts": torch.cat(targets).bincount(),
            "features": replies[0]["features"],
            "single": torch.tensor(all(r["atoms"].dtype == torch.float32 for r in replies)),
            "scores": torch.zeros(0, dtype=torch.float64),
            "_reg_covar": torch.tensor(reg_covar, dtype=torch.float64),
            **(common._asdict() if common else {}),
        }
        assignments = [
            rows.new_full((len(part.sizes),), -1).masked_scatter_(part.sizes > 0, rows)
            for part, rows in zip(parts, targets, strict=True)
        ]
        return Aggregate(state, assignments)

    def _has_converged(self, state: Arrays) -> bool:
        if len(state["scores"]) - state.get("_first_comparable", 0) < 2:
            return False
        before, after = state["scores"][-2:].tolist()
        unit = abs(before) if Components.read(state).kind == "kmeans" else 1.0
        return abs(after - before) <= self.tol * unit
