"""The server's half of fusing LDA models."""

import warnings
from collections.abc import Hashable, Sequence
from statistics import median

import torch
from torch import Tensor

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm._checks import require_count, require_shapes
from torch_spahm._inputs import working_device
from torch_spahm._moments import sum_by_label
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError, UnmatchedWarning
from torch_spahm.families import DirichletMultinomial, Family
from torch_spahm.fusion import _unmatched_clients
from torch_spahm.prior import BetaBernoulli

VOCABULARY = "vocabulary"
"""The stage in which each client lists its words, so that all can use the same columns."""

COUNTS = "counts"
"""The stage in which each client sends its expected word counts under the fused topics."""

_LEAST_WORDS = 0.5


class LDAAggregator(Aggregator):
    """Fuses LDA and HDP models, for `SPAHMStrategy`. Its clients are `LDAClient`s.

    The first round settles the vocabulary, and the second matches the topics. Then come
    `refinement_rounds` steps of federated EM or, with none, further matches. The other arguments
    are those of `torch_spahm.fuse`, where a given family sees each topic as a probability vector.
    The default is a `DirichletMultinomial`, which sees word counts instead if all models are HDPs.
    """

    refinement_rounds = 0

    def __init__(
        self,
        refinement_rounds: int = 0,
        *,
        family: Family | None = None,
        prior: BetaBernoulli | None = None,
        seed: int = 0,
        device: torch.device | str | None = None,
        num_atoms: int | None = None,
    ) -> None:
        super().__init__(family=family, prior=prior, seed=seed, device=device, num_atoms=num_atoms)
        require_count(refinement_rounds, "refinement_rounds", least=0)
        self.refinement_rounds = refinement_rounds

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        return 2 + self.refinement_rounds

    def next_stage(self, state: Arrays) -> str | None:
        if "atoms" not in state or not self.refinement_rounds:
            return MATCH if "vocabulary" in state else VOCABULARY
        return COUNTS if state.get("_refined", 0) < self.refinement_rounds else None

    def may_sample(self, stage: str) -> bool:
        return stage == MATCH and not self.refinement_rounds

    def request(self, stage: str, state: Arrays) -> Arrays:
        if stage == COUNTS:
            return self.result(state)
        return {name: state[name] for name in ("vocabulary", "width") if name in state}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage != VOCABULARY:
            return ()
        is_named = unpack_words(reply, "vocabulary")
        return "a vocabulary" if is_named else f"{int(reply['width'])} columns and no vocabulary"

    def check(self, stage: str, state: Arrays, reply: Arrays) -> None:
        if stage == VOCABULARY:
            words = unpack_words(reply, "vocabulary")
            require_shapes(reply, {"width": ()})
            if reply["width"] < 1 or len(set(words)) not in (0, int(reply["width"])):
                raise InputError("vocabulary: expected one distinct word for each column, or none")
            return
        if stage == COUNTS:
            require_shapes(reply, {"sums": tuple(state["atoms"].shape)})
            if (reply["sums"] < 0).any():
                raise InputError("sums: expected word counts of at least 0, got a negative one")
            return
        require_shapes(reply, {"atoms": (len(reply["atoms"]), int(state["width"])), "priors": (2,)})
        if "search_prior" in reply:
            require_shapes(reply, {"search_prior": ()})
        if any((reply[name] < 0).any() for name in {"atoms", "priors", "search_prior"} & {*reply}):
            raise InputError("expected word counts and priors of at least 0, got a negative one")
        if not (reply["atoms"].sum(1) >= _LEAST_WORDS).any():
            raise InputError("expected a topic that holds words, got none")

    def aggregate(self, stage: str, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        if stage == VOCABULARY:
            listed = [unpack_words(reply, "vocabulary") for reply in replies]
            words = listed[0]
            if any(own != words for own in listed):
                words = sorted(set().union(*listed))
            width = torch.tensor(len(words) or int(replies[0]["width"]))
            return Aggregate({"vocabulary": pack_words(words), "width": width})
        if stage == COUNTS:
            totals = torch.stack([reply["sums"].to(state["atoms"]) for reply in replies]).sum(0)
            if not totals.any():
                raise InputError("Expected documents to refine the topics on, but got no words.")
            refined = torch.tensor(int(state.get("_refined", 0)) + 1)
            return Aggregate({**state, "atoms": totals, "_refined": refined})
        return self._match(state, replies)

    def reorder(self, state: Arrays, order: Tensor) -> Arrays:
        order = order.to(state["atoms"].device)
        return {**state, "atoms": state["atoms"][order], "counts": state["counts"][order]}

    def _match(self, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
        uploads = [reply["atoms"] for reply in replies]
        device = working_device(uploads, self.device)
        uploads = [topics.to(device, torch.float64) for topics in uploads]
        in_use = [topics.sum(1) >= _LEAST_WORDS for topics in uploads]
        used = [topics[mask] for topics, mask in zip(uploads, in_use, strict=True)]
        searched = [float(reply.get("search_prior", 0)) for reply in replies]
        if all(searched) and self.family is None:
            # The evidence by which an HDP keeps its own topics apart. Shares would join its broad
            # topics for their common words, and refinement cannot separate them again.
            concentration = torch.tensor(median(searched), dtype=torch.float64)
            atoms, family = used, DirichletMultinomial(concentration=concentration)
        else:
            # LDA's counts are too sure of themselves: copies differ by more than sampling noise.
            atoms = [topics / topics.sum(1, keepdim=True) for topics in used]
            family = DirichletMultinomial()
        with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):
            fusion = self._fuse_atoms(atoms, family)
        # Where words line the columns up, a client that matches nobody just has other subjects.
        if not unpack_words(state, "vocabulary") and (alone := _unmatched_clients(fusion)):
            warnings.warn(
                f"The clients {alone} share no topic with the rest. Either their subjects differ, "
                "or their columns stand for other words. Give the vocabularies to rule that out.",
                UnmatchedWarning,
                stacklevel=2,
            )
        totals = sum_by_label(torch.cat(used), torch.cat(fusion.assignments), len(fusion.counts))
        assignments = [
            rows.new_full(mask.shape, -1).masked_scatter_(mask, rows)
            for mask, rows in zip(in_use, fusion.assignments, strict=True)
        ]
        priors = torch.stack([reply["priors"].double() for reply in replies]).quantile(0.5, dim=0)
        fused = {"atoms": totals, "counts": fusion.counts, "priors": priors}
        return Aggregate({**state, **fused}, assignments)
