"""The client's half of every mode."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_spahm._arrays import pack_words
from torch_spahm.aggregation import MATCH, Arrays
from torch_spahm.errors import InputError
from torch_spahm.gp import _upload
from torch_spahm.gp._factors import Factor
from torch_spahm.gp._fine import rounds as fine
from torch_spahm.gp._fused import FusedGP, read_fused
from torch_spahm.gp._linalg import unpack_lower
from torch_spahm.gp._messages import (
    EXACT_MODES,
    GRADIENT,
    MODES,
    NARROW,
    REFINE,
    SUMS,
    on_device,
    write_factor,
    write_prior,
    write_sums,
)
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.likelihoods import known_noise, learned_mixing, require_labels, sites
from torch_spahm.gp._personal import PersonalGP
from torch_spahm.gp._posterior import Basis, Posterior
from torch_spahm.gp._prior import Prior, decode
from torch_spahm.gp._privacy import warn_of_raw_rows
from torch_spahm.gp._rows import as_rows, column_names
from torch_spahm.gp._sums import Sums, row_gradient, row_sums


class GPClient:
    """Answers a `GPAggregator` for one trained model, which it never changes.

    It remembers nothing between messages, so a new one can be made for each.

    Args:
        model: A trained sparse GP.
        x: Its training inputs, (N, D). The exact, personal and refine modes need the rows, and
            every mode checks that it sends none. SGPR and BoTorch models hold their own. A data
            frame's column names are sent too.
        y: Its training targets, (N,) or (N, T). A classifier's are labels from 0, (N,).
        likelihood: Its likelihood, if the model does not hold it.
    """

    def __init__(self, model: Any, x: Any = None, y: Any = None, *, likelihood: Any = None) -> None:
        self._view = view = open_model(model, likelihood)
        view.require_fusable()
        if (x is None) != (y is None):
            raise InputError("Expected both x and y, or neither.")
        self._names = view.feature_names or column_names(x)
        rows = view.stored_rows() if x is None else (x, y)
        self._rows = None
        if rows is not None:
            has_labels = np.ndim(rows[1]) == 1 and not self._is_gaussian
            tasks = () if has_labels else view.tasks
            x, y = as_rows(rows[0], rows[1], view.width, tasks, self._names)
            self._rows = x.to(view.device), y.to(view.device)

    def reply(self, stage: str, shared: Arrays) -> Arrays:
        """Answer the server's request for `stage`."""
        shared = on_device(shared, self._view.device)
        if stage == MATCH:
            return self._upload(_mode_of(shared))
        if stage == REFINE:
            return self._refine(shared)
        if stage == SUMS:
            like = self._like(shared)
            prior = Prior.from_blueprint(shared["blueprint"], shared["hyperparameters"], like)
            rows = self._gaussian_rows(shared, None)
            return write_sums(row_sums(Basis(prior, shared["points"]), *rows))
        if stage == GRADIENT:
            posterior = read_fused(shared, self._like(shared))._posterior
            rows = self._gaussian_rows(shared, shared.get("noise"))
            return {"gradient": row_gradient(posterior, *rows)}
        if stage in fine.STAGES:
            model, (x, y) = read_fused(shared, self._like(shared)), self._require_rows()
            return fine.reply(stage, shared, x, y - model._mean_at(x), model.inducing_points)
        stages = ", ".join(map(repr, (MATCH, REFINE, SUMS, GRADIENT, *fine.STAGES)))
        raise InputError(f"Expected one of the stages {stages}, got {stage!r}.")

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

    @property
    def _is_gaussian(self) -> bool:
        return self._view.noise is not None or known_noise(self._view.likelihood) is not None

    def _upload(self, mode: str) -> Arrays:
        view, kept = self._view, _upload.kept_own(self._view)
        if not view.is_trained:
            raise InputError("Expected a trained model, got one that has never been called.")
        if mode in EXACT_MODES:
            self._require_gaussian()
        if mode == "fine" and (view.tasks or view.noise is None):
            raise InputError("The fine mode needs one output, with one noise level for all rows.")
        if mode not in ("paper", "posterior"):
            self._require_rows()
        if self._rows is not None:
            warn_of_raw_rows(view.points.reshape(-1, view.width), self._rows[0])
        if kept is None:
            posterior = view.own_posterior()
            self._warn_of_doubts(mode, posterior)
            upload = _upload.of_model(view, posterior)
        else:
            upload = self._upload_again(kept, mode)
        upload |= _upload.describe(view, upload["hyperparameters"])
        if self._names:
            upload["feature_names"] = pack_words(self._names)
        return _upload.without_factor(upload) if mode == "paper" else upload

    def _warn_of_doubts(self, mode: str, posterior: Posterior) -> None:
        view = self._view
        if view.tasks and view.likelihood is None:
            warnings.warn(
                "This model has several latent functions and no likelihood. If its likelihood "
                "mixes them, as SoftmaxLikelihood does by default, the fused GP will be wrong. "
                "Pass the likelihood.",
                stacklevel=4,
            )
        if mode == "paper" or not view.forgets_own:
            return
        if not posterior.root.any():
            warnings.warn(
                "DeltaVariationalDistribution has no covariance, so each inducing value counts as "
                "one noisy observation, and the fused variances will be rough.",
                stacklevel=4,
            )
        elif mode == "posterior":
            _upload.warn_if_undertrained(posterior, self._own_sums(posterior))

    def _upload_again(self, kept: dict[str, Tensor], mode: str) -> dict[str, Tensor]:
        """Upload only this client's own evidence, from a model that holds everyone's."""
        posterior = self._view.posterior()
        sums = self._own_sums(posterior)
        if sums is None and not kept:
            raise InputError(
                "This model was given a fused GP before it was trained, so its own evidence cannot "
                "be told from the others'. Pass its rows and likelihood, and use mode='refine'."
            )
        if mode in ("paper", "posterior"):
            source = "what it knew before then" if sums is None else "what its own rows say"
            warnings.warn(
                f"This model has taken a fused GP. So that no rows count twice, it sends {source}. "
                "To keep learning over many rounds, use mode='refine'.",
                stacklevel=4,
            )
        if sums is None:
            return kept
        own = sums.posterior(posterior.basis, torch.ones_like(sums.misfit))
        return _upload.of_posterior(own, self._view.noise)

    def _own_sums(self, posterior: Posterior) -> Sums | None:
        """Sum the rows' sites under the model's own q, if the rows and the likelihood allow."""
        view, known = self._view, known_noise(self._view.likelihood)
        if self._rows is None or view.likelihood is None:
            return None
        is_other_size = known is not None and known.shape[-1] != len(self._rows[0])
        if is_other_size or learned_mixing(view.likelihood) is not None:
            return None
        return row_sums(posterior.basis, *self._sites({}, posterior, view.noise))

    def _refine(self, request: Arrays) -> Arrays:
        """Return this client's new factor, as sums at the fused and the spare points.

        It is a whole natural-gradient step on the client's own bound, with everyone else's factors
        as the prior. They cancel out of such a step, so the client need not know its last factor.
        """
        posterior, noise = read_fused(request, self._like(request))._posterior, request.get("noise")
        x, y, precision = self._sites(request, posterior, noise)
        prior = posterior.basis.prior.at(request["basis"])
        points = torch.cat([posterior.basis.points, request["spare_points"]])
        reply = write_sums(row_sums(Basis(prior, points), x, y, precision))
        gradient = torch.zeros_like(request["basis"])
        if request["step"] > 0:  # the server's first step is too long for a tangent
            gradient = row_gradient(posterior, x, y, precision)[: len(gradient)]
        reply |= {"points": points, "gradient": gradient}
        reply |= {"basis": request["basis"], "step": request["step"]}
        if noise is None:
            return reply
        error = (y - posterior.mean_at(x)).square() + posterior.variance_at(x)
        return reply | {"noise": noise, "squared_error": error.sum(-1)}

    def _sites(
        self, request: Arrays, posterior: Posterior, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, and Gaussian observations there that stand for the targets under q."""
        if self._is_gaussian:
            return self._gaussian_rows(request, self._view.noise if noise is None else noise)
        x, y = self._require_rows()
        require_labels(self._view.likelihood, y)
        chosen = _sample(len(x), request)
        x, y = x[chosen], y[..., chosen]
        return x, *sites(self._view.likelihood, y, posterior.mean_at(x), posterior.variance_at(x))

    def _gaussian_rows(
        self, request: Arrays, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return inputs, targets and precisions: the rows' own if known, else 1 / `noise` or 1."""
        self._require_gaussian()
        (x, y), view = self._require_rows(), self._view
        variance = y.new_ones(()) if noise is None else noise[..., None]
        if (known := known_noise(view.likelihood)) is not None:
            if known.shape[-1] != len(x):
                raise InputError(
                    f"Expected a noise for each of {len(x)} rows in the "
                    f"{type(view.likelihood).__name__}, got {known.shape[-1]}."
                )
            variance = known.to(y) * view.units.scale[..., None] ** 2
        chosen = _sample(len(x), request)
        return x[chosen], y[..., chosen], variance.reciprocal().expand_as(y)[..., chosen]

    def _like(self, request: Arrays) -> Prior | None:
        """Read this client's own prior only if the request's cannot be built without it."""
        return self._view.prior() if "custom" in decode(request["blueprint"]) else None

    def _require_gaussian(self) -> None:
        if not self._is_gaussian:
            found = type(self._view.likelihood).__name__ if self._view.likelihood else "none"
            advice = "Use" if self._view.likelihood else "Pass the model's likelihood, or use"
            raise InputError(
                f"The exact and personal modes need a Gaussian likelihood, got {found}. "
                f"{advice} mode='posterior' or mode='refine'."
            )

    def _require_rows(self) -> tuple[Tensor, Tensor]:
        if self._view.likelihood is None:
            raise InputError("The refine mode needs the model's likelihood: pass it too.")
        if self._rows is None:
            raise InputError(
                "The exact, personal and refine modes need the client's rows: pass x and y."
            )
        return self._rows


class FusedClient:
    """Answers for the clients in a fused GP, which have gone. Its factor never changes."""

    def __init__(self, fused: FusedGP) -> None:
        self._fused = fused

    def reply(self, stage: str, shared: Arrays) -> Arrays:
        fused, mode = self._fused, _mode_of(shared)
        if mode in EXACT_MODES:
            raise InputError(
                f"mode={mode!r} needs every client's rows, and a FusedGP has none. "
                "Use mode='posterior' or mode='refine'."
            )
        fused._warn_of_fine_layer("Fusing again keeps")
        upload = _upload.of_posterior(fused._posterior, fused.noise) | fused._about
        upload["counts"] = fused.counts.clamp_min(1)
        kept = fused._for_late_sites
        upload["num_clients"] = kept.get("num_clients", upload["counts"].max().double())
        if mode == "posterior" and "narrow_root" in kept:
            wide = fused._posterior
            narrow = Posterior(wide.basis, wide.mean, unpack_lower(kept["narrow_root"]))
            upload |= {NARROW + k: v for k, v in write_factor(Factor.of_posterior(narrow)).items()}
        return _upload.without_factor(upload) if mode == "paper" else upload


def _sample(count: int, request: Arrays) -> Any:
    """Index all the rows, or the same random sample of them every time that one is asked for."""
    if count <= (most := int(request.get("max_rows", count))):
        return slice(None)
    return np.random.default_rng(0).choice(count, most, replace=False)


def _mode_of(shared: Arrays) -> str:
    if "mode" not in shared or int(shared["mode"]) not in range(len(MODES)):
        raise InputError(
            f"Expected a message from a GPAggregator, got the arrays {sorted(shared)}. "
            "Give the server's strategy aggregator=GPAggregator(...)."
        )
    return MODES[int(shared["mode"])]
