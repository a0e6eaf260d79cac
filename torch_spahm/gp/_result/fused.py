"""The fused GP: predicting with it, handing it to a model, and storing it."""

import warnings
from functools import partial
from typing import Any, Self

import torch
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
from torch_spahm.gp._maths.posterior import Basis, Posterior
from torch_spahm.gp._maths.prior import Prior
from torch_spahm.gp._maths.sums import row_sums
from torch_spahm.gp._messages import Layout, on_device, write_prior
from torch_spahm.gp._models import open_model
from torch_spahm.gp._models.likelihoods import learned_mixing
from torch_spahm.gp._models.transforms import is_botorch_wrapper
from torch_spahm.gp._models.upload import keep_own
from torch_spahm.gp._modes import MODES
from torch_spahm.gp._result.predictor import Predictor

ABOUT = ("feature_names", "likelihood", "known_noise", "row_noise", "logits", "privacy")
"""What a fused GP keeps of its clients' models, where they sent it: the names of their columns and
of their likelihood, and marks that each row's noise was known or a softmax's weights folded in.
"row_noise", (2, *tasks), is the mean and the harmonic mean of the known noises."""

_FOR_LATE_SITES = ("num_clients", "narrow_root")
"""How many clients a fused GP stands for, and the root of its covariance before it was widened."""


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

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        """The values that were fused, by name, such as ``"covar_module.base_kernel.lengthscale"``.

        They are actual values, not GPyTorch's raw ones. With BoTorch's transforms they are in the
        transformed units, and the transforms are listed too. ``"noise"`` is in the targets' units.
        """
        return self._prior.by_name() | ({} if self.noise is None else {"noise": self.noise.clone()})

    def apply_to(self, model: Any, likelihood: Any = None) -> None:
        """Make `model` predict with the fused posterior, in place.

        It takes the fused points, mean and kernel hyperparameters, and noise, but no fine layer.
        Its parameters are new objects, so make a new optimiser to train it further. It keeps a
        record of what it knew before, so that fusing it again counts no client's rows twice.

        An exact GP or an SGPR is taken to have had its present rows fused. It conditions on any
        that it gains later, through `set_train_data`, `get_fantasy_model` or BoTorch's
        `condition_on_observations`. Once training changes its mean, kernel or points, it warns and
        predicts from its own rows again.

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
            if is_botorch_wrapper(model):  # which has no way of its own to take an evaluation
                model.condition_on_observations = partial(_conditioned, model)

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
        noise = self._about["row_noise"][0] if "row_noise" in self._about else self.noise
        if noise is None and "likelihood" in self._about:
            (name,) = unpack_words(self._about, "likelihood")
            raise InputError(
                f"observation_noise needs one Gaussian noise level, and a {name} has none. "
                "Apply your own likelihood to the latent prediction."
            )
        if noise is None:
            raise InputError(
                "observation_noise needs Gaussian likelihoods, and none were given when fusing. "
                "Pass `likelihoods=`, or apply your own likelihood to the latent prediction."
            )
        return noise[..., None].expand(*noise.shape, len(x))


def _conditioned(model: Any, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Any:
    """As in BoTorch's own models, `noise` is in the units of the transformed targets."""
    view = open_model(model)
    noise = None if noise is None else noise * view.units.scale**2
    return FusedGP(view.posterior(), view.noise).to_botorch().condition_on_observations(X, Y, noise)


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
    require_shapes(arrays, dict.fromkeys(arrays.keys() & {"row_noise"}, (2, *prior.tasks)))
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
