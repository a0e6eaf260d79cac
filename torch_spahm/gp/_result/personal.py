"""The shared model plus one client's own correction to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor

from torch_spahm._arrays import Arrays
from torch_spahm._checks import require_count
from torch_spahm._storage import PathLike, read_tensors, write_tensors
from torch_spahm.errors import InputError
from torch_spahm.gp._layers.features import Features
from torch_spahm.gp._layers.own import fit_bends
from torch_spahm.gp._layers.shared import Rows, built, tensors_of
from torch_spahm.gp._maths.fine_layer import FineLayer, each_row, join
from torch_spahm.gp._maths.fine_scales import agree, kernel_of, learn_scales
from torch_spahm.gp._maths.linalg import cholesky, solve_lower
from torch_spahm.gp._maths.posterior import CHUNK
from torch_spahm.gp._messages import on_device
from torch_spahm.gp._result.fused import FusedGP, Predictor, write_fused
from torch_spahm.gp._rows import as_rows

_KIND = "personal-gp"
_VERSION = 3  # 1 has no fine layer, and before 3 each correction is a sparse GP


class PersonalGP(Predictor):
    """A fused GP with one client's own layers, which it learns from the residuals of its rows.

    They are its level, its gain on the shared function and its slopes; its own smooth bends; and,
    where the residuals vary at short range, a fine layer with a point for each row, so that the
    model and its file then hold the rows. The evidence decides how much each part counts.

    They apply in full within the ellipsoid that holds the client's inputs, and fade outside it,
    since a client's rows cannot show how far its own bias extends. Get one from `fit` or `load`.

    Attributes:
        shared: The fused GP.
    """

    def __init__(
        self, shared: FusedGP, corrections: Sequence["FusedGP | _Own"], region: dict[str, Tensor]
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
        max_iterations: int = 30,
    ) -> "PersonalGP":
        """Fit the correction to one client's inputs (N, D) and targets, (N,) or (N, T).

        Nothing is sent anywhere.

        Args:
            num_inducing: The most points of the kernel with which it bends the function.
            seed: For the choice of those points among the rows.
            max_iterations: Of the search for each part's variance.
        """
        if not isinstance(shared, FusedGP):
            raise InputError(
                f"shared: expected a FusedGP, as fuse_models returns, got {type(shared).__name__}."
            )
        if shared.noise is None:
            raise InputError("A personal correction needs a fused GP with a Gaussian likelihood.")
        x, y = as_rows(x, y, shared._prior.width, shared._prior.tasks, shared.feature_names)
        x, y = x.to(shared.noise.device), y.to(shared.noise.device)
        require_count(num_inducing, "num_inducing")
        require_count(max_iterations, "max_iterations")
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        means, options = shared._mean_at(x).reshape(-1, len(x)), (num_inducing, max_iterations)
        corrections = [
            _Own.fit(x[order], mean[order], own[order], *options)
            for mean, own in zip(means, y.reshape(-1, len(x)), strict=True)
        ]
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
        corrections = [_read(on_device(_write(part), device)) for part in self._corrections]
        return PersonalGP(self.shared.to(device), corrections, on_device(self._own(), device))

    def save(self, path: PathLike) -> None:
        """Write a versioned safetensors file, which includes the shared model."""
        parts = [self._own(), self.shared.to_arrays(), *map(_write, self._corrections)]
        tensors = {
            f"{i}/{name}": value for i, part in enumerate(parts) for name, value in part.items()
        }
        write_tensors(path, _KIND, _VERSION, tensors, {"parts": len(parts)})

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
        return cls(fused, [*map(_read, corrections)], region)

    def _own(self) -> dict[str, Tensor]:
        return self._region | (self._fine.write() if self._fine else {})

    def _weight(self, x: Tensor) -> Tensor:
        region = self._region
        distance = solve_lower(region["root"], (x - region["centre"]).mT).norm(dim=-2)
        return torch.exp(-0.5 * (distance - region["radius"]).clamp_min(0) ** 2)

    def _each(self, method: str, x: Tensor) -> Tensor:
        """Call a method of each task's correction, which may take the shared mean as an input."""
        means = self.shared._mean_at(x).reshape(-1, len(x))
        found = [
            getattr(part, method)(torch.column_stack([x, mean]) if isinstance(part, _Own) else x)
            for part, mean in zip(self._corrections, means, strict=True)
        ]
        return torch.stack(found) if self._prior.tasks else found[0]

    def _mean_at(self, x: Tensor) -> Tensor:
        return self.shared._mean_at(x) + self._weight(x) * self._each("_mean_at", x)

    def _variance_at(self, x: Tensor) -> Tensor:
        return self.shared._variance_at(x) + self._weight(x) ** 2 * self._each("_variance_at", x)

    def _covariance_at(self, x: Tensor) -> Tensor:
        own, weight = self._each("_covariance_at", x), self._weight(x)
        return self.shared._covariance_at(x) + weight[..., :, None] * own * weight[..., None, :]

    def _noise_at(self, x: Tensor) -> Tensor:
        own = self._each("_noise_at", x)
        return torch.lerp(self.shared._noise_at(x), own, self._weight(x) ** 2)


@dataclass(frozen=True, eq=False)
class _Own:
    """One task's effects, in the target's units. The last input is the shared mean.

    Attributes:
        offset: With `stretch`, both (D + 1,), what standardises the inputs.
        mean: With `root`, the posterior of the features' weights, (P,) and (P, P).
    """

    features: Features
    offset: Tensor
    stretch: Tensor
    mean: Tensor
    root: Tensor
    noise: Tensor

    @classmethod
    def fit(cls, x: Tensor, shared: Tensor, y: Tensor, points: int, steps: int) -> "_Own":
        inputs, residuals = torch.column_stack([x, shared]).cpu(), (y - shared).cpu()
        offset, stretch = inputs.mean(0), inputs.std(0, correction=0)
        stretch = stretch.where(stretch > 1e-12 * offset.abs(), torch.inf)
        inputs, scale = (inputs - offset) / stretch, residuals.square().mean().sqrt() + 1e-150
        features = Features.around(inputs, points)
        found = fit_bends(features, Rows(inputs, residuals / scale), steps)
        parts = scale * found.mean[0], scale * found.root[0], scale**2 * found.noise[0]
        return _read_own(on_device(_write(cls(features, offset, stretch, *parts)), x.device))

    def _mean_at(self, x: Tensor) -> Tensor:
        return torch.cat([self._at(part) @ self.mean for part in x.split(CHUNK)])

    def _variance_at(self, x: Tensor) -> Tensor:
        return torch.cat([(self._at(part) @ self.root).square().sum(1) for part in x.split(CHUNK)])

    def _covariance_at(self, x: Tensor) -> Tensor:
        spread = self._at(x) @ self.root
        return spread @ spread.T

    def _noise_at(self, x: Tensor) -> Tensor:
        return self.noise.expand(len(x))

    def _at(self, x: Tensor) -> Tensor:
        return self.features((x - self.offset) / self.stretch)


def _write(part: FusedGP | _Own) -> dict[str, Tensor]:
    if isinstance(part, FusedGP):
        return write_fused(part)
    return tensors_of(part.features) | tensors_of(part)


def _read(arrays: Arrays) -> FusedGP | _Own:
    return _read_own(arrays) if "stretch" in arrays else FusedGP.from_arrays(arrays)


def _read_own(arrays: Arrays) -> _Own:
    return built(_Own, {**arrays, "features": built(Features, arrays)})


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
