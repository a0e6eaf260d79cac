"""What a trained model sends in the match, and the doubts that it is worth raising about it."""

import warnings

import safetensors.torch
import torch
from torch import Tensor

from torch_spahm._arrays import pack_words
from torch_spahm.aggregation import Arrays, Shared
from torch_spahm.errors import ConvergenceWarning, InputError
from torch_spahm.gp._maths.factors import Factor, condition, value_noise
from torch_spahm.gp._maths.linalg import cholesky, diagonal, solve_lower, times
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.sums import Sums
from torch_spahm.gp._messages import (
    Layout,
    on_device,
    read_factor,
    write_factor,
    write_limits,
    write_prior,
)
from torch_spahm.gp._models import ModelView
from torch_spahm.gp._models.hyperpriors import write_hyperprior
from torch_spahm.gp._models.likelihoods import known_noise, learned_mixing
from torch_spahm.gp._models.local import Local
from torch_spahm.gp._models.privacy import allowed_points
from torch_spahm.gp._models.shared import must_agree
from torch_spahm.gp._models.view import OWN_UPLOAD
from torch_spahm.gp._modes import Mode

_MOST_GAIN = 0.05  # nats a row: for Gaussian noise, a tenth of its variance in squared error
_WIDEST = 1.5  # of the prior's standard deviation
_UNMOVED = 0.5**0.5  # above it, the rows have said less than the prior in every direction


def of_site(site: Local, mode: Mode, shared: Shared) -> dict[str, Tensor]:
    """Return a site's own evidence, and what the server must know of its model besides."""
    view, kept = site.view, _kept_own(site.view)
    if not site.can_show(shared.policy):
        shared.changes.append("Withheld the model, as the site has too few rows to show one.")
        nothing = view.points.new_zeros(0, Layout(view.width, view.tasks).atom_width)
        return {"atoms": nothing, "blueprint": view.prior().encode()}
    if not view.is_trained:
        raise InputError("Expected a trained model, got one that has never been called.")
    if kept is None:
        posterior = view.own_posterior()
        _warn_of_doubts(site, mode, posterior)
        upload = _of_model(view, posterior)
    else:
        upload = _own_again(site, mode, kept)
    return _as_allowed(site, upload, shared) | _describe(view, upload["hyperparameters"])


def _as_allowed(site: Local, upload: dict[str, Tensor], shared: Shared) -> dict[str, Tensor]:
    """Carry an upload's evidence over to points that the site's policy allows."""
    layout, prior = Layout.of(upload), site.view.prior().at(upload["hyperparameters"])
    own, x = layout.points(upload["atoms"]), None if site.rows is None else site.rows[0]
    if (points := allowed_points(prior, own, x, site.people, shared)) is own:
        return upload
    # Fitting the new points to the evidence would trust them to explain all of it, down to a noise
    # that may be tiny. The posterior at them has no such error.
    factor = read_factor(upload, layout)
    posterior, _ = condition(Basis(prior, factor.points), [factor])
    return of_posterior(posterior.moved(points), upload.get("noise"))


def _own_again(site: Local, mode: Mode, kept: dict[str, Tensor]) -> dict[str, Tensor]:
    """Upload only this site's own evidence, from a model that holds everyone's."""
    posterior = site.view.posterior()
    sums = site.own_sums(posterior)
    if sums is None and not kept:
        raise InputError(
            "This model was given a fused GP before it was trained, so its own evidence cannot "
            "be told from the others'. Pass its rows and likelihood, and use mode='refine'."
        )
    if not mode.plan:
        source = "what it knew before then" if sums is None else "what its own rows say"
        warnings.warn(
            f"This model has taken a fused GP. So that no rows count twice, it sends {source}. "
            "To keep learning over many rounds, use mode='refine'.",
            stacklevel=4,
        )
    if sums is None:
        return kept
    own = sums.posterior(posterior.basis, torch.ones_like(sums.misfit))
    return of_posterior(own, site.view.noise)


def _warn_of_doubts(site: Local, mode: Mode, posterior: Posterior) -> None:
    view = site.view
    if view.tasks and view.likelihood is None:
        warnings.warn(
            "This model has several latent functions and no likelihood. If its likelihood "
            "mixes them, as SoftmaxLikelihood does by default, the fused GP will be wrong. "
            "Pass the likelihood.",
            stacklevel=4,
        )
    if not (mode.sends_factor and view.forgets_own):
        return
    if not posterior.root.any():
        warnings.warn(
            "DeltaVariationalDistribution has no covariance, so each inducing value counts as "
            "one noisy observation, and the fused variances will be rough.",
            stacklevel=4,
        )
    elif not mode.plan:
        _warn_if_undertrained(posterior, site.own_sums(posterior))


