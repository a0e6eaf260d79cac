"""The last round of the exact modes: sums over all the rows, at the fused points."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torch_spahm._rounds.stages import Record
from torch_spahm.aggregation import Arrays, Sum
from torch_spahm.gp._maths.hyperprior import Hyperprior, likeliest_noise
from torch_spahm.gp._maths.posterior import Basis
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.search import basis_at, position_of
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._messages import REFINE, Layout, check_sums, on_device, read_sums, write_sums
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._result.fused import FusedGP, write_fused

if TYPE_CHECKING:
    from torch_spahm.gp._aggregator import GPAggregator


@dataclass(frozen=True)
class Pending(Record):
    position: Tensor  # the hyperparameters and then the points, (P + L·D,)
    fit_noise: Tensor  # whether to learn it, or to keep the one that all the sites gave


def begin(basis: Basis, fit_noise: bool) -> dict[str, Tensor]:
    """Return the state that asks for sums at `basis`."""
    return Pending(position_of(basis), torch.tensor(fit_noise)).write()


def final_sums(server: "GPAggregator") -> Sum:
    def finish(state: Arrays, total: Arrays) -> Arrays:
        device = server.device or total["gram"].device
        step = partial(likeliest_noise, hyperprior=Hyperprior.find(state, device))
        pending, state = Pending.read(state, device), on_device(state, device)
        basis = basis_at(server._prior_of(state), pending.position)
        sums = read_sums(on_device(total, device))
        noise = state.get("noise", torch.ones_like(sums.misfit))  # known noise is in the sums
        sums = sums.scaled(noise)
        noise = sums.best_noise(noise, step) if pending.fit_noise else noise
        posterior = sums.posterior(basis, noise)
        fused = FusedGP(posterior, noise if "noise" in state else None)
        bound = sums.bound(posterior.mean, posterior.root, noise) / sums.num_rows
        return write_fused(fused) | {"bound": bound}

    return Sum(
        "sums",
        request=_request,
        statistics=_statistics,
        check=lambda shared, sums: check_sums(sums, Layout.of(shared), len(shared["points"])),
        features=lambda shared: len(shared["points"]),
        finish=finish,
        like=REFINE,
    )


def _request(state: Arrays) -> Arrays:
    own, points = Pending.read(state).position.tensor_split([len(state["hyperparameters"])])
    asked = {k: state[k] for k in ("mode", "blueprint", "noise", "between") if k in state}
    return asked | {"hyperparameters": own, "points": points.reshape(len(state["atoms"]), -1)}


def _statistics(site: Local, shared: Arrays) -> Arrays:
    """Rows are weighted by their precision, which frees the sums of the targets' units."""
    shared = on_device(shared, site.view.device)
    prior = Prior.from_blueprint(shared["blueprint"], shared["hyperparameters"], site.like(shared))
    rows = site.observations(None, shared)
    return write_sums(row_sums(Basis(prior, shared["points"]), *rows))
