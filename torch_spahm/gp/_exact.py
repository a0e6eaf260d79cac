"""The server's rounds after the match: exact sums, and ascent on the bound that they give.

A position is one vector: the hyperparameters, then the points. The public part of the state is
always the best position so far, so a run may stop after any round.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_spahm.aggregation import Arrays
from torch_spahm.gp._fused import FusedGP, write_fused
from torch_spahm.gp._messages import GRADIENT, SUMS
from torch_spahm.gp._posterior import Basis
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._search import Rprop, position_of
from torch_spahm.gp._sums import Sums

_LATEST = "_latest/"


def begin(basis: Basis, scale: Tensor, move_points: bool) -> Arrays:
    """Return the state that asks for sums at `basis`. `scale` (P,) is the kernel's steps."""
    points = basis.points
    reach = (points.std(0, correction=0) * move_points).expand_as(points)
    scale = torch.cat([scale, reach.reshape(-1)])
    return {
        "_position": position_of(basis),
        "_scale": scale,
        **_write(Rprop.begin(scale)),
        "_rounds": torch.tensor(0),
    }


def next_stage(state: Arrays, learning_steps: int) -> str | None:
    if state["_rounds"] > 2 * learning_steps:
        return None
    return GRADIENT if state["_rounds"] % 2 else SUMS


def is_last(state: Arrays, learning_steps: int) -> bool:
    return bool(state["_rounds"] == 2 * learning_steps)


def request(stage: str, state: Arrays) -> Arrays:
    if stage == GRADIENT:
        return {k.removeprefix(_LATEST): v for k, v in state.items() if k.startswith(_LATEST)}
    hyperparameters, points = _position(state)
    return {"blueprint": state["blueprint"], "hyperparameters": hyperparameters, "points": points}


def take_sums(state: Arrays, prior: Prior, sums: Sums) -> Arrays:
    """Solve for the posterior at this position, and publish it if its bound is the best yet."""
    hyperparameters, points = _position(state)
    basis = Basis(prior.at(hyperparameters), points)
    noise = state.get("noise", torch.ones_like(sums.misfit))  # known noise is in the sums already
    noise = sums.best_noise(basis, noise) if state["_fit_noise"] else noise
    posterior = sums.posterior(basis, noise)
    bound = sums.bound(posterior, noise) / sums.num_rows
    fused = write_fused(FusedGP(posterior, noise if "noise" in state else None))
    updated = {**state, "_rounds": state["_rounds"] + 1}
    updated |= {_LATEST + name: value for name, value in fused.items()}
    if "bound" not in state or bound > state["bound"]:
        updated |= fused | {"bound": bound}
    return updated


def take_gradients(state: Arrays, gradients: Sequence[Tensor]) -> Arrays:
    steps = Rprop(state["_step"], state["_direction"]).after(torch.stack(list(gradients)).sum(0))
    return {
        **state,
        **_write(steps),
        "_position": state["_position"] + steps.move * state["_scale"],
        "_rounds": state["_rounds"] + 1,
    }


def _write(steps: Rprop) -> Arrays:
    return {"_step": steps.step, "_direction": steps.direction}


def _position(state: Arrays) -> tuple[Tensor, Tensor]:
    hyperparameters, points = state["_position"].tensor_split([len(state["hyperparameters"])])
    return hyperparameters, points.reshape(len(state["atoms"]), -1)
