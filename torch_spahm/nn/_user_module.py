"""A user's module as it runs: without its wrappers, and held against what tracing made of it."""

import copy
from collections.abc import Collection, Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from torch_spahm.errors import InputError
from torch_spahm.nn._probes import noise
from torch_spahm.nn._structure import Structure

_TOLERANCE = 0.02  # of the largest output, which leaves room for half precision
_CHECKED_ROWS = 16


def twin_of(model: nn.Module) -> nn.Module:
    """Copy a module in evaluation mode, with the same tensors and without any wrapper."""
    memo: dict[int, Any] = {id(own): own for own in (*model.parameters(), *model.buffers())}
    for wrapper in reversed(list(model.modules())):
        if inside := _wrapped(wrapper):
            memo[id(wrapper)] = copy.deepcopy(wrapper.get_submodule(inside), memo)
    return copy.deepcopy(model, memo).eval()


def unwrap(model: Any, names: Collection[str] = ()) -> tuple[Any, list[str]]:
    """Take off `DataParallel` and `torch.compile`, here and in these names of submodules."""
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    if not any(map(_wrapped, modules.values())):
        return model, list(names)

    def shortened(path: list[str]) -> str:
        parents = (modules.get(".".join(path[:depth])) for depth in range(len(path)))
        return ".".join(p for p, parent in zip(path, parents, strict=True) if p != _wrapped(parent))

    return twin_of(model), [shortened(name.split(".")) for name in names]


def _wrapped(module: nn.Module | None) -> str | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in getattr(module, "_modules", ()) else None


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """The state dict, but for the other objects that `get_extra_state` may put there."""
    return {name: own for name, own in module.state_dict().items() if isinstance(own, Tensor)}


def refuse_adapters(model: nn.Module, fused: Collection[str], shared: Collection[str]) -> None:
    """Refuse a fixed matrix with two thin factors beside it, unless those are fused or shared."""
    for name, module in reversed(dict(model.named_modules()).items()):
        matrices = {k: v for k, v in module.named_parameters(name) if v.ndim > 1}
        for base, down, up in permutations(matrices, 3) if len(matrices) == 3 else ():
            (outputs, inputs), rank = matrices[base].shape[:2], len(matrices[down])
            is_pair = (matrices[down].shape[1], *matrices[up].shape[:2]) == (inputs, outputs, rank)
            is_added = matrices[up].requires_grad > matrices[base].requires_grad
            is_handled = any(up.startswith(f"{prefix}.") for prefix in (*fused, *shared))
            if is_pair and (is_added or "lora" in up.lower()) and not is_handled:
                raise InputError(
                    f"cannot fuse the low-rank (LoRA) adapter on {base!r}. Merge each adapter "
                    "first, by peft's merge_and_unload() or by adding scale * up.weight @ "
                    "down.weight to a plain layer's weight, and call requires_grad_() on the layer."
                )


@torch.no_grad()
def require_faithful(
    model: nn.Module, structure: Structure, shape: Sequence[int], rows: Tensor | None
) -> None:
    """Refuse a module whose real outputs are not those of its traced steps.

    Args:
        shape: Of one input to the first fused layer.
        rows: Inputs that the module reads. Without them it is given noise, which also stands in
            for the output of any shared module before that layer.
    """
    twin, seen = twin_of(model), dict[str, Tensor]()
    layers: dict[str, Any] = dict(twin.named_modules())
    last = structure.steps[structure.last].name
    like, random = layers[last].weight, torch.Generator().manual_seed(0)
    probes = noise((_CHECKED_ROWS, *shape), random, like)
    own_code = [step.name for step in structure.steps if step.op == "shared"]
    for step in structure.steps[: structure.source + 1] if rows is None else ():
        if step.op == "shared" and step.name in layers:
            layers[step.name].forward = lambda *_, **__: probes.clone()
    first = layers[next(iter(structure.layers.values())).name]
    first.register_forward_pre_hook(lambda _, args: seen.update(read=args[0].clone()))
    layers[last].register_forward_hook(lambda _, __, made: seen.update(made=made.clone()))

    def run(x: Tensor) -> tuple[Any, Tensor | None]:
        """With code that only the client has, it is the fused layers' outputs that are compared."""
        seen.clear()
        output = twin(x.clone())
        return (seen.get("made"), seen.get("read")) if own_code else (output, x.clone())

    for x in [probes, probes.flatten(1), probes.squeeze(1)] if rows is None else [rows]:
        x = x[:_CHECKED_ROWS].to(like if x.is_floating_point() else like.device)
        with torch.random.fork_rng([like.device] if like.is_cuda else []):
            try:
                (real, read), (again, _) = run(x), run(x)
            except Exception:  # the user's own code need not accept made-up inputs
                continue
        if read is not None and isinstance(real, Tensor):
            is_random = not _is_close(real, again)  # as with dropout that is never switched off
            if is_random or _is_close(real, structure.outputs(layers, read, whole=not own_code)):
                return
        raise InputError(
            f"{type(model).__name__} gives other outputs than its traced steps do. Its forward "
            "must not take another branch under torch.fx, as it does after isinstance(x, Tensor)."
        )


def _is_close(real: Tensor, other: Tensor) -> bool:
    real, other = real.double().nan_to_num(), other.double().nan_to_num()
    return real.shape == other.shape and bool(
        (real - other).abs().max() <= _TOLERANCE * real.abs().max()
    )
