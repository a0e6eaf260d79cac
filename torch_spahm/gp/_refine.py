"""The server's half of a round of refinement: partitioned variational inference (Bui et al. 2018).

Each client's new factor takes the place of its last, so its rows count once however many rounds
there are. The server then learns the kernel and the points on the factors, as on pseudo-data.

A factor on the fused points alone says nothing of where else they might go, so the clients are
asked about spare points too. What even those miss of the kernel is put right to first order
by the clients' exact gradients. For the points, those gradients do more harm than good.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._factors import Factor, condition, merged
from torch_spahm.gp._fused import FusedGP, read_fused, write_fused
from torch_spahm.gp._messages import (
    EXACT_MODES,
    Layout,
    check_sums,
    on_device,
    read_factor,
    read_sums,
)
from torch_spahm.gp._metric import shortened
from torch_spahm.gp._points import enlarged
from torch_spahm.gp._posterior import Basis, Posterior
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._search import ascend, point_scale, position_of
from torch_spahm.gp._sums import total


class Plan(NamedTuple):
    """How a mode refines. Bytes grow as the square of the points, and time with the evaluations."""

    rounds: int  # by default
    spare: float  # points for each fused one
    evaluations: int  # of the bound, in each of the server's searches


_FEW_ROUNDS = Plan(2, 1.45, 80)
PLANS = {**dict.fromkeys(EXACT_MODES, _FEW_ROUNDS), "refine": Plan(10, 3.0, 40)}

_NEXT = "_next/"
_FACTOR = ("points", "root", "targets")
_LEAST_SPARE, _MOST_SPARE = 30, 800
_SURVEY = 3.0  # the longest lengthscale of the first round's sums, in standard deviations
_FIRST_REACH, _REACH = 1.0, 0.5  # of the trust region, in natural steps
_GROW, _SHRINK = 1.2, 0.5
# A factor has no terms between classes, which leaves out up to half of a softmax's curvature. For
# curvatures from 1 to 2 times those assumed, the fastest step is 2 / (1 + 2).
_DAMPING = 2 / 3
_HALVINGS = 8


def begin(
    fused: FusedGP, candidates: Tensor, scale: Tensor, limits: Tensor, move: bool, plan: Plan
) -> dict[str, Tensor]:
    """Return the state that the first round of refinement starts from.

    That round's sums are taken under short lengthscales. Sums under long ones hold nothing of the
    finer structure that only all the clients together may be able to see.

    Args:
        candidates: The clients' own points, (C, D), from which the spare points are chosen.
        scale: Each hyperparameter's natural step, (P,).
        limits: The least and the most that each may be, (2, P).
        move: Whether to learn the points.
    """
    points = fused.inducing_points
    reach = torch.cat([torch.ones_like(scale), scale.new_full((points.numel(),), move)])
    state = {
        "_refined": torch.tensor(0),
        "_candidates": candidates,
        "_num_spare": torch.tensor(int(plan.spare * len(points))).clamp(_LEAST_SPARE, _MOST_SPARE),
        "_evaluations": torch.tensor(plan.evaluations),
        "_hyperparameter_scale": scale,
        "_limits": limits,
        "_reach": _FIRST_REACH * reach,
        "_move": torch.zeros_like(reach),
        "_share": scale.new_tensor(_DAMPING),
        "_shift": scale.new_zeros(()),
        **_remember(Factor.of_posterior(fused._posterior)),
    }
    survey = shortened(fused._prior, candidates, _SURVEY).clamp(*limits)
    return state | _ask_about(state, fused, survey)


def request(state: Arrays) -> dict[str, Tensor]:
    """Return the model to refine, with its ``"spare_points"`` and the number of this ``"step"``."""
    asked = {k.removeprefix(_NEXT): v for k, v in state.items() if k.startswith(_NEXT)}
    return asked | {"step": state["_refined"]}


def check(state: Arrays, reply: Arrays, layout: Layout) -> None:
    asked = on_device(request(state), reply["gram"].device if "gram" in reply else None)
    points = torch.cat([layout.points(asked["atoms"]), asked["spare_points"]])
    check_sums(reply, layout, len(points))
    echoed = {k: asked[k] for k in ("basis", "noise", "step") if k in asked}
    shapes = {"gradient": tuple(asked["basis"].shape)}
    require_shapes(reply, shapes | ({"squared_error": layout.tasks} if "noise" in asked else {}))
    for name, value in (echoed | {"points": points}).items():
        if name not in reply or not torch.equal(reply[name], value):
            raise InputError(f"{name}: expected the request's own")
    if "noise" in asked and not (reply["squared_error"] > 0).all():
        raise InputError("squared_error: expected a positive sum")


def take_factors(
    state: Arrays, prior: Prior, replies: Sequence[Arrays], moves: bool, damped: bool
) -> Arrays:
    """Publish the posterior given each client's latest factor, and take a step if it `moves`."""
    asked = request(state)
    current = read_fused(asked, prior)._posterior
    basis, layout = current.basis, Layout(prior.width, prior.tasks)
    refined = [reply for reply in replies if "step" in reply]
    noise = _pooled_noise(refined) if "noise" in state and refined else state.get("noise")

    def weight(reply: Arrays) -> Tensor:
        """Bring a factor from the noise that it was made with to the shared one."""
        if noise is None or "noise" not in reply:
            return basis.points.new_ones(())
        return reply["noise"] / noise

    factors = [read_factor(r, layout).weighted(weight(r)) for r in replies if "step" not in r]
    slope = torch.zeros_like(prior.hyperparameters)
    refined.sort(key=lambda reply: (int(reply["step"]), reply["misfit"].tolist()))
    for step, answers in groupby(refined, key=lambda reply: int(reply["step"])):
        first, *_ = group = list(answers)
        there = Basis(prior.at(first["basis"]), first["points"])
        factor = Factor.of_sums(there, total(map(read_sums, group)))
        factors.append(factor.weighted(weight(first)))
        if step == state["_refined"] > 0 and moves:  # the first step is too long for a tangent
            exact = torch.stack([reply["gradient"] for reply in group]).sum(0)
            slope = weight(first).mean() * (exact - _gradient(current, factor))
    if damped:
        state, factors = _damp(state, current, factors)
    rich = Basis(basis.prior, torch.cat([basis.points, asked["spare_points"]]))
    evidence = factors[0] if len(factors) == 1 and refined else merged(rich, factors)

    fused = FusedGP(condition(basis, [evidence])[0], noise)
    state = {**state, **write_fused(fused), "_refined": state["_refined"] + 1}
    is_survey = state["_refined"] == 1
    if not (moves or is_survey):
        return state
    moved, steps = _step(state, basis, evidence, slope)
    following = FusedGP(condition(moved, [evidence])[0], noise)
    if is_survey:  # whose sums suit the kernel that was learned from them better than the old one
        state |= write_fused(following)
    return {**state, **steps, **_remember(evidence), **_ask_about(state, following)}


