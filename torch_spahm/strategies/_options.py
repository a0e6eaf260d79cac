"""Checks of the options that both strategies take."""

from numbers import Real

import torch

from torch_spahm._checks import require_count
from torch_spahm._rounds.play import Rules
from torch_spahm.aggregation import Aggregator
from torch_spahm.errors import InputError
from torch_spahm.families import Family
from torch_spahm.prior import BetaBernoulli
from torch_spahm.strategies._wire import Limits


def choose_aggregator(
    aggregator: Aggregator | None,
    family: Family | None,
    prior: BetaBernoulli | None,
    seed: int | None,
    device: torch.device | str | None,
) -> Aggregator:
    if aggregator is None:
        return Aggregator(family=family, prior=prior, seed=seed or 0, device=device)
    if not isinstance(aggregator, Aggregator):
        raise TypeError(f"Expected an Aggregator instance as aggregator, got {aggregator!r}.")
    if any(option is not None for option in (family, prior, seed, device)):
        raise InputError(
            "Expected either aggregator, or family, prior, seed and device, got both. "
            "Pass those to the aggregator."
        )
    return aggregator


def choose_rules(min_replies: int | None, min_sampled: int, retries: int, limits: Limits) -> Rules:
    if not isinstance(limits, Limits):
        raise TypeError(f"Expected a Limits instance as limits, got {limits!r}.")
    if min_replies is None:
        min_replies = 2 if min_sampled >= 2 else 1
    if min_replies < 1:
        raise InputError(f"Expected min_replies of at least 1, got {min_replies!r}.")
    require_count(retries, "max_retries", least=0)
    return Rules(min_replies, retries, limits.max_ratio)


def check_fractions(**fractions: float) -> None:
    for name, value in fractions.items():
        if not isinstance(value, Real):
            raise TypeError(
                f"Expected a number as {name}, got {value!r}. "
                "Give an aggregator or a family by keyword."
            )
        if not 0 <= value <= 1:
            raise InputError(f"Expected {name} between 0 and 1, got {value!r}.")


def check_not_negative(**amounts: float) -> None:
    for name, value in amounts.items():
        if not value >= 0:
            raise InputError(f"Expected {name} of at least 0, got {value!r}.")
