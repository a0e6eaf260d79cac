"""From fused layers back to a module."""

import copy
import hashlib
from collections.abc import Collection

from torch import Tensor, nn

from torch_spahm.errors import InputError
from torch_spahm.nn._structure import Layers, Structure
from torch_spahm.nn._trace import trace
from torch_spahm.nn._user_module import unwrap

_ARGUMENT = {"kind": "a tensor", "digest": hashlib.sha256(b"()").hexdigest()[:16]}
"""How older files hold an optional argument of `forward`. Only their layers can be compared."""


class Network(nn.Module):
    """Runs a structure without the class that it was traced from. Its state dict is the same."""

    def __init__(self, structure: Structure, layers: Layers) -> None:
        super().__init__()
        self._structure = structure
        for name, layer in layers.items():
            *path, last = name.split(".")
            parent: nn.Module = self
            for part in path:
                if part not in parent._modules:
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(last, layer)

    def forward(self, x: Tensor) -> Tensor:
        layers = dict(self.named_modules())
        return self._structure.outputs(layers, x, whole=True, training=self.training)


def build_module(structure: Structure, layers: Layers, like: nn.Module | None) -> nn.Module:
    """Put `layers` in a copy of `like`, or else in a `Network`, in evaluation mode."""
    own_code = [step for step in structure.steps if step.op == "shared"]
    if like is None:
        if own_code:
            raise InputError(
                f"The network uses {own_code[0]}, which only the clients have. Pass like=, a "
                "module of their class."
            )
        return Network(structure, layers).eval()
    like = unwrap(like)[0]
    names = shared_modules(structure, like)
    model = copy.deepcopy(like).eval()
    model.zero_grad()
    before = trace(model, names)
    require_same(before.structure, structure)
    for name, layer in before.layers.items():
        kept = next(iter(layer.state_dict().values()))
        for key, value in layer.named_parameters():
            layers[name].get_parameter(key).requires_grad_(value.requires_grad)
        layer.__dict__.update(vars(layers[name].to(kept)))  # in place, as it may have two names
    after = trace(model, names)
    is_resized = structure.widths(before.layers) != structure.widths(dict(like.named_modules()))
    is_fixed = is_resized and before.sizes.items() & after.sizes.items()
    if not is_fixed and after.structure.steps == before.structure.steps:
        return model
    if own_code:
        raise InputError(
            "forward has a width written into a view or a reshape, and the fused network is "
            "wider. Write x.flatten(1) there."
            if is_fixed
            else "forward computes with a layer's width, which fusing changes. Use a constant."
        )
    return Network(structure, before.layers).eval()


def shared_modules(structure: Structure, model: nn.Module) -> Collection[str]:
    names = {step.name for step in structure.steps if step.op == "shared"}
    return names.intersection(dict(model.named_modules()))


def require_same(own: Structure, fused: Structure) -> None:
    steps, others = own.steps, fused.steps
    if any(step.kwargs == _ARGUMENT for step in others):
        steps, others = [*own.layers.values()], [*fused.layers.values()]
        steps, others = ([s.model_copy(update={"inputs": ()}) for s in e] for e in (steps, others))
    for mine, theirs in zip(steps, others, strict=False):
        if mine != theirs:
            cause = "other settings or shared weights" if str(mine) == str(theirs) else theirs
            raise InputError(
                f"expected the fused network's structure, but for {mine} it has {cause}."
            )
    if len(steps) != len(others):
        raise InputError(f"expected the fused {len(others)} steps, got {len(steps)}.")