def _describe(view: ModelView, hyperparameters: Tensor) -> dict[str, Tensor]:
    about = write_limits(view.limits(), hyperparameters) | write_hyperprior(view)
    if view.likelihood is not None:
        about["likelihood"] = pack_words([type(view.likelihood).__name__])
    if not view.learns_points:
        about["fixed_points"] = torch.tensor(1)
    if (known := known_noise(view.likelihood)) is not None:
        known = known.to(view.device).expand(*view.tasks, -1) * view.units.scale[..., None] ** 2
        about["known_noise"] = torch.tensor(1)
        about["row_noise"] = torch.stack([known.mean(-1), 1 / known.reciprocal().mean(-1)])
    if learned_mixing(view.likelihood) is not None:
        about["logits"] = torch.tensor(1)
    for index, (name, value) in enumerate(must_agree(view.core, view.likelihood)):
        about[f"fixed/{index}/{name}"] = value.detach().double()
    return about


def _of_model(view: ModelView, posterior: Posterior) -> dict[str, Tensor]:
    """Return the points, values, prior and factor of a model that knows only its own rows."""
    prior, points = posterior.basis.prior, posterior.basis.points
    if (mixing := learned_mixing(view.likelihood)) is not None:
        return _upload(prior, *_of_logits(posterior, mixing.detach().to(points)), None)
    if posterior.root.any():
        return of_posterior(posterior, view.noise)
    variance = value_noise(prior, points, view.noise)[..., None]
    factor = Factor.of_values(points, posterior.mean_at(points), variance)
    return of_posterior(posterior, view.noise, factor)


def keep_own(view: ModelView) -> None:
    """Record in a model what it would upload, before other clients' evidence is mixed into it."""
    if view.forgets_own and view.record(OWN_UPLOAD) is None:
        upload = _of_model(view, view.own_posterior()) if view.is_trained else {}
        plain = {name: value.cpu().contiguous().clone() for name, value in upload.items()}
        view.set_record(OWN_UPLOAD, safetensors.torch.save(plain))


def _kept_own(view: ModelView) -> dict[str, Tensor] | None:
    """Return what `keep_own` recorded, which is empty for a model that had not been trained."""
    record = view.record(OWN_UPLOAD)
    return None if record is None else on_device(safetensors.torch.load(record), view.device)


def of_posterior(
    posterior: Posterior, noise: Tensor | None, factor: Factor | None = None
) -> dict[str, Tensor]:
    prior = posterior.basis.prior
    values = posterior.mean_at(posterior.basis.points.reshape(-1, prior.width))
    return _upload(prior, factor or Factor.of_posterior(posterior), values, noise)


def without_factor(upload: Arrays) -> Arrays:
    unused = ("precision_root", "targets", "limits", "hyperprior")
    return {k: v for k, v in upload.items() if k not in unused}


def _warn_if_undertrained(posterior: Posterior, sums: Sums | None) -> None:
    """Compare q with the best one, given the `sums` of its sites; else with what rows can cause."""
    if sums is not None:
        gap = sums.posterior(posterior.basis, torch.ones_like(sums.misfit)).mean - posterior.mean
        gain = float((gap * (gap + times(sums.gram, gap))).sum() / (2 * sums.num_rows))
        sign = f"one step would raise its bound by {gain:.2g} a row" * (gain > _MOST_GAIN)
    else:
        directions, deviations, _ = torch.linalg.svd(posterior.root)
        moved = times(directions.mT, posterior.mean).square()
        # Rows that move the mean along a direction also narrow q along it.
        is_wide = moved.clamp_max(1) > 25 * (deviations**-2 - 1)
        unearned = moved[is_wide].sum() > 0.1 * moved.sum() > 0
        sign = "no rows could give its posterior" * bool(unearned or deviations.max() > _WIDEST)
        sign = sign or "its posterior has barely left its prior" * bool(deviations.min() > _UNMOVED)
    if sign:
        warnings.warn(
            f"This model seems under-trained: {sign}. One round can fuse only what it has learned. "
            "Train it for longer, or use mode='refine', which reads the rows again.",
            ConvergenceWarning,
            stacklevel=4,
        )


def _upload(
    prior: Prior, factor: Factor, values: Tensor, noise: Tensor | None
) -> dict[str, Tensor]:
    listed = factor.points.reshape(-1, prior.width)
    atoms = Layout(prior.width, prior.tasks).join(listed, values)
    return {"atoms": atoms, **write_prior(prior, listed, noise), **write_factor(factor)}


def _of_logits(posterior: Posterior, mixing: Tensor) -> tuple[Factor, Tensor]:
    """Return a factor on the logits, and their means (C, M), which all clients have in common.

    Each logit's posterior is divided by its own prior, and correlations between classes are lost.
    """
    prior = posterior.basis.prior
    points = posterior.basis.points.reshape(-1, prior.width)
    mixing = mixing - mixing.mean(0)  # a softmax ignores what all its logits share
    values, centre = mixing @ posterior.mean_at(points), mixing @ prior.mean(points)
    before, after = (
        torch.einsum("ct,tab->cab", mixing**2, covariance)
        for covariance in (prior.covariance(points), posterior.covariance_at(points))
    )
    jitter = 1e-6 * diagonal(before).mean(-1)
    lower = cholesky(before, jitter)
    mean = solve_lower(lower, (values - centre)[..., None])[..., 0]
    root = solve_lower(lower, cholesky(after, jitter))
    return Factor.of_whitened(points, centre, lower, mean, root), values
