"""The shared model plus one client's own correction to it."""

from dataclasses import replace
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import InputError
from torch_spahm.gp._learners.regression import fit_sparse_gp
from torch_spahm.gp._maths.fine_layer import FineLayer, each_row, join
from torch_spahm.gp._maths.fine_scales import agree, kernel_of, learn_scales
from torch_spahm.gp._maths.linalg import cholesky, solve_lower
from torch_spahm.gp._messages import on_device
from torch_spahm.gp._models import open_model
from torch_spahm.gp._result.fused import FusedGP, Predictor, write_fused
from torch_spahm.gp._rows import as_rows

_KIND = "personal-gp"
_VERSION = 2  # 1 has no fine layer


class PersonalGP(Predictor):
    """A fused GP, corrected near one client's rows by a small GP on their residuals.

    The correction applies in full within the ellipsoid that holds the client's inputs, and fades
    outside it. A client's rows cannot show how far its own bias extends, so elsewhere the shared
    model stands. Where the residuals vary at short range, each of the rows is also a point of a
    fine layer, so the model and its file hold the rows. Get one from `fit` or `load`.

    Attributes:
        shared: The fused GP.
    """

    def __init__(
        self, shared: FusedGP, corrections: list[FusedGP], region: dict[str, Tensor]
    ) -> None:
        self.shared, self._prior = shared, shared._prior
        self.feature_names = shared.feature_names
        self._corrections, self._region = corrections, region
        self._fine = FineLayer.read(region)

    @classmethod
    def fit(
        cls,
        shared: FusedGP,
        x: Any,
        y: Any,
        *,
        num_inducing: int = 100,
        seed: int = 0,
        max_iterations: int = 300,
    ) -> "PersonalGP":
        """Fit the correction to one client's inputs (N, D) and targets, (N,) or (N, T).

        The options are those of `fit_sparse_gp`. Nothing is sent anywhere.
        """
        if not isinstance(shared, FusedGP):
            raise InputError(
                f"shared: expected a FusedGP, as fuse_models returns, got {type(shared).__name__}."
            )
        if shared.noise is None:
            raise InputError("A personal correction needs a fused GP with a Gaussian likelihood.")
        x, y = as_rows(x, y, shared._prior.width, shared._prior.tasks, shared.feature_names)
        x, y = x.to(shared.noise.device), y.to(shared.noise.device)
        corrections = []
        for residual in (y - shared._mean_at(x)).reshape(-1, len(x)):
            model = fit_sparse_gp(x, residual, num_inducing, seed, max_iterations=max_iterations)
            view = open_model(model)
            own = view.posterior()
            corrections.append(FusedGP(own.moved(own.basis.points), view.noise))
        centred = x - x.mean(0)
        # The ridge lets a feature that is constant at this client differ a little.
        spread = centred.square().mean(0) + shared.inducing_points.var(0, correction=0)
        root = cholesky(centred.T @ centred / len(x) + torch.diag(1e-6 * spread + 1e-12))
        radius = solve_lower(root, centred.T).norm(dim=0).max()
        personal = cls(shared, corrections, {"centre": x.mean(0), "root": root, "radius": radius})
        if not shared._prior.tasks:
            if layer := shared._fine:  # its values were measured without the correction
                moved = personal._mean_at(layer.atoms) - shared._mean_at(layer.atoms)
                layer = replace(layer, values=layer.values - moved)
            personal._fine = _own_layer(layer, x, y - personal._mean_at(x), shared.inducing_points)
        return personal

    def to(self, device: torch.device | str) -> "PersonalGP":
        """Return a copy that computes on `device`."""
        corrections = [part.to(device) for part in self._corrections]
        return PersonalGP(self.shared.to(device), corrections, on_device(self._own(), device))

    def save(self, path: PathLike) -> None:
        """Write a versioned safetensors file, which includes the shared model."""
        parts = [self._own(), self.shared.to_arrays(), *map(write_fused, self._corrections)]
        tensors = {
            f"{i}/{name}": value for i, part in enumerate(parts) for name, value in part.items()
        }
        version = _VERSION if self._fine else 1
        write_tensors(path, _KIND, version, tensors, {"parts": len(parts)})

    @classmethod
    def load(cls, path: PathLike, *, like: Any = None) -> "PersonalGP":
        """Read what `save` wrote, onto the CPU. `like` is as in `FusedGP.from_arrays`."""
        _, tensors, fields = read_tensors(path, _KIND, _VERSION)
        parts: list[dict[str, Tensor]] = [{} for _ in range(fields["parts"])]
        for key, value in tensors.items():
            index, name = key.split("/", 1)
            parts[int(index)][name] = value
        region, shared, *corrections = parts
        fused = FusedGP.from_arrays(shared, like=like)
        return cls(fused, [FusedGP.from_arrays(part) for part in corrections], region)

    def _own(self) -> dict[str, Tensor]:
        return self._region | (self._fine.write() if self._fine else {})

    def _weight(self, x: Tensor) -> Tensor:
        region = self._region
        distance = solve_lower(region["root"], (x - region["centre"]).mT).norm(dim=-2)
        return torch.exp(-0.5 * (distance - region["radius"]).clamp_min(0) ** 2)

    def _stack(self, per_task: list[Tensor]) -> Tensor:
        return torch.stack(per_task) if self._prior.tasks else per_task[0]

    def _mean_at(self, x: Tensor) -> Tensor:
        own = self._stack([part._mean_at(x) for part in self._corrections])
        return self.shared._mean_at(x) + self._weight(x) * own

    def _variance_at(self, x: Tensor) -> Tensor:
        own = self._stack([part._variance_at(x) for part in self._corrections])
        return self.shared._variance_at(x) + self._weight(x) ** 2 * own

    def _covariance_at(self, x: Tensor) -> Tensor:
        own = self._stack([part._covariance_at(x) for part in self._corrections])
        weight = self._weight(x)
        return self.shared._covariance_at(x) + weight[..., :, None] * own * weight[..., None, :]

    def _noise_at(self, x: Tensor) -> Tensor:
        own = self._stack([part._noise_at(x) for part in self._corrections])
        return torch.lerp(self.shared._noise_at(x), own, self._weight(x) ** 2)


def _own_layer(
    shared: FineLayer | None, x: Tensor, residuals: Tensor, coarse: Tensor
) -> FineLayer | None:
    """Give a client a layer with a point for each of its rows, among the others' `shared` points.

    Without a shared layer it learns the scales alone, and has no layer if they gain nothing.
    """
    own = each_row(x.clone(), residuals)
    if shared is None:
        kernel = kernel_of(agree([learn_scales(x, residuals, coarse)]), x)
        return join(kernel, [own]) if kernel else None
    # A point that is nearer to these rows than to any other point was most likely made of them.
    to_rows = KDTree(shared.scaled(x).numpy(force=True)).query(shared.tree.data)[0]
    is_others = to_rows > shared.tree.query(shared.tree.data, [2])[0][:, 0]
    return join(shared.write(), [own, vars(shared.take(x.new_tensor(is_others).bool()))])
