"""A round of refinement: partitioned variational inference (Bui et al. 2018), as one sum.

Each site takes a whole natural-gradient step on its own bound, with the others' factors as the
prior. They cancel out of such a step, so the total of the new factors replaces the last total, and
rows count once however many rounds there are. The server then learns the kernel and the points on
that total, as on pseudo-data.

A factor on the fused points alone says nothing of where else they might go, so the sites are
asked about spare points too. What even those miss of the kernel is put right to first order
by the sites' exact gradients. For the points, those gradients do more harm than good.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_spahm._checks import require_shapes
from torch_spahm._rounds.aggregator import public
from torch_spahm._rounds.stages import Record
from torch_spahm.aggregation import Arrays, Shared, Sum
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.factors import Factor, condition, merged
from torch_spahm.gp._maths.hyperprior import Hyperprior, likeliest_noise
from torch_spahm.gp._maths.metric import shortened
from torch_spahm.gp._maths.points import enlarged
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.search import ascend, hyperparameter_scale, point_scale, position_of
from torch_spahm.gp._maths.sums import row_gradient, row_sums
from torch_spahm.gp._messages import REFINE, Layout, check_sums, on_device, read_sums, write_sums
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._modes import WIDEST
from torch_spahm.gp._result.fused import FusedGP, read_fused, write_fused
from torch_spahm.gp._stages import sums as final
from torch_spahm.gp._stages.pace import Pace
from torch_spahm.gp._stages.placing import Search

if TYPE_CHECKING:
    from torch_spahm.gp._aggregator import GPAggregator

_NEXT = "_next/"  # the model to refine, with its spare points and the hyperparameters of the sums
_LEAST_SPARE, _MOST_SPARE = 30, 800
_SURVEY = 3.0  # the longest lengthscale of the first round's sums, in standard deviations
_FIRST_REACH, _REACH = 1.0, 0.5  # of the trust region, in natural steps
_GROW, _SHRINK = 1.2, 0.5
# A factor has no terms between classes, which leaves out up to half of a softmax's curvature. For
# curvatures from 1 to 2 times those assumed, the fastest step is 2 / (1 + 2).
_DAMPING = 2 / 3
_HALVINGS = 8
_EQUATIONS = "_equations_left"


@dataclass(frozen=True)
class Refinement(Record):
    """A position is the P hyperparameters and then the L·D coordinates of the points."""

    refined: Tensor  # rounds so far
    candidates: Tensor  # the sites' own points, (C, D), from which the spare points are chosen
    num_spare: Tensor
    evaluations: Tensor
    hyperparameter_scale: Tensor  # natural steps, (P,)
    limits: Tensor  # (2, P)
    reach: Tensor  # of the trust region along each coordinate of a position
    move: Tensor  # the last change of position
    share: Tensor  # of new evidence, when it is damped
    shift: Tensor  # the last change of the mean at the candidates, when it is damped


@dataclass(frozen=True)
class Evidence(Factor, Record):
    """All that the rows have said so far."""

    _PREFIX = "_factor/"


def begin(server: "GPAggregator", fused: FusedGP, search: Search, room: float) -> dict[str, Tensor]:
    """Return the state that the first round starts from.

    That round's sums are taken under short lengthscales. Sums under long ones hold nothing of the
    finer structure that only all the sites together may be able to see.
    """
    plan, points = server._asks.plan, fused.inducing_points
    assert plan is not None
    scale = hyperparameter_scale(fused._prior, search.hyperparameters)
    moves = scale.new_full((points.numel(),), server.points is None and search.moves)
    reach = torch.cat([torch.ones_like(scale), moves])
    spare, most = (
        int(min(max(share * len(points), _LEAST_SPARE), _MOST_SPARE, max(room - len(points), 0)))
        for share in (plan.spare, WIDEST)
    )
    own = Refinement(
        refined=torch.tensor(0),
        candidates=search.points,
        num_spare=torch.tensor(spare),
        evaluations=torch.tensor(plan.evaluations),
        hyperparameter_scale=scale,
        limits=search.limits,
        reach=_FIRST_REACH * reach,
        move=torch.zeros_like(reach),
        share=scale.new_tensor(_DAMPING),
        shift=scale.new_zeros(()),
    )
    survey = fused._prior.at(shortened(fused._prior, search.points, _SURVEY).clamp(*search.limits))
    state = _next_state(own, Factor.of_posterior(fused._posterior), fused, survey, spare)
    if fused.noise is not None:  # labels and counts need their rounds to reach a posterior at all
        state[_EQUATIONS] = torch.tensor(2.0 * room - len(points))  # less the final sums'
    pace = Pace.begin(fused._prior.hyperparameters, most)
    return state | pace.write() if server._asks.is_exact else state


def refine(server: "GPAggregator") -> Sum:
    def request(state: Arrays) -> Arrays:
        asked = {k.removeprefix(_NEXT): v for k, v in state.items() if k.startswith(_NEXT)}
        if server.learning_rows is not None and server._asks.is_exact:
            asked["max_rows"] = torch.tensor(server.learning_rows)
        return public(state) | asked | {"step": Refinement.read(state).refined}

    def finish(state: Arrays, total: Arrays) -> Arrays:
        device = server.device or total["gram"].device
        asked, total = on_device(request(state), device), on_device(total, device)
        left = {_EQUATIONS: state[_EQUATIONS] - _size(asked)} if _EQUATIONS in state else {}
        return {**_finish(state, asked, server._prior_of(asked), total), **left}

    return Sum(
        REFINE, request=request, statistics=_statistics, features=_size, check=_check, finish=finish
    )


def is_spent(state: Arrays) -> bool:
    """Whether one more total would bring the equations in the targets too near to their number."""
    if _EQUATIONS not in state:
        return False
    return len(state["atoms"]) + len(state[_NEXT + "spare_points"]) > float(state[_EQUATIONS])


def _statistics(site: Local | FusedGP, shared: Shared) -> Arrays:
    """Return a site's new factor, as sums at the fused and the spare points."""
    if isinstance(site, FusedGP):
        return _of_fused(site, on_device(shared, site.counts.device))
    asked = on_device(shared, site.view.device)
    posterior, basis = _read_request(asked, site.like(asked))
    count = len(site.require_rows()[0])
    chosen = shared.policy._sample(count, int(asked.get("max_rows", count)), shared.least_share)
    x, y, precision = site.observations(posterior, asked, chosen)
    gradient = torch.zeros_like(asked["basis"])
    if asked["step"] > 0:  # the server's first step is too long for a tangent
        gradient = row_gradient(posterior, x, y, precision)[: len(gradient)]
    statistics = write_sums(row_sums(basis, x, y, precision)) | {"gradient": gradient}
    if "noise" in asked:
        error = (y - posterior.mean_at(x)).square() + posterior.variance_at(x)
        statistics["squared_error"] = error.sum(-1) / asked["noise"]
    return statistics


