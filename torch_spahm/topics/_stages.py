"""The stages of fusing topic models: agreeing on words, matching topics, and steps of EM."""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import compress
from statistics import median
from typing import TYPE_CHECKING

import numpy as np
import torch

from torch_spahm._arrays import pack_words, unpack_words
from torch_spahm._checks import require_shapes
from torch_spahm._inputs import working_device
from torch_spahm._moments import sum_by_label
from torch_spahm.aggregation import Aggregate, Aggregator, Arrays, Match, Shared, Sum
from torch_spahm.errors import InputError, UnmatchedWarning
from torch_spahm.families import DirichletMultinomial
from torch_spahm.fusion import _unmatched_clients
from torch_spahm.topics._documents import expect

if TYPE_CHECKING:
    from torch_spahm.topics._client import LDAClient

_LEAST_WORDS = 0.5
_BURST = 5  # the most uses of a word that one document is taken to have, where none is at hand


def _is_common(site: "LDAClient", shared: Shared) -> np.ndarray:
    """Mark the words, (W,), that enough of the site's documents have for it to show them."""
    if (least := shared.policy.min_rows) == 1:
        return np.ones(site._counts.shape[1], bool)
    if site._documents is None:
        is_common = site._counts.sum(0).round() > _BURST * (least - 1)
    else:
        is_common = (site._documents > 0).sum(0) >= least
    if not is_common.all():
        shared.changes.append(f"Withheld {(~is_common).sum():,} words, each of too few documents.")
    return is_common


def _shown_counts(site: "LDAClient", shared: Shared) -> np.ndarray:
    """Return the topics' word counts, (K, W), with zeros for what the policy withholds."""
    counts = site._counts * _is_common(site, shared)
    if site._documents is None or shared.policy.min_rows == 1:
        return counts
    alpha, eta = site._priors["priors"]
    topics = (site._counts + eta) / (site._counts + eta).sum(1, keepdims=True)
    tokens = expect(site._documents, topics, np.full(len(topics), alpha))[0]
    is_thin = ((tokens >= _LEAST_WORDS).sum(0) < shared.policy.min_rows) & counts.any(1)
    if is_thin.any():
        shared.changes.append(f"Withheld {is_thin.sum()} topic(s), each of too few documents.")
    return counts * ~is_thin[:, None]


def _list_words(site: "LDAClient", shared: Shared) -> Arrays:
    words = [*compress(site._words, _is_common(site, shared))]
    width = len(words) if site._words else site._counts.shape[1]
    return {"vocabulary": pack_words(words), "width": torch.tensor(width)}


def _check_words(state: Arrays, reply: Arrays) -> None:
    words = unpack_words(reply, "vocabulary")
    require_shapes(reply, {"width": ()})
    if reply["width"] < 0 or len(set(words)) not in (0, int(reply["width"])):
        raise InputError("vocabulary: expected one distinct word for each column, or none")


def _words_layout(reply: Arrays) -> str:
    is_named = unpack_words(reply, "vocabulary") or not reply["width"]  # or all are withheld
    return "a vocabulary" if is_named else f"{int(reply['width'])} columns and no vocabulary"


