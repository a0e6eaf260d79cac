"""A folder with the shared model, and a file for each site with its own layers."""

import hashlib
import warnings
from pathlib import Path
from urllib.parse import quote

from torch_spahm._storage import read_tensors, write_tensors
from torch_spahm.gp._layers.own import Personal
from torch_spahm.gp._layers.shared import SharedGP

MODEL, SITES = "model.safetensors", "sites"
_KIND, _VERSION = "table-site", 1
_LONGEST = 100


def file_name(site: str, suffix: str) -> str:
    """Spell a site's name so that any file system takes it."""
    name = quote(site, safe=" ")
    if len(name) > _LONGEST:
        name = f"{name[:_LONGEST]} {hashlib.sha256(site.encode()).hexdigest()[:8]}"
    return name + suffix


def write_site(folder: Path, site: str, own: Personal, model: SharedGP) -> None:
    path = folder / SITES / file_name(site, ".safetensors")
    write_tensors(
        path, _KIND, _VERSION, own.write(), {"site": site, "model": _mark(model)}, is_private=True
    )


def read_site_files(folder: Path, model: SharedGP) -> dict[str, Personal]:
    """Return the layers, by site, that were fitted to this `model`."""
    found, stale = {}, []
    for path in sorted((folder / SITES).glob("*.safetensors")):
        _, tensors, fields = read_tensors(path, _KIND, _VERSION)
        if fields["model"] == _mark(model):
            found[fields["site"]] = Personal.read(tensors)
        else:
            stale.append(path.name)
    if stale:
        message = f"{folder / SITES}: left out {', '.join(stale)}, from another run of fit."
        warnings.warn(message, stacklevel=3)
    return found


def _mark(model: SharedGP) -> str:
    return hashlib.sha256(model.weights.mean.numpy().tobytes()).hexdigest()