def _damp(state: Arrays, current: Posterior, factors: list[Factor]) -> tuple[Arrays, list[Factor]]:
    """Mix the factors with the evidence so far, since they are only right near the `current` q.

    Their share is halved until the mean moves by under a prior deviation. If the mean turns back,
    the next round starts from half the share.
    """
    last = Factor(*(state[f"_factor/{name}"] for name in _FACTOR))
    basis, probes, share = current.basis, state["_candidates"], state["_share"]
    before, deviation = current.mean_at(probes), basis.prior.variance(probes).sqrt()
    for attempt in range(_HALVINGS):
        part = share * _SHRINK**attempt
        mixed = [*(factor.weighted(part) for factor in factors), last.weighted(1 - part)]
        shift = (condition(basis, mixed)[0].mean_at(probes) - before) / deviation.clamp_min(1e-150)
        if shift.square().mean() < 1:
            break
    turns_back = (shift * state["_shift"]).sum() < -state["_shift"].square().sum() / 2
    share = (share * torch.where(turns_back, _SHRINK, _GROW)).clamp_max(_DAMPING)
    return {**state, "_shift": shift, "_share": share}, mixed


def _step(
    state: Arrays, basis: Basis, evidence: Factor, slope: Tensor
) -> tuple[Basis, dict[str, Tensor]]:
    """Climb within a trust region, which narrows along each coordinate that turns back."""
    position, size = position_of(basis), len(basis.prior.hyperparameters)
    scale = torch.cat([state["_hyperparameter_scale"], point_scale(basis)])
    reach = state["_reach"]
    box = torch.stack([position - reach * scale, position + reach * scale])
    box[:, :size] = box[:, :size].clamp(*state["_limits"])
    slope = torch.cat([slope, torch.zeros_like(position[size:])])
    budget, last = int(state["_evaluations"]), state["_move"] if state["_refined"] > 1 else None
    moved = ascend(basis.prior, [position], [evidence], scale, box, slope, budget, last)
    move = position_of(moved) - position
    reach = reach * torch.where(move * state["_move"] < 0, _SHRINK, _GROW)
    return moved, {"_move": move, "_reach": reach.clamp_max(_REACH)}


def _gradient(posterior: Posterior, factor: Factor) -> Tensor:
    """Return the gradient (P,) that the clients would send, if their rows were only the factor."""
    prior = posterior.basis.prior.tracking_gradient()
    if len(prior.hyperparameters):
        with torch.enable_grad():
            sums = factor.sums(Basis(prior, posterior.basis.points))
            sums.bound(posterior, torch.ones_like(sums.misfit)).backward()
    return prior.gradient


def _pooled_noise(replies: Sequence[Arrays]) -> Tensor:
    """Take one step of EM: the mean, over all the rows, of the expected squared error."""
    errors = torch.stack([reply["squared_error"] for reply in replies]).sort(0).values
    return errors.sum(0) / sum(reply["num_rows"] for reply in replies)


def _remember(factor: Factor) -> dict[str, Tensor]:
    return {f"_factor/{name}": getattr(factor, name) for name in _FACTOR}


def _ask_about(
    state: Arrays, fused: FusedGP, hyperparameters: Tensor | None = None
) -> dict[str, Tensor]:
    """Choose the spare points, for sums under these `hyperparameters` or else the model's own."""
    points = fused.inducing_points
    prior = fused._prior if hyperparameters is None else fused._prior.at(hyperparameters)
    every = enlarged(prior, points, state["_candidates"], len(points) + int(state["_num_spare"]))
    asked = {"spare_points": every[len(points) :], "basis": prior.hyperparameters}
    return {_NEXT + name: value for name, value in (write_fused(fused) | asked).items()}
