"""The client's half of every mode."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm.aggregation import MATCH, Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp._factors import Factor
from torch_spahm.gp._fused import FusedGP, read_fused, value_noise, write_prior
from torch_spahm.gp._messages import (
    GRADIENT,
    MODES,
    SUMS,
    Layout,
    on_device,
    write_factor,
    write_sums,
)
from torch_spahm.gp._models import open_model
from torch_spahm.gp._personal import PersonalGP
from torch_spahm.gp._posterior import CHUNK, Basis
from torch_spahm.gp._prior import Prior, decode
from torch_spahm.gp._rows import as_rows
from torch_spahm.gp._sums import row_gradient, row_sums


class PrivacyWarning(UserWarning):
    """A client is about to send inducing points that are rows of its training inputs."""


class GPClient:
    """Answers a `GPAggregator` for one trained model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A trained sparse GP.
        x: Its training inputs, (N, D). The exact and personal modes need the rows, and every mode
            checks that it sends none. SGPR and BoTorch models hold their own.
        y: Its training targets, (N,) or (N, T).
        likelihood: Its likelihood, if the model does not hold it.
    """

    def __init__(self, model: Any, x: Any = None, y: Any = None, *, likelihood: Any = None) -> None:
        self._view = view = open_model(model, likelihood)
        view.require_fusable()
        if (x is None) != (y is None):
            raise InputError("Expected both x and y, or neither.")
        rows = view.stored_rows() if x is None else (x, y)
        self._rows = None
        if rows is not None:
            x, y = as_rows(rows[0], rows[1], view.width, view.tasks)
            self._rows = x.to(view.device), y.to(view.device)

    def reply(self, stage: str, shared: Arrays) -> Arrays:
        """Answer the server's request for `stage`."""
        shared = on_device(shared, self._view.device)
        if stage == MATCH:
            return self._upload(_mode_of(shared))
        if stage == SUMS:
            like = self._like(shared)
            prior = Prior.from_blueprint(shared["blueprint"], shared["hyperparameters"], like)
            return write_sums(row_sums(Basis(prior, shared["points"]), *self._rows_for(shared)))
        if stage == GRADIENT:
            posterior = read_fused(shared, self._like(shared))._posterior
            return {"gradient": row_gradient(posterior, shared["noise"], *self._rows_for(shared))}
        raise InputError(f"Expected the stage {MATCH!r}, {SUMS!r} or {GRADIENT!r}, got {stage!r}.")

    def predictor(self, result: Arrays, *, seed: int = 0) -> FusedGP | PersonalGP:
        """Build what this client should predict with, from the server's result.

        In the paper's mode that is the fused points and values under the client's own kernel and
        noise. In the personal mode it is a `PersonalGP`, fitted now with `seed`. Otherwise it is
        the fused GP itself.
        """
        view, mode = self._view, _mode_of(result)
        result, prior = on_device(result, view.device), view.prior()
        if mode == "paper":
            result |= write_prior(prior, result["atoms"][:, : view.width], view.noise)
        fused = read_fused(result, prior)
        if mode != "personal":
            return fused
        x, y = self._require_rows()
        return PersonalGP.fit(fused, x, y.movedim(-1, 0), seed=seed)

    def _upload(self, mode: str) -> Arrays:
        view = self._view
        posterior, noise = view.posterior(), view.noise
        prior, points = posterior.basis.prior, posterior.basis.points
        if not getattr(view.holder, "variational_params_initialized", True):
            raise InputError("Expected a trained model, got one that has never been called.")
        if mode in ("exact", "personal"):
            self._require_rows()
        listed = points.reshape(-1, view.width)
        self._warn_of_raw_rows(listed)
        atoms = Layout(view.width, view.tasks).join(listed, posterior.mean_at(listed))
        upload = {"atoms": atoms, **write_prior(prior, listed, noise)}
        if mode == "paper":
            return upload
        if posterior.root.any():
            return upload | write_factor(Factor.of_posterior(posterior))
        warnings.warn(
            "DeltaVariationalDistribution has no covariance, so each inducing value counts as one "
            "noisy observation, and the fused variances will be rough.",
            stacklevel=3,
        )
        variance = value_noise(prior, points, noise)[..., None]
        return upload | write_factor(Factor.of_values(points, posterior.mean_at(points), variance))

    def _like(self, request: Arrays) -> Prior | None:
        """Read this client's own prior only if the request's cannot be built without it."""
        return self._view.prior() if "custom" in decode(request["blueprint"]) else None

    def _rows_for(self, request: Arrays) -> tuple[Tensor, Tensor]:
        """Return the rows, or the same random sample of them every time that one is asked for."""
        x, y = self._require_rows()
        if len(x) <= (most := int(request.get("max_rows", len(x)))):
            return x, y
        chosen = np.random.default_rng(0).choice(len(x), most, replace=False)
        return x[chosen], y[..., chosen]

    def _require_rows(self) -> tuple[Tensor, Tensor]:
        if self._view.noise is None:
            found = type(self._view.likelihood).__name__ if self._view.likelihood else "none"
            raise InputError(
                "The exact and personal modes need a Gaussian likelihood with one noise level, "
                f"got {found}. Pass the model's likelihood, or use mode='posterior'."
            )
        if self._rows is None:
            raise InputError("The exact and personal modes need the client's rows: pass x and y.")
        return self._rows

    def _warn_of_raw_rows(self, points: Tensor) -> None:
        if self._rows is None:
            return
        x = self._rows[0]
        tolerance = 1e-4 * x.std(0, correction=0) + 1e-6 * x.abs().amax(0) + 1e-300
        is_row = torch.zeros(len(points), dtype=torch.bool, device=points.device)
        for rows in x.split(CHUNK):
            is_row |= (torch.cdist(points / tolerance, rows / tolerance, p=torch.inf) < 1).any(1)
        if is_row.any():
            warnings.warn(
                f"{int(is_row.sum())} of this model's {len(points)} inducing points are rows of "
                "its training inputs, and will be sent to the server. Start them elsewhere, such "
                "as on a grid or at averages of rows.",
                PrivacyWarning,
                stacklevel=4,
            )


def _mode_of(shared: Arrays) -> str:
    if "mode" not in shared or int(shared["mode"]) not in range(len(MODES)):
        raise InputError(
            f"Expected a message from a GPAggregator, got the arrays {sorted(shared)}. "
            "Give the server's strategy aggregator=GPAggregator(...)."
        )
    return MODES[int(shared["mode"])]
