"""GPyTorch's own kernels and means as JSON, so that they can be sent and stored without pickle."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch import kernels, means

# The constructor arguments that each class keeps as attributes of the same name.
_KERNELS: dict[str, tuple[str, ...]] = {
    "ConstantKernel": (),
    "CosineKernel": (),
    "LinearKernel": ("ard_num_dims",),
    "MaternKernel": ("ard_num_dims", "nu"),
    "PeriodicKernel": ("ard_num_dims",),
    "PiecewisePolynomialKernel": ("ard_num_dims", "q"),
    "PolynomialKernel": ("power",),
    "RBFKernel": ("ard_num_dims",),
    "RQKernel": ("ard_num_dims",),
    "SpectralMixtureKernel": ("ard_num_dims", "num_mixtures"),
}
_COMBINATIONS = ("AdditiveKernel", "ProductKernel")
_SIZES = ("ard_num_dims", "num_mixtures", "input_size")


def describe(module: Any) -> dict[str, Any]:
    """Describe a kernel's or a mean's structure. Raise `LookupError` for a class not known here."""
    name = type(module).__name__
    if type(module) is not getattr(kernels, name, getattr(means, name, None)):
        raise LookupError(name)
    if name in _COMBINATIONS:
        return {"class": name, "parts": [describe(part) for part in module.kernels]}
    if name == "ZeroMean":
        return {"class": name}
    options: dict[str, Any]
    if name == "ConstantMean":
        options, batch = {}, module.batch_shape
    elif name == "LinearMean":
        options = {"input_size": module.weights.shape[-2], "bias": module.bias is not None}
        batch = module.weights.shape[:-2]
    elif name == "ScaleKernel":
        options, batch = {"parts": [describe(module.base_kernel)]}, module.raw_outputscale.shape
    else:
        options = {key: getattr(module, key) for key in _KERNELS[name]}
        batch = module.batch_shape
        if module.active_dims is not None:
            options["active_dims"] = module.active_dims.tolist()
    given = {key: value for key, value in options.items() if value is not None}
    return {"class": name, **given, **({"batch_shape": list(batch)} if batch else {})}


def build(description: dict[str, Any], max_size: int) -> Any:
    """Build what `describe` described, unless a parameter would have over `max_size` entries."""
    options = dict(description)
    name = options.pop("class")
    parts = [build(part, max_size) for part in options.pop("parts", [])]
    sizes = [*options.get("batch_shape", []), *(options[key] for key in _SIZES if key in options)]
    if not all(isinstance(size, int) and size > 0 for size in sizes) or math.prod(sizes) > max_size:
        raise ValueError(f"{name} has impossible sizes")
    if "batch_shape" in options:
        options["batch_shape"] = torch.Size(options["batch_shape"])
    maker: Callable[..., Any]
    if name in ("ZeroMean", "ConstantMean", "LinearMean"):
        maker = getattr(means, name)
    elif name in (*_KERNELS, *_COMBINATIONS, "ScaleKernel"):
        maker = getattr(kernels, name)
    else:
        raise LookupError(name)
    with torch.random.fork_rng(devices=[]):  # LinearMean draws its first weights
        return maker(*parts, **options)