def _of_fused(fused: FusedGP, asked: Arrays) -> Arrays:
    """Answer for the clients in a fused GP, whose factor never changes and has no rows."""
    posterior, basis = _read_request(asked, fused._prior)
    factor = Factor.of_posterior(fused._posterior)
    if fused.noise is not None and "noise" in asked:
        factor = factor.weighted(fused.noise / asked["noise"])
    sums = factor.sums(basis)
    statistics = write_sums(sums._replace(num_rows=0 * sums.num_rows))
    statistics["gradient"] = _gradient(posterior, factor)
    return statistics | ({"squared_error": 0 * sums.misfit} if "noise" in asked else {})


def _read_request(asked: Arrays, like: Prior | None) -> tuple[Posterior, Basis]:
    """Return the posterior to refine, and the basis of the sums."""
    posterior = read_fused(asked, like)._posterior
    points = torch.cat([posterior.basis.points, asked["spare_points"]])
    return posterior, Basis(posterior.basis.prior.at(asked["basis"]), points)


def _size(asked: Arrays) -> int:
    return len(asked["atoms"]) + len(asked["spare_points"])


def _check(asked: Arrays, statistics: Arrays) -> None:
    layout = Layout.of(asked)
    check_sums(statistics, layout, _size(asked))
    require_shapes(statistics, {"gradient": tuple(asked["basis"].shape)})
    if "noise" in asked:
        require_shapes(statistics, {"squared_error": layout.tasks})
        if (statistics["squared_error"] < 0).any():
            raise InputError("squared_error: expected a sum of at least 0")


