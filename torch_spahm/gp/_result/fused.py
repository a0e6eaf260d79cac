"""The fused GP: predicting with it, handing it to a model, and storing it."""

import warnings
from typing import Any, Self

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from torch_spahm._arrays import unpack_words
from torch_spahm._checks import require_shapes
from torch_spahm._columns import read_names
from torch_spahm._rounds.noise import Privacy
from torch_spahm._rounds.result import require_result
from torch_spahm.aggregation import Arrays, Fused
from torch_spahm.errors import InputError
from torch_spahm.gp._maths.factors import value_noise
from torch_spahm.gp._maths.fine_layer import FineLayer
from torch_spahm.gp._maths.linalg import pack_lower, packed_size, unpack_lower
from torch_spahm.gp._maths.posterior import Basis, LazyCovariance, Posterior, as_distribution
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._messages import Layout, on_device, write_prior
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.likelihoods import learned_mixing
from torch_spahm.gp._models.upload import keep_own
from torch_spahm.gp._modes import MODES
from torch_spahm.gp._rows import as_inputs

ABOUT = ("feature_names", "likelihood", "known_noise", "logits", "privacy")
"""What a fused GP keeps of its clients' models, where they sent it: the names of their columns and
of their likelihood, and marks that each row's noise was known or a softmax's weights folded in."""

_FOR_LATE_SITES = ("num_clients", "narrow_root")
"""How many clients a fused GP stands for, and the root of its covariance before it was widened."""


