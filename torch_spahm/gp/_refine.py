"""The server's half of a round of refinement: partitioned variational inference (Bui et al. 2018).

Each client's new factor takes the place of its last, so its rows count once however many rounds
there are. The server then learns the kernel and the points on the factors, as on pseudo-data.

A factor on the fused points alone says nothing of where else they might go, so the clients are
asked about as many spare points again. What even those miss is put right to first order by the
clients' exact gradients. So the search comes to rest only where the pooled bound is stationary.
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm.aggregation import Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._factors import Factor, condition, merged
from torch_spahm.gp._fused import FusedGP, read_fused, write_fused
from torch_spahm.gp._messages import Layout, check_sums, on_device, read_factor, read_sums
from torch_spahm.gp._metric import shortened
from torch_spahm.gp._points import enlarged
from torch_spahm.gp._posterior import Basis, Posterior
from torch_spahm.gp._prior import Prior
from torch_spahm.gp._search import ascend, basis_at, point_scale, position_of
from torch_spahm.gp._sums import gradient_of, total

_NEXT = "_next/"
_FACTOR = ("points", "root", "targets")
_MOST_SPARE = 500
_LEAST_SPARE = 30
_FIRST_REACH = 0.5
_SURVEY = 1.5
_WIDE = 1
_SLOPE = 1
_HYPER = 1
_MOMENTUM = 0.6
_GROW, _SHRINK = 1.2, 0.5
# A factor has no terms between classes, which leaves out up to half of a softmax's curvature. For
# curvatures from 1 to 2 times those assumed, the fastest step is 2 / (1 + 2).
_DAMPING = 2 / 3


def begin(
    fused: FusedGP, candidates: Tensor, scale: Tensor, limits: Tensor, move_points: bool
) -> Arrays:
    """Return the state that the first round of refinement starts from.

    Args:
        candidates: The clients' own points, (C, D), from which the spare points are chosen.
        scale: Each hyperparameter's natural step, (P,).
        limits: The least and the most that each may be, (2, P).
    """
    posterior = fused._posterior
    count = posterior.basis.points.numel()
    reach = torch.cat([torch.ones_like(scale), scale.new_full((count,), move_points)])
    first = Factor.of_posterior(posterior)
    return {
        "_refined": torch.tensor(0),
        "_candidates": candidates,
        "_hyperparameter_scale": scale,
        "_limits": limits,
        "_reach": _FIRST_REACH * reach,
        "_move": torch.zeros_like(reach),
        **_remember(first),
        **_ask_about(fused, candidates, shortened(fused._prior, candidates, _SURVEY)),
    }


def request(state: Arrays) -> Arrays:
    """Return the model to refine, with its ``"spare_points"`` and the number of this ``"step"``."""
    asked = {k.removeprefix(_NEXT): v for k, v in state.items() if k.startswith(_NEXT)}
    return asked | {"step": state["_refined"]}


def check(state: Arrays, reply: Arrays, layout: Layout) -> None:
    asked = on_device(request(state), reply["gram"].device if "gram" in reply else None)
    points = torch.cat([layout.points(asked["atoms"]), asked["spare_points"]])
    check_sums(reply, layout, len(points))
    echoed = {k: asked[k] for k in ("basis", "noise", "step") if k in asked}
    shapes = {"gradient": tuple(state["_move"].shape)}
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

    def at_shared_noise(factor: Factor, reply: Arrays) -> tuple[Factor, Tensor | float]:
        weight = reply["noise"] / noise if noise is not None and "noise" in reply else 1.0
        return factor.weighted(weight), weight

    factors = [at_shared_noise(read_factor(r, layout), r)[0] for r in replies if "step" not in r]
    slope = torch.zeros_like(state["_move"])
    refined.sort(key=lambda reply: (int(reply["step"]), reply["misfit"].tolist()))
    for step, answers in groupby(refined, key=lambda reply: int(reply["step"])):
        first, *_ = group = list(answers)
        there = Basis(prior.at(first["basis"]), first["points"])
        factor = Factor.of_sums(there, total(map(read_sums, group)))
        factors.append(at_shared_noise(factor, first)[0])
        if step == state["_refined"] > 0 and moves:
            exact = torch.stack([reply["gradient"] for reply in group]).sum(0)
            weight = torch.as_tensor(at_shared_noise(factor, first)[1]).mean()
            slope = _SLOPE * weight * (exact - _gradient(current, factor))
    if damped:
        last = Factor(*(state[f"_factor/{name}"] for name in _FACTOR))
        factors = [*(f.weighted(_DAMPING) for f in factors), last.weighted(1 - _DAMPING)]
    rich = Basis(basis.prior, torch.cat([basis.points, asked["spare_points"]]))
    evidence = factors[0] if len(factors) == 1 and refined else merged(rich, factors)

    fused = FusedGP(condition(basis, [evidence])[0], noise)
    state = {**state, **write_fused(fused), "_refined": state["_refined"] + 1}
    if not moves:
        return state
    moved, steps = _step(state, basis, evidence, slope)
    following = FusedGP(condition(moved, [evidence])[0], noise)
    asked = _ask_about(following, state["_candidates"], moved.prior.hyperparameters)
    return state | steps | _remember(evidence) | asked


def _step(state: Arrays, basis: Basis, evidence: Factor, slope: Tensor) -> tuple[Basis, Arrays]:
    """Climb within a trust region, which narrows along each coordinate that turns back."""
    position, size = position_of(basis), len(basis.prior.hyperparameters)
    scale = torch.cat([state["_hyperparameter_scale"], point_scale(basis)])
    reach = state["_reach"] * (_WIDE / _FIRST_REACH if state["_refined"] == 1 else 1)
    if state["_refined"] > 1:
        reach[:size] *= _HYPER
    box = torch.stack([position - reach * scale, position + reach * scale])
    box[:, :size] = box[:, :size].clamp(*state["_limits"])
    moved = ascend(basis.prior, [position], [evidence], scale, box, slope)
    # The factors overstate what is lost by moving, so steps fall short: momentum makes that up.
    move = position_of(moved) - position
    onward = _MOMENTUM * state["_move"] * (move * state["_move"] > 0) * (state["_refined"] > 2)
    moved = basis_at(basis.prior, (position + move + onward).clamp(*box))
    move = position_of(moved) - position
    reach = state["_reach"] * torch.where(move * state["_move"] < 0, _SHRINK, _GROW)
    return moved, {"_move": move, "_reach": reach.clamp_max(_FIRST_REACH)}


def _gradient(posterior: Posterior, factor: Factor) -> Tensor:
    """Return what `row_gradient` would, if the factor were all there is to the rows."""
    prior = posterior.basis.prior.tracking_gradient()
    points = posterior.basis.points.clone().requires_grad_()
    with torch.enable_grad():
        sums = factor.sums(Basis(prior, points))
        sums.bound(posterior, torch.ones_like(sums.misfit)).backward()
    return gradient_of(prior, points)


def _pooled_noise(replies: Sequence[Arrays]) -> Tensor:
    """Take one step of EM: the mean, over all the rows, of the expected squared error."""
    errors = torch.stack([reply["squared_error"] for reply in replies]).sort(0).values
    return errors.sum(0) / sum(reply["num_rows"] for reply in replies)


def _remember(factor: Factor) -> Arrays:
    return {f"_factor/{name}": getattr(factor, name) for name in _FACTOR}


def _ask_about(fused: FusedGP, candidates: Tensor, hyperparameters: Tensor) -> Arrays:
    points = fused.inducing_points
    count = len(points) + min(max(len(points), _LEAST_SPARE), _MOST_SPARE)
    spare = enlarged(fused._prior.at(hyperparameters), points, candidates, count)[len(points) :]
    asked = write_fused(fused) | {"spare_points": spare, "basis": hyperparameters}
    return {_NEXT + name: value for name, value in asked.items()}
