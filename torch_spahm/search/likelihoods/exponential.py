"""Setting up to learn an `ExponentialFamily`: its first guess, and the steps away from that."""

import math
from collections.abc import Mapping
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributions import transform_to

from torch_spahm.errors import InputError
from torch_spahm.families import DirichletMultinomial, ExponentialFamily, NormalInverseWishart
from torch_spahm.families._hyperparameters import declarations, with_values
from torch_spahm.families.dirichlet_multinomial import MAX_DRAWS, sum_to_one
from torch_spahm.families.exponential import unpack
from torch_spahm.search.likelihoods.ascent import REACH, AscentLearner
from torch_spahm.search.likelihoods.neighbours import nearest_pairs, some_rows
from torch_spahm.search.likelihoods.plain import Learner

Kind = TypeVar("Kind", bound=ExponentialFamily)

_NUM_PROBES = 64
_MOST_GROWTH = 16


def exponential_learner(
    family: ExponentialFamily, atoms: Tensor, owners: Tensor, reach_upwards: float = REACH
) -> Learner:
    """Prepare to learn what `family` leaves unset from atoms, (N, D), of clients `owners`, (N,).

    Args:
        reach_upwards: The log of the most by which a positive value may exceed its guess.
    """
    unset = {n: d for n, d in declarations(family).items() if getattr(family, n) is None}
    guess = _guessed(family, atoms)
    free = {name: declared for name, declared in unset.items() if declared.refit != "never"}
    probe = guess.statistics(atoms[some_rows(atoms, _NUM_PROBES)])
    if (shape := tuple(guess.log_normalizer(*unpack(probe[[0, 0]])[::2]).shape)) != (2,):
        raise InputError(
            f"{type(family).__name__}: expected log_normalizer to return shape (2,) for 2 "
            f"blocks, got {shape}. Sum over the columns with .sum(-1)."
        )
    if not guess.log_marginal(probe).isfinite().all():
        raise InputError(
            f"{type(family).__name__}: expected a finite log marginal at {guess}. "
            "Check the hyperparameters, `support` and `log_normalizer`."
        )
    if not free:
        return Learner([guess])
    return AscentLearner(atoms, owners, free, partial(_moved, guess), reach_upwards)


def multinomial_learner(family: DirichletMultinomial, atoms: Tensor, owners: Tensor) -> Learner:
    """Like `exponential_learner`. For probability vectors it first settles the draws."""
    learns_draws = family.draws is None and bool(sum_to_one(atoms).all())
    if learns_draws:
        draws = _likeliest_draws(_guessed(family, atoms), atoms, owners)
        family = with_values(family, {"draws": draws})
    # Fractions of a count are smoother than any real draws. They are likeliest at α = ∞, where
    # nothing matches, while at the moment estimate that smoothness alone makes strangers match.
    is_smooth = family.draws is not None or (atoms % 1).any()
    reach = math.log(_MOST_GROWTH) if is_smooth else REACH
    learner = exponential_learner(family, atoms, owners, reach)
    learner.num_noise_parameters += learns_draws
    return learner


def _guessed(family: Kind, atoms: Tensor) -> Kind:
    """Return the family with every hyperparameter set, at full shape, beside the atoms."""
    width, values = atoms.shape[1], {}
    for name in declarations(family):
        if (value := getattr(family, name)) is not None:
            if value.shape not in ((), (1,), (width,), (width, width)):
                raise InputError(
                    f"{type(family).__name__}: expected {name} to fit atoms of width {width}, "
                    f"got shape {tuple(value.shape)}."
                )
            values[name] = value.to(atoms.device)
    values = {**with_values(family, values).guess(atoms), **values}
    with torch.inference_mode(False):
        for name, declared in declarations(family).items():
            value = values.get(name, declared.neutral(atoms))
            value = torch.as_tensor(value, dtype=atoms.dtype, device=atoms.device)
            if value.ndim < 2:
                value = value.expand(width) if declared.ndim else value.reshape(())
            values[name] = value.clone()
    return with_values(family, values)


def _moved(guess: Kind, steps: Mapping[str, Tensor]) -> Kind:
    """Return the family that lies these unconstrained steps away."""
    declared, values = declarations(guess), {}
    for name, step in steps.items():
        constrain = transform_to(declared[name].constraint)
        values[name] = constrain(constrain.inv(getattr(guess, name)) + step)
    if isinstance(guess, NormalInverseWishart) and "degrees_of_freedom" in steps:
        # Above D + 1, Σ has a mean. A learned Ψ keeps pace with ν, or the two form a narrow ridge.
        least, before = len(guess.mean) + 1, guess.degrees_of_freedom
        values["degrees_of_freedom"] = least + (before - least) * steps["degrees_of_freedom"].exp()
        if "scale" in steps:
            values["scale"] = values["scale"] * (values["degrees_of_freedom"] / before)
    return with_values(guess, values)


def _likeliest_draws(family: DirichletMultinomial, shares: Tensor, owners: Tensor) -> float:
    """Find the draws at which pairs of neighbours look most like pairs of copies.

    The statistics depend on the draws, so these cannot be refitted during the search. Only
    pairs are scored, since `fuse_likeliest` would make a whole search for each of 16 levels.
    """
    pairs = nearest_pairs(shares.sqrt(), owners)[::2]
    if len(pairs) == 0:
        return MAX_DRAWS**0.5
    first, second = shares[pairs].unbind(1)
    least = max(2.0, float(family.concentration.sum()))
    candidates = [min(least * 2**power, MAX_DRAWS) for power in range(16)]
    evidence = []
    for draws in candidates:
        both, *apart = (
            family.log_normalizer(shares, draws * x) for x in (first + second, first, second)
        )
        empty = family.log_normalizer(shares, torch.zeros_like(first[0]))
        evidence.append(both + empty - sum(apart))
    best, choices = torch.stack(evidence).max(0)
    # A pair that is plausible at no number of draws says nothing about the noise.
    choices = choices[best > math.log(len(shares))].sort().values
    # Nearest neighbours are closer than most copies are, so go by the loosest quarter of them.
    return candidates[int(choices[len(choices) // 4]) if len(choices) else -1]