def _join_words(state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
    words, *others = (unpack_words(reply, "vocabulary") for reply in replies)
    if any(own != words for own in others):
        words = sorted(set(words).union(*others))
    if not (width := torch.tensor(len(words) or int(replies[0]["width"]))):
        raise InputError("Expected a word in documents enough for a site's policy to show it.")
    return Aggregate({"vocabulary": pack_words(words), "width": width})


VOCABULARY = Match(
    "vocabulary", upload=_list_words, check=_check_words, layout=_words_layout, combine=_join_words
)


def match_topics(server: Aggregator) -> Match:
    return Match(
        request=lambda state: {k: state[k] for k in ("vocabulary", "width") if k in state},
        upload=_upload,
        check=_check_upload,
        combine=partial(_combine, server),
    )


def _upload(site: "LDAClient", shared: Shared) -> Arrays:
    if "vocabulary" not in shared:
        raise InputError("Expected an LDAAggregator's request. Give the server's strategy one.")
    agreed, counts = unpack_words(shared, "vocabulary"), _shown_counts(site, shared)
    if bool(agreed) != bool(site._words):
        raise InputError("Expected every client to have a vocabulary, or none of them.")
    if agreed:
        columns = site._columns_among(agreed)
        if missing := int(((columns < 0) & counts.any(0)).sum()):
            warnings.warn(
                f"{missing} of this model's {len(columns)} words are left out, because the "
                "vocabulary was settled without this client.",
                stacklevel=3,
            )
        own, counts = counts, np.zeros((len(counts), len(agreed)))
        counts[:, columns[columns >= 0]] = own[:, columns >= 0]
    arrays = {"atoms": counts, **site._priors, **({"withheld": 1} if shared.changes else {})}
    return {name: torch.tensor(own, dtype=torch.float64) for name, own in arrays.items()}


def _check_upload(state: Arrays, reply: Arrays) -> None:
    require_shapes(reply, {"atoms": (len(reply["atoms"]), int(state["width"])), "priors": (2,)})
    if "search_prior" in reply:
        require_shapes(reply, {"search_prior": ()})
    if any((reply[name] < 0).any() for name in {"atoms", "priors", "search_prior"} & {*reply}):
        raise InputError("expected word counts and priors of at least 0, got a negative one")
    if "withheld" not in reply and not (reply["atoms"].sum(1) >= _LEAST_WORDS).any():
        raise InputError("expected a topic that holds words, got none")


def _combine(server: Aggregator, state: Arrays, replies: Sequence[Arrays]) -> Aggregate:
    uploads = [reply["atoms"] for reply in replies]
    device = working_device(uploads, server.device)
    uploads = [topics.to(device, torch.float64) for topics in uploads]
    in_use = [topics.sum(1) >= _LEAST_WORDS for topics in uploads]
    used = [topics[mask] for topics, mask in zip(uploads, in_use, strict=True)]
    if not any(map(len, used)):
        raise InputError("Expected a topic of documents enough for a site's policy to show it.")
    searched = [float(reply.get("search_prior", 0)) for reply in replies]
    if all(searched) and server.family is None:
        # The evidence by which an HDP keeps its own topics apart. Shares would join its broad
        # topics for their common words, and refinement cannot separate them again.
        concentration = torch.tensor(median(searched), dtype=torch.float64)
        atoms, family = used, DirichletMultinomial(concentration=concentration)
    else:
        # LDA's counts are too sure of themselves: copies differ by more than sampling noise.
        atoms = [topics / topics.sum(1, keepdim=True) for topics in used]
        family = DirichletMultinomial()
    with warnings.catch_warnings(action="ignore", category=UnmatchedWarning):
        fusion = server._fuse_atoms(atoms, family)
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


def _expected_counts(site: "LDAClient", shared: Shared) -> Arrays:
    if site._documents is None:
        raise InputError("refinement_rounds needs documents. Pass them to LDAClient.")
    (alpha, eta), weights = shared["priors"].tolist(), shared["atoms"].numpy(force=True)
    columns = np.arange(weights.shape[1])
    if site._words:
        columns = site._columns_among(unpack_words(shared, "vocabulary"))
    topics = (weights + eta) / (weights + eta).sum(1, keepdims=True)
    known, sums = columns >= 0, np.zeros(weights.shape, np.float32)
    if shared.policy.min_rows > 1:  # a total would hide nothing of a word that no site has shown
        known &= weights.sum(0)[columns] > 0
    documents, prior = site._documents[:, known], np.full(len(topics), alpha)
    sums[:, columns[known]] = expect(documents, topics[:, columns[known]], prior)[1]
    return {"sums": torch.from_numpy(sums)}


def _check_counts(shared: Arrays, counts: Arrays) -> None:
    require_shapes(counts, {"sums": tuple(shared["atoms"].shape)})
    if (counts["sums"] < 0).any():
        raise InputError("sums: expected word counts of at least 0, got a negative one")


def _take_counts(state: Arrays, total: Arrays) -> Arrays:
    if not total["sums"].any():
        raise InputError("Expected documents to refine the topics on, but got no words.")
    return {"atoms": total["sums"].to(state["atoms"])}


COUNTS = Sum(
    "counts",
    statistics=_expected_counts,
    features=lambda shared: len(shared["atoms"]),
    check=_check_counts,
    finish=_take_counts,
)
