"""The server's state in a file, with the settings of the aggregator that made it."""

import hashlib
import inspect
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from torch_spahm._rounds import migrations
from torch_spahm._rounds.aggregator import Aggregator
from torch_spahm._rounds.program import SKIPPED, Program
from torch_spahm._rounds.stages import as_loops
from torch_spahm._rounds.state import Match, State, Upload, in_order
from torch_spahm._storage import read_tensors, write_tensors
from torch_spahm.errors import FormatError

_KIND = "checkpoint"
_VERSION = 3
_LONGEST_SETTING = 120
_SETS = ("clients", "absent", "failed", "played")


def save(state: State, path: Path, aggregator: Aggregator) -> None:
    """Store all but the pending uploads and the marks on skipped stages, which are tried again."""
    tensors = {f"state/{k}": v for k, v in state.arrays.items() if not k.startswith(SKIPPED)}
    matches = []
    for place, match in enumerate(state.matches):
        tensors[f"{place}-server/atom_ids"], entries = match.atom_ids, []
        for index, (client, upload) in enumerate(match.uploads.items()):
            tensors[f"{place}-assignment/{index}"] = upload.assignment
            tensors |= {f"{place}-upload-{index}/{k}": v for k, v in upload.arrays.items()}
            entries.append({"owner": client, "round": upload.server_round, "digest": upload.digest})
        about = {"prefix": f"{place}-", "stage": match.stage, "next_id": match.next_id}
        matches.append(about | {"uploads": entries})
    fields = {
        "aggregator": type(aggregator).__name__,
        "settings": _settings(aggregator),
        "round": state.server_round,
        "matches": matches,
        **{name: sorted(getattr(state, name), key=in_order) for name in _SETS},
        "summed": {name: sorted(clients, key=in_order) for name, clients in state.summed.items()},
        "aggregated": state.num_aggregated,
        "retries": state.num_retries,
    }
    write_tensors(path, _KIND, _VERSION, tensors, fields, is_private=True)


def load(path: Path, aggregator: Aggregator) -> State:
    """Read what `save` stored, unless it was for another aggregator or other settings."""
    version, tensors, fields = read_tensors(path, _KIND, _VERSION)
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = value
    try:
        if version < 2:
            fields = migrations.fields_from_version_1(fields)
        if version < 3:
            fields = migrations.fields_from_version_2(fields)
        if version < 3 and isinstance(aggregator, Program):
            groups["state"] |= migrations.progress_from_version_2(groups["state"], fields)
        state = State(
            fields["round"],
            groups["state"],
            tuple(_read_match(about, groups) for about in fields["matches"]),
            num_aggregated=fields["aggregated"],
            num_retries=fields["retries"],
            summed={name: frozenset(clients) for name, clients in fields["summed"].items()},
            **{name: frozenset(fields[name]) for name in _SETS},  # type: ignore[arg-type]
        )
        written_by, stored = fields["aggregator"], fields["settings"]
    except (KeyError, TypeError) as error:
        raise FormatError(f"{path} is damaged: it lacks part of a checkpoint.") from error
    if written_by != (expected := type(aggregator).__name__):
        raise FormatError(
            f"{path}: expected a checkpoint of {expected}, got one of {written_by}. "
            "Give each federation its own checkpoint_dir."
        )
    # A setting that the file lacks is one that a later release added.
    now = _settings(aggregator).items()
    if changed := [f"{k}={stored[k]!r} (now {v!r})" for k, v in now if stored.get(k, v) != v]:
        raise FormatError(
            f"{path} was written with {', '.join(changed)}. Resume with the same settings, "
            "or start afresh in an empty checkpoint_dir."
        )
    return state


def _read_match(about: dict[str, Any], groups: Mapping[str, dict[str, Tensor]]) -> Match:
    prefix, uploads = about["prefix"], {}
    for index, entry in enumerate(about["uploads"]):
        arrays, rows = groups[f"{prefix}upload-{index}"], groups[f"{prefix}assignment"][str(index)]
        if "gram" in arrays:  # version 2 kept each client's sums in the place of its upload
            arrays = {}
        uploads[entry["owner"]] = Upload(arrays, entry["round"], entry["digest"], rows)
    return Match(about["stage"], uploads, groups[f"{prefix}server"]["atom_ids"], about["next_id"])


def _settings(aggregator: Aggregator) -> dict[str, Any]:
    """Describe the constructor's arguments. A run may go on elsewhere, so not the device."""
    constructors = [vars(base).get("__init__") for base in type(aggregator).__mro__[:-1]]
    names = {name for f in filter(None, constructors) for name in inspect.signature(f).parameters}
    settings: dict[str, Any] = {}
    if type(aggregator) is Program:  # a subclass's stages follow from its other settings
        loops = as_loops(aggregator._program)
        settings["stages"] = [[*(s.name for s in loop.stages), loop.at_most] for loop in loops]
    for attribute, value in vars(aggregator).items():
        if (name := attribute.lstrip("_")) in names - {"device"}:
            text = json.dumps(value, default=_as_json, skipkeys=True)
            digest = f"a value with the digest {hashlib.sha256(text.encode()).hexdigest()[:16]}"
            settings[name] = digest if len(text) > _LONGEST_SETTING else json.loads(text)
    return settings


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if is_dataclass(value) and not isinstance(value, type):
        # Defaults are left out, so that a field that a later release adds changes nothing.
        own = [(f, getattr(value, f.name)) for f in dataclass_fields(value) if f.init]
        return {type(value).__name__: {f.name: v for f, v in own if repr(v) != repr(f.default)}}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, Enum | PurePath | range | torch.dtype):
        return str(value)
    return getattr(value, "__qualname__", type(value).__name__)
