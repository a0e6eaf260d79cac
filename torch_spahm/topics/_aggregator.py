"""The server's half of fusing LDA models."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm._checks import require_shapes
from torch_spahm._inputs import working_device
from torch_spahm._moments import sum_by_label
from torch_spahm.aggregation import MATCH, Aggregate, Aggregator, Arrays
from torch_spahm.errors import InputError
from torch_spahm.families import DirichletMultinomial

VOCABULARY = "vocabulary"
"""The stage in which each client lists its words, so that all can use the same columns."""

_LEAST_WORDS = 0.5


class LDAAggregator(Aggregator):
    """Fuses LDA models, for `SPAHMStrategy`. Its clients are `LDAClient`s.

    The first round settles the vocabulary, and every later one is a match. The arguments are those
    of `torch_spahm.fuse`, where the family, by default a `DirichletMultinomial`, sees each topic as
    a probability vector.
    """

    @property
    def num_rounds(self) -> int:
        """How many rounds to run."""
        return 2

    def next_stage(self, state: Arrays) -> str | None:
        return MATCH if "vocabulary" in state else VOCABULARY

    def request(self, stage: str, state: Arrays) -> Arrays:
        return {name: state[name] for name in ("vocabulary", "width") if name in state}

    def layout(self, stage: str, reply: Arrays) -> Hashable:
        if stage == MATCH:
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
        require_shapes(reply, {"atoms": (len(reply["atoms"]), int(state["width"])), "priors": (2,)})
        if (reply["atoms"] < 0).any() or (reply["priors"] < 0).any():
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
        # Raw counts would be too sure of themselves: copies differ by more than sampling noise.
        shares = [topics / topics.sum(1, keepdim=True) for topics in used]
        fusion = self._fuse_atoms(shares, DirichletMultinomial())
        totals = sum_by_label(torch.cat(used), torch.cat(fusion.assignments), len(fusion.counts))
        assignments = [
            rows.new_full(mask.shape, -1).masked_scatter_(mask, rows)
            for mask, rows in zip(in_use, fusion.assignments, strict=True)
        ]
        priors = torch.stack([reply["priors"].double() for reply in replies]).quantile(0.5, dim=0)
        fused = {"atoms": totals, "counts": fusion.counts, "priors": priors}
        return Aggregate({**state, **fused}, assignments)
