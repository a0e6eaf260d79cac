"""A family as JSON and tensors, for saved files. Loading never imports what a file names."""

from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from torch_spahm.errors import FormatError, InputError
from torch_spahm.families.base import Family
from torch_spahm.families.binary_features import BinaryFeatures
from torch_spahm.families.dirichlet_multinomial import DirichletMultinomial
from torch_spahm.families.gamma_poisson import GammaPoisson
from torch_spahm.families.gaussian import Gaussian
from torch_spahm.families.normal_inverse_wishart import NormalInverseWishart
from torch_spahm.families.product import Product
from torch_spahm.families.von_mises_fisher import VonMisesFisher

# Saved files hold these names, so they never change.
_BY_NAME: dict[str, Any] = {
    "BinaryFeatures": BinaryFeatures,
    "DirichletMultinomial": DirichletMultinomial,
    "GammaPoisson": GammaPoisson,
    "Gaussian": Gaussian,
    "NormalInverseWishart": NormalInverseWishart,
    "Product": Product,
    "VonMisesFisher": VonMisesFisher,
}
_USERS = "user:"


def describe(family: Any, prefix: str = "family") -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the family's name and plain arguments, and its tensor arguments."""
    name = type(family).__name__
    tensors: dict[str, Tensor] = {}
    if type(family) is Product:
        parts = []
        for index, (part, width) in enumerate(family.parts):
            description, own = describe(part, f"{prefix}.{index}")
            parts.append([description, width])
            tensors |= own
        return {"name": name, "parts": parts}, tensors
    if not is_dataclass(family):
        raise InputError(f"Cannot save the family {name}: expected it to be a dataclass.")
    plain = {}
    for key, value in ((f.name, getattr(family, f.name)) for f in fields(family) if f.init):
        if isinstance(value, Tensor):
            tensors[f"{prefix}.{key}"] = value
        elif value is None or isinstance(value, int | float | str):
            plain[key] = value
        else:
            raise InputError(
                f"Cannot save the family {name}: expected {key} to be a tensor, a number, a "
                f"string or None, got {type(value).__name__}."
            )
    built_in = _BY_NAME.get(name) is type(family)
    return {"name": name if built_in else _USERS + name, "arguments": plain}, tensors


def restore(
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    classes: Iterable[type[Family]] = (),
    prefix: str = "family",
) -> Family:
    """Rebuild what `describe` was given, from the built-in families and the user's `classes`."""
    name, classes = description["name"], list(classes)
    if name == "Product":
        return Product(
            [
                (restore(part, tensors, classes, f"{prefix}.{index}"), width)
                for index, (part, width) in enumerate(description["parts"])
            ]
        )
    known = _BY_NAME | {_USERS + kind.__name__: kind for kind in classes}
    short = name.removeprefix(_USERS)
    if name not in known:
        hint = "Upgrade torch-spahm." if short == name else f"Pass families=[{short}] to load it."
        raise FormatError(f"Unknown family {short!r}. {hint}")
    arguments = {
        key.rpartition(".")[2]: value
        for key, value in tensors.items()
        if key.rpartition(".")[0] == prefix
    }
    try:
        return known[name](**description["arguments"], **arguments)
    except TypeError as error:
        raise FormatError(f"The saved {short} does not fit its class: {error}") from error
