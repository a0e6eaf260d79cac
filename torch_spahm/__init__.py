"""Fuse federated models whose parameters do not line up."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

from torch_spahm.errors import (
    ConvergenceWarning,
    FormatError,
    InputError,
    PolicyError,
    UnmatchedWarning,
)

if TYPE_CHECKING:
    from torch_spahm.aggregation import Aggregator, Client, Fused, Policy, run_rounds
    from torch_spahm.families import Gaussian
    from torch_spahm.fusion import Fusion, fuse
    from torch_spahm.prior import BetaBernoulli

__all__ = [
    "Aggregator",
    "BetaBernoulli",
    "Client",
    "ConvergenceWarning",
    "FormatError",
    "Fused",
    "Fusion",
    "Gaussian",
    "InputError",
    "Policy",
    "PolicyError",
    "UnmatchedWarning",
    "fuse",
    "run_rounds",
]

__version__ = version("torch-spahm")

# These need torch, which takes seconds to import. They load on first use, so `--help` is quick.
_LAZY = {
    "aggregation": ("Aggregator", "Client", "Fused", "Policy", "run_rounds"),
    "families": ("Gaussian",),
    "fusion": ("Fusion", "fuse"),
    "prior": ("BetaBernoulli",),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> object:
        for home, names in _LAZY.items():
            if name == home or name in names:
                module = import_module(f"{__name__}.{home}")
                globals()[name] = module if name == home else getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY})
