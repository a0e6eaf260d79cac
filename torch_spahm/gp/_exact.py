"""The server's rounds after the match: exact sums, and ascent on the bound that they give.

A position is one vector: the hyperparameters, then the log noise, then the points. The public
part of the state is always the best position so far, so a run may stop after any round.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.aggregation import Arrays
from torch_spahm.gp._ascent import backtrack, propose
from torch_spahm.gp._factors import search_scale
from torch_spahm.gp._fused import FusedGP, write_fused
from torch_spahm.gp._messages import GRADIENT, SUMS
from torch_spahm.gp._posterior import Basis
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._sums import Sums


def begin(basis: Basis, noise: Tensor, hyperparameters: Tensor, move_points: bool) -> Arrays:
    """Return the state that asks for sums at `basis`. `hyperparameters` (J, P) are the clients'."""
    points = basis.points
    # Every row bears on a hyperparameter and few on a point, so their curvatures differ widely.
    reach = points.std(0, correction=0) * len(points) ** 0.5 * move_points
    scale = search_scale(basis.prior, hyperparameters)
    return {
        "_trial": _join(basis.prior.hyperparameters, noise.log(), points),
        "_scale": _join(scale, torch.ones_like(noise), reach.expand_as(points)),
        "_trials": torch.tensor(0),
    }


def next_stage(state: Arrays, learning_steps: int) -> str | None:
    if state["_trials"] > learning_steps:
        return None
    return SUMS if "_trial" in state else GRADIENT


def request_sums(state: Arrays) -> Arrays:
    hyperparameters, _, points = _split(state["_trial"], state)
    return {"blueprint": state["blueprint"], "hyperparameters": hyperparameters, "points": points}


def take_sums(state: Arrays, prior: Prior, sums: Sums) -> Arrays:
    """Publish the trial position's posterior if its bound is the best yet, else step back."""
    hyperparameters, log_noise, points = _split(state["_trial"], state)
    noise = log_noise.exp()
    posterior = sums.posterior(Basis(prior.at(hyperparameters), points), noise)
    bound = sums.bound(posterior, noise) / sums.count
    updated = {**state, "_trials": state["_trials"] + 1}
    if "bound" in state and not bound > state["bound"]:
        return updated | {"_trial": backtrack(state["_accepted"], state["_trial"])}
    accepted = updated.pop("_trial")
    fused = write_fused(FusedGP(posterior, noise))
    return updated | fused | {"bound": bound, "_accepted": accepted, "_rows": sums.count}


def take_gradients(state: Arrays, gradients: Sequence[Tensor]) -> Arrays:
    """Choose the next position to try."""
    scale, accepted = state["_scale"], state["_accepted"]
    latest = {
        "_positions": torch.where(scale > 0, accepted / scale, 0.0),
        "_gradients": torch.stack(list(gradients)).sum(0) * scale / state["_rows"],
    }
    history = {
        name: torch.cat([state[name], row[None]]) if name in state else row[None]
        for name, row in latest.items()
    }
    step = propose(history["_positions"], history["_gradients"]) - latest["_positions"]
    return {**state, **history, "_trial": accepted + step * scale}


def _join(*parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _split(position: Tensor, state: Arrays) -> tuple[Tensor, Tensor, Tensor]:
    noise = state["noise"]
    first, second = len(state["hyperparameters"]), noise.numel()
    hyperparameters, log_noise, points = position.tensor_split([first, first + second])
    return hyperparameters, log_noise.reshape(noise.shape), points.reshape(len(state["atoms"]), -1)
