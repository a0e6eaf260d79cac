"""A family as JSON and tensors, for saved files."""

from dataclasses import fields
from typing import Any

from torch import Tensor

from torch_spahm.errors import FormatError, InputError
from torch_spahm.families.base import Family
from torch_spahm.families.gaussian import Gaussian

# Saved files hold these names, so they never change.
_BY_NAME: dict[str, Any] = {"Gaussian": Gaussian}


def describe(family: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the family's name and plain arguments, and its tensor arguments."""
    name = type(family).__name__
    if _BY_NAME.get(name) is not type(family):
        raise InputError(f"A fusion of the family {name} cannot be saved.")
    arguments = {field.name: getattr(family, field.name) for field in fields(family)}
    tensors = {f"family.{k}": v for k, v in arguments.items() if isinstance(v, Tensor)}
    plain = {k: v for k, v in arguments.items() if not isinstance(v, Tensor)}
    return {"name": name, "arguments": plain}, tensors


def restore(description: dict[str, Any], tensors: dict[str, Tensor]) -> Family:
    """Rebuild what `describe` was given."""
    if description["name"] not in _BY_NAME:
        raise FormatError(f"Unknown family {description['name']!r}. Upgrade torch-spahm.")
    arguments = {
        k.removeprefix("family."): v for k, v in tensors.items() if k.startswith("family.")
    }
    return _BY_NAME[description["name"]](**description["arguments"], **arguments)
