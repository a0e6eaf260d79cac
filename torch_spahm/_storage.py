"""Versioned tensor files, without pickle."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from torch_spahm._atomic import PathLike, atomic_path
from torch_spahm.errors import FormatError


def write_tensors(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, Tensor],
    fields: Any,
    is_private: bool = False,
) -> None:
    """Store `tensors` and JSON-able `fields` as a safetensors file of this kind and version."""
    stored = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }
    text = json.dumps(fields)
    metadata = {
        "format": f"torch-spahm/{kind}",
        "version": str(version),
        "fields": text,
        "sha256": _digest(stored, text),
    }
    with atomic_path(path, is_private) as scratch:
        scratch.write_bytes(save(stored, metadata))


def read_tensors(path: PathLike, kind: str, newest: int) -> tuple[int, dict[str, Tensor], Any]:
    """Return the version, CPU tensors and fields that `write_tensors` stored."""
    if Path(path).is_dir():
        raise FormatError(f"{path} is a folder; expected a saved {kind} file.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise FormatError(f"{path} is damaged, or is not a saved {kind}: {error}") from error
    found = metadata.get("format", "no torch-spahm format")
    if found != f"torch-spahm/{kind}":
        raise FormatError(f"{path}: expected torch-spahm/{kind}, got {found}.")
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > newest:
        raise FormatError(
            f"{path} has format version {version}, and this release reads up to {newest}. "
            "Upgrade torch-spahm to open it."
        )
    text = metadata.get("fields", "")
    if not version.isdecimal() or metadata.get("sha256") != _digest(tensors, text):
        raise FormatError(f"{path} is damaged: its contents do not match its checksum.")
    return int(version), tensors, json.loads(text)


def _digest(tensors: Mapping[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name}{value.dtype}{tuple(value.shape)}".encode())
        if value.numel():
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