def _finish(state: Arrays, asked: Arrays, prior: Prior, total: Arrays) -> Arrays:
    """Publish the posterior given the total, and take a step."""
    device = total["gram"].device
    own, last = Refinement.read(state, device), Evidence.read(state, device)
    hyperprior, pace = Hyperprior.find(state, device), Pace.find(state, device)
    current, there = _read_request(asked, prior)
    basis, noise = current.basis, asked.get("noise")
    evidence, weight = Factor.of_sums(there, read_sums(total)), basis.points.new_ones(())
    slope = torch.zeros_like(prior.hyperparameters)
    if own.refined > 0:
        slope = total["gradient"] - _gradient(current, evidence)
    if noise is not None and total["num_rows"] > 0:  # one step of EM
        error = noise * total["squared_error"]
        weight = noise / likeliest_noise(error, total["num_rows"], hyperprior)
        noise, evidence = noise / weight, evidence.weighted(weight)
    if noise is None and "known_noise" not in asked:
        own, evidence = _damp(own, current, evidence, last, asked["spare_points"])

    own = replace(own, refined=own.refined + 1)
    own, moved = _step(own, basis, evidence, weight.mean() * slope, hyperprior)
    (before, low), (after, high) = (condition(each, [evidence]) for each in (basis, moved))
    # The survey's sums suit the kernel learned from them better than the old.
    fused = FusedGP(before if own.refined > 1 else after, noise)
    spare = int(own.num_spare)
    if pace is not None:
        gain = high - low + slope @ (moved.prior.hyperparameters - prior.hyperparameters)
        pace, ahead = pace.after(moved, gain, total["num_rows"] * weight.numel(), own.limits)
        if pace.is_brisk:  # then points that turn back have not overshot: their ground has moved
            reach, size = own.reach.clone(), len(slope)
            reach[size:] = _REACH * (reach[size:] > 0)
            own, spare = replace(own, reach=reach), int(pace.most_spare)
            after = condition(ahead, [evidence])[0]
    state = _next_state(own, evidence, FusedGP(after, noise), after.basis.prior, spare)
    state |= pace.write() if pace else {}
    return state | write_fused(fused) | final.begin(moved, noise is not None)


def _damp(
    own: Refinement, current: Posterior, new: Factor, last: Factor, spare: Tensor
) -> tuple[Refinement, Factor]:
    """Mix new evidence with that so far, since it is only right near the `current` q.

    Its share is halved until the mean moves by under a prior deviation. If the mean turns back,
    the next round starts from half the share.
    """
    basis, probes = current.basis, own.candidates
    before, deviation = current.mean_at(probes), basis.prior.variance(probes).sqrt()
    for attempt in range(_HALVINGS):
        part = own.share * _SHRINK**attempt
        mixed = [new.weighted(part), last.weighted(1 - part)]
        shift = (condition(basis, mixed)[0].mean_at(probes) - before) / deviation.clamp_min(1e-150)
        if shift.square().mean() < 1:
            break
    turns_back = (shift * own.shift).sum() < -own.shift.square().sum() / 2
    share = (own.share * torch.where(turns_back, _SHRINK, _GROW)).clamp_max(_DAMPING)
    rich = Basis(basis.prior, torch.cat([basis.points, spare]))
    return replace(own, shift=shift, share=share), merged(rich, mixed)


def _step(
    own: Refinement, basis: Basis, evidence: Factor, slope: Tensor, hyperprior: Hyperprior | None
) -> tuple[Refinement, Basis]:
    """Climb within a trust region, which narrows along each coordinate that turns back."""
    position, size = position_of(basis), len(basis.prior.hyperparameters)
    scale = torch.cat([own.hyperparameter_scale, point_scale(basis)])
    box = torch.stack([position - own.reach * scale, position + own.reach * scale])
    box[:, :size] = box[:, :size].clamp(*own.limits)
    slope = torch.cat([slope, torch.zeros_like(position[size:])])
    last = own.move if own.refined > 1 else None
    moved = ascend(
        basis.prior,
        [position],
        [evidence],
        scale,
        box,
        slope,
        int(own.evaluations),
        hyperprior,
        last,
    )
    move = position_of(moved) - position
    reach = own.reach * torch.where(move * own.move < 0, _SHRINK, _GROW)
    return replace(own, move=move, reach=reach.clamp_max(_REACH)), moved


def _gradient(posterior: Posterior, factor: Factor) -> Tensor:
    """Return the gradient (P,) that the sites would send, if their rows were only the factor."""
    prior = posterior.basis.prior.tracking_gradient()
    if len(prior.hyperparameters):
        with torch.enable_grad():
            sums = factor.sums(Basis(prior, posterior.basis.points))
            sums.bound(posterior.mean, posterior.root, torch.ones_like(sums.misfit)).backward()
    return prior.gradient


def _next_state(
    own: Refinement, evidence: Factor, fused: FusedGP, prior: Prior, spare: int
) -> dict[str, Tensor]:
    """Choose the spare points of the round that refines `fused`, by sums under `prior`."""
    points = fused.inducing_points
    every = enlarged(prior, points, own.candidates, len(points) + spare)
    asked = write_fused(fused) | {
        "spare_points": every[len(points) :],
        "basis": prior.hyperparameters,
    }
    kept = Evidence(evidence.points, evidence.root, evidence.targets)
    return own.write() | kept.write() | {_NEXT + name: value for name, value in asked.items()}
