"""Checkpoints of earlier format versions, brought up to today's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_spahm._rounds.aggregator import MATCH
from torch_spahm._rounds.program import DONE

_ALL = 2**31  # passes of a loop that is over, however many it was to have


def fields_from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one match, described in the top level, and no settings."""
    matches = [{**fields, "prefix": "", "stage": MATCH}] if fields["uploads"] else []
    clients = [entry["owner"] for entry in fields["uploads"]]
    added = {"matches": matches, "clients": clients, "absent": [], "settings": {}}
    return fields | added | {"aggregated": fields["round"], "retries": 0}


def fields_from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    settings = dict(fields["settings"])
    if settings.get("learning_steps") is not None:  # which set the rounds of refinement to 0
        del settings["refinement_rounds"]
    elif (
        settings.get("mode") in ("exact", "personal", "fine")
        and settings.get("refinement_rounds") == 2
    ):
        del settings["refinement_rounds"]  # the default, which was a count and is now a cap
    played = [about["stage"] for about in fields["matches"]]
    return fields | {"settings": settings, "played": played, "failed": [], "summed": {}}


def progress_from_version_2(state: Mapping[str, Tensor], fields: Any) -> dict[str, Tensor]:
    """Count each stage's passes. Until version 3, each built-in kind marked them in its own way."""
    steps = fields["settings"].get("learning_steps")
    # A table's target now has another model, whose rounds start again with the columns.
    is_surveyed = "table/encoding" in state and fields["settings"].get("target") is None
    done = {
        MATCH: "atoms" in state,
        # GPs
        "refine": _ALL * ("_rounds" in state) or state.get("_refined", 0),
        "sums": "_rounds" in state and state["_rounds"] > 2 * (steps or 0),
        "scales": "_fine_rows" in state,
        "match/fine": "atoms/fine" in state,
        "moments": "scale" in state or is_surveyed,
        # Mixtures, topics and tables
        "statistics": len(state.get("scores", ())),
        "vocabulary": "vocabulary" in state,
        "counts": state.get("_refined", 0),
        "columns": is_surveyed,
        "holdout": "table/scored" in state,
    }
    if "_done" in state:  # networks
        matches = fields["settings"].get("training_rounds", 0) + 1
        after = int(state["_done"]) - matches
        done |= {MATCH: min(int(state["_done"]), matches), "sums": after > 0, "losses": after > 1}
    return {DONE + name: torch.tensor(int(count)) for name, count in done.items() if count}
