"""A network's layers as named arrays, and the check that they fit together."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_spahm._arrays import Arrays, pack_words, unpack_words
from torch_spahm.errors import InputError
from torch_spahm.nn import _steps as ops
from torch_spahm.nn._structure import Layers, Structure

_PREFIX = "layers/"
_LARGEST_SIDE = {1: 8192, 2: 256, 3: 64}
_USUAL_SIDES = (32, 28)
_MAX_INPUT_SIZE = 2**24
_HALVES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16)}


def write_layers(layers: Layers) -> dict[str, Tensor]:
    """Half precision is widened, as NumPy and the solvers cannot take all of it."""
    return {
        f"{_PREFIX}{name}.{key}": value.to(torch.promote_types(value.dtype, torch.float32))
        for name, layer in layers.items()
        for key, value in layer.state_dict().items()
        if value.is_floating_point()
    }


def read_layers(structure: Structure, arrays: Arrays, like: Tensor | None = None) -> Layers:
    """Build the layers from copies of the arrays, with the dtype and the device of `like`."""
    layers = {}
    for step in structure.layers.values():
        own = {
            key.rpartition(".")[2]: value.to(value if like is None else like, copy=True)
            for key, value in arrays.items()
            if key.rpartition(".")[0] == _PREFIX + step.name
        }
        try:
            layers[step.name] = ops.build_layer(step, own)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"expected the weights of {step}: {error}") from error
    return layers


def write_form(layers: Layers) -> dict[str, Tensor]:
    """Say what `write_layers` loses: which parameters are frozen, and any half precision."""
    named = [each for name, layer in layers.items() for each in layer.named_parameters(name)]
    notes = [name for name, value in named if not value.requires_grad]
    return {"form": pack_words([*notes, str(named[-1][1].dtype)])}


def common_form(replies: Sequence[Arrays]) -> dict[str, Tensor]:
    notes = (set(unpack_words(reply, "form")) for reply in replies)
    return {"form": pack_words(sorted(set.intersection(*notes)))}


def restore_form(layers: Layers, arrays: Arrays) -> Layers:
    """Change the layers in place, as `write_form` described them."""
    notes = unpack_words(arrays, "form") if "form" in arrays else []
    for name, layer in layers.items():
        for dtype in _HALVES.keys() & notes:
            layer.to(_HALVES[dtype])
        for key, value in layer.named_parameters(name):
            value.requires_grad_(key not in notes)
    return layers


def find_input_shape(
    structure: Structure, layers: Layers, given: Sequence[int] | None = None
) -> tuple[int, ...]:
    """Return a shape of one input to the first fused layer, with which the layers fit together."""
    fault = None
    for shape in _candidates(structure, layers) if given is None else [tuple(given)]:
        if not 0 < torch.Size(shape).numel() <= _MAX_INPUT_SIZE:
            raise InputError(f"input_shape: expected 1 to {_MAX_INPUT_SIZE} numbers, got {shape}.")
        try:
            _run_once(structure, layers, shape)
        except InputError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            fault = fault or f"With {shape}: {error}"
        else:
            return shape
    raise InputError(
        "found no input with which the layers fit together. Pass input_shape=, the shape of one "
        f"input to the first fused layer, such as (3, 24, 40). {fault}"
    )


def _candidates(structure: Structure, layers: Layers) -> Iterator[tuple[int, ...]]:
    first = next(step for step in structure.layers.values() if step.op in ops.MIXING)
    _, channels, *kernel = layers[first.name].weight.shape
    sides = [*_USUAL_SIDES, *range(1, _LARGEST_SIDE[len(kernel)] + 1)] if kernel else [0]
    return ((channels, *[side] * len(kernel)) for side in sides)


@torch.no_grad()
def _run_once(structure: Structure, layers: Layers, shape: tuple[int, ...]) -> None:
    """Run two rows through, and see that each unit stays on the second axis."""
    like = layers[structure.heads[0].name].weight
    shapes: dict[int, torch.Size] = {}
    for at, value in structure.run(layers, like.new_zeros(2, *shape)):
        step, shapes[at] = structure.steps[at], value.shape
        if at == structure.source:
            continue
        read, group = shapes[step.inputs[0]], structure.group[step.inputs[0]]
        width = shapes[structure.members(group)[0]][1]
        if step.op == "Linear":
            is_misread = len(read) != 2
        elif step.op == "flatten":
            is_misread = len(value) != 2
        elif step.op == "add":
            is_misread = read != shapes[step.inputs[1]]
        elif step.op in ops.MIXING:
            is_misread = len(read) != layers[step.name].weight.ndim
        elif step.op in ops.POOLS:
            is_misread = len(read) != int(step.op[-2]) + 2
        elif step.op in ops.LAYERS:  # after flattening, it would hold a value for each position
            is_misread = read[1] != width and getattr(layers[step.name], "num_parameters", 0) != 1
        elif step.op in ops.REDUCTIONS:
            axes = torch.tensor(step.kwargs.get("dim", step.args[0] if step.args else ()))
            is_misread = value.shape[:2] != read[:2] or bool((axes % len(read) < 2).any())
        else:
            is_misread = False
        if is_misread:
            raise InputError(
                f"cannot fuse {step} on a tensor of shape {('N', *read[1:])}: expected it to "
                f"keep apart the {width} units on the second axis."
            )