class Predictor:
    """Turns a mean, a covariance and a noise level, all in float64, into GPyTorch's predictions."""

    _prior: Prior
    _fine: FineLayer | None = None
    feature_names: list[str] | None = None

    def predict(self, x: Any, *, observation_noise: bool = False) -> MultivariateNormal:
        """Return the posterior over the latent function at `x` (N, D), on x's device and dtype.

        Its mean is (N,), or (N, T) for T tasks. The mean and the variance take memory linear in N.
        A data frame's columns are picked by name, if the models were trained on named columns.

        Args:
            observation_noise: Add the Gaussian likelihood's noise, to predict targets.
        """
        inputs = as_inputs(x, "x", self._prior.width, self.feature_names)
        like = x if isinstance(x, Tensor) and x.is_floating_point() else inputs
        device = self._prior.units.scale.device
        mean, layer = self._mean_at(inputs.to(device)), self._fine
        noise = self._noise_at(inputs.to(device)) if observation_noise or layer else None
        # Near its points the fine layer corrects the shared model's error too, and `left` of the
        # variance remains. It also explains its share of what that model calls noise.
        left, share = mean.new_ones(len(inputs)), 0.0
        if layer is not None:
            given, share = layer.condition(inputs.to(device)), float(layer.share)
            mean, left = mean + layer.mean(given), given.variance / share
        blur = 0.0 if layer is None or layer.blur is None else float(layer.blur)
        rest = observation_noise * (1 - share) + blur * (1 - left)

        def variance(at: Tensor) -> Tensor:
            latent = left * self._variance_at(at.to(device))
            return latent if noise is None else latent + noise * (rest + share * left)

        def dense(at: Tensor) -> Tensor:
            latent = self._covariance_at(at.to(device))
            if noise is None:
                return latent
            if layer is not None:
                own = noise.outer(noise).sqrt() * layer.covariance(at.to(device))
                latent = left.outer(left).sqrt() * latent + own
            return latent + torch.diag_embed(noise * rest)

        batch = inputs.to(like).expand(*self._prior.tasks, -1, -1)
        return as_distribution(mean.to(like), LazyCovariance(batch, dense, variance))

    @property
    def fine_points(self) -> Tensor:
        """(F, D) the points of the fine layer, in float64. F is 0 if there is none."""
        nothing = self._prior.units.offset.new_zeros(0, self._prior.width)
        return nothing if self._fine is None else self._fine.atoms.clone()

    def _mean_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _variance_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _covariance_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _noise_at(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class FusedGP(Fused, Predictor):
    """A sparse GP that holds what all the clients know.

    Get one from `fuse_models`, `from_arrays` or `load`. For a custom mean or kernel, the last two
    need ``like=``, a model of the clients' architecture.

    Attributes:
        noise: The noise variance, () or (T,), if the clients' likelihoods are Gaussian. Else None.
        counts: (L,) how many clients hold each inducing point: 0 where that is not known.
        feature_names: The columns of the inputs, if any client named them. Else None.
        privacy: Its ``epsilon`` and ``delta``, if it came from `fuse_private`. Else None.
    """

    _KIND = "fused-gp"
    _VERSION = 2

    def __init__(
        self,
        posterior: Posterior,
        noise: Tensor | None,
        counts: Tensor | None = None,
        about: Arrays | None = None,
    ) -> None:
        self._posterior, self._prior = posterior, posterior.basis.prior
        self.noise = noise
        self._about = {name: value for name, value in (about or {}).items() if name in ABOUT}
        self.feature_names = read_names(self._about)
        self.privacy = Privacy.read(self._about) if "privacy" in self._about else None
        self._for_late_sites = {k: v for k, v in (about or {}).items() if k in _FOR_LATE_SITES}
        self._fine = FineLayer.read(about or {})
        unknown = posterior.mean.new_zeros(posterior.mean.shape[-1], dtype=torch.int64)
        self.counts = unknown if counts is None else counts

    @property
    def inducing_points(self) -> Tensor:
        """(L, D), in float64."""
        return self._posterior.basis.points.clone()

    def apply_to(self, model: Any, likelihood: Any = None) -> None:
        """Make `model` predict with the fused posterior, in place.

        It takes the fused points, mean and kernel hyperparameters, and noise, but no fine layer.
        Its parameters are new objects, so make a new optimiser to train it further. It keeps a
        record of what it knew before, so that fusing it again counts no client's rows twice.

        Args:
            model: A model with the same kind of mean and kernel as those that were fused.
            likelihood: Its likelihood, if the model does not hold it.

        Raises:
            InputError: If the model cannot take this posterior. It is then as it was.
        """
        view = open_model(model, likelihood)
        view.require_fusable()
        there, mixing = self.to(view.device), learned_mixing(view.likelihood)
        if "logits" in self._about and view.likelihood is None:
            raise InputError(
                "The fused latent functions are the logits, so the model's SoftmaxLikelihood must "
                "stop mixing them. Pass it as `likelihood=`."
            )
        if self.feature_names and view.feature_names not in (None, self.feature_names):
            raise InputError(
                f"Expected a model of the columns {self.feature_names}, got {view.feature_names}."
            )
        self._warn_of_fine_layer("A GPyTorch model can hold")
        with view.changing():
            keep_own(view)
            view.adopt(there._prior, there.noise)
            if "custom" in there._prior.blueprint:
                points = there.inducing_points
                view.prior().require_signature(points, there._prior.signature(points))
            view.hold(there._posterior, there.inducing_points)
            if self.feature_names:
                view.feature_names = self.feature_names
            if "logits" in self._about and mixing is not None:
                torch.nn.init.eye_(mixing)

    def to(self, device: torch.device | str) -> "FusedGP":
        """Return a copy that computes on `device`."""
        moved = read_fused(on_device(self._write(), device), self._prior)
        vars(moved).update(vars(self.to_arrays()))
        return moved

    @classmethod
    def _read(cls, arrays: Arrays, *, like: Any = None) -> Self:  # type: ignore[override]
        found = read_fused(arrays, None if like is None else prior_of(like))
        return cls(found._posterior, found.noise, found.counts, found._write())

    def _write(self) -> Arrays:
        layer = self._fine.write() if self._fine else {}
        about = self._about | self._for_late_sites | {"counts": self.counts}
        return write_fused(self) | layer | about | MODES["posterior"].write()

    def __repr__(self) -> str:
        count, width = self._posterior.basis.points.shape
        layer = f"{len(self._fine.atoms)} fine points, " if self._fine else ""
        return f"FusedGP({count} inducing points, {layer}{width} features)"

    def _version(self) -> int:
        return self._VERSION if self._fine else 1  # an older release would ignore the layer

    def _warn_of_fine_layer(self, action: str) -> None:
        if self._fine is not None:
            warnings.warn(f"{action} the shared model only, without its fine layer.", stacklevel=3)

    def _mean_at(self, x: Tensor) -> Tensor:
        return self._posterior.mean_at(x)

    def _variance_at(self, x: Tensor) -> Tensor:
        return self._posterior.variance_at(x)

    def _covariance_at(self, x: Tensor) -> Tensor:
        return self._posterior.covariance_at(x)

    def _noise_at(self, x: Tensor) -> Tensor:
        if self.noise is None and "likelihood" in self._about:
            (name,) = unpack_words(self._about, "likelihood")
            raise InputError(
                f"observation_noise needs one Gaussian noise level, and a {name} has none. "
                "Apply your own likelihood to the latent prediction."
            )
        if self.noise is None:
            raise InputError(
                "observation_noise needs Gaussian likelihoods, and none were given when fusing. "
                "Pass `likelihoods=`, or apply your own likelihood to the latent prediction."
            )
        return self.noise[..., None].expand(*self.noise.shape, len(x))


def prior_of(model: Any) -> Prior:
    """Read the prior of a user's model or of a fused GP."""
    return model._prior if isinstance(model, FusedGP) else open_model(model).prior()


def write_fused(fused: FusedGP) -> dict[str, Tensor]:
    posterior, prior = fused._posterior, fused._prior
    points = posterior.basis.points
    return write_prior(prior, points, fused.noise) | {
        "atoms": Layout(prior.width, prior.tasks).join(points, posterior.mean_at(points)),
        "mean": posterior.mean,
        "root": pack_lower(posterior.root),
    }


def check_prior(prior: Prior, points: Tensor, arrays: Arrays) -> None:
    """Raise if a custom `prior` is not the one that `write_prior` described in `arrays`."""
    if "custom" in prior.blueprint:
        if "signature" not in arrays:
            raise InputError(f"expected an array 'signature', got only {sorted(arrays)}")
        prior.require_signature(points, arrays["signature"])


def read_fused(arrays: Arrays, like: Prior | None) -> FusedGP:
    """Rebuild a fused GP. The paper's result has no q, only values to condition on."""
    require_result(arrays, {"atoms", "blueprint", "hyperparameters"}, "a GPAggregator")
    arrays = on_device(arrays, arrays["atoms"].device)
    prior = Prior.from_blueprint(arrays["blueprint"], arrays["hyperparameters"], like)
    layout = Layout(prior.width, prior.tasks)
    size, noise, counts = len(arrays["atoms"]), arrays.get("noise"), arrays.get("counts")
    require_shapes(arrays, {"atoms": (size, layout.atom_width)})
    basis = Basis(prior, layout.points(arrays["atoms"]))
    check_prior(prior, basis.points, arrays)
    if "mean" in arrays:
        roots = ["root", *arrays.keys() & {"narrow_root"}]
        shapes = dict.fromkeys(roots, (*prior.tasks, packed_size(size)))
        require_shapes(arrays, {"mean": (*prior.tasks, size), **shapes})
        posterior = Posterior(basis, arrays["mean"], unpack_lower(arrays["root"]))
        return FusedGP(posterior, noise, counts, arrays)
    require_shapes(arrays, {"counts": (size,)})
    sums = row_sums(basis, basis.points, layout.values(arrays["atoms"]), arrays["counts"].double())
    posterior = sums.posterior(basis, value_noise(prior, basis.points, noise))
    return FusedGP(posterior, noise, counts, arrays)
