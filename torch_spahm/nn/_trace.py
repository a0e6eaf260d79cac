"""From a user's module to its structure, by symbolic tracing."""

import hashlib
import json
import operator
from collections.abc import Collection
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor, fx, nn

from torch_spahm.errors import InputError
from torch_spahm.nn import _steps as ops
from torch_spahm.nn._steps import Step
from torch_spahm.nn._structure import Layers, Structure
from torch_spahm.nn._user_module import refuse_adapters, tensors_of, twin_of

_LAYER_TYPES = {getattr(nn, name) for name in ops.LAYERS}
_ALIASES = {
    "view": "reshape",
    "log_sigmoid": "logsigmoid",
    "_threshold": "threshold",
    "div": "truediv",
}
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv"}
_VIEWS = ops.DROPOUTS | {
    *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"),
    *("getitem", "getattr", "detach", "narrow", "select", "chunk", "split", "unbind"),
    *("t", "transpose", "permute"),
}
"""What may return the memory that it was given."""
_NO_EFFECT = {"contiguous", "clone"}
_ABOUT_SHAPE = {"size", "getattr", "dim"}
_IGNORED = {"inplace", "training", "_stacklevel"}


@dataclass(frozen=True)
class Traced:
    """A module's structure.

    Attributes:
        layers: The module's own.
        sizes: The number of columns that `forward` asks of each `view`, where it names one.
    """

    structure: Structure
    layers: Layers
    sizes: dict[int, int]


def trace(model: Any, shared: Collection[str] = ()) -> Traced:
    """Find the layers of `model`, which is left as it is."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise InputError(f"expected a plain torch.nn.Module, got {type(model).__name__}.")
    try:
        traced = _trace(model, shared)
    except InputError:
        refuse_adapters(model, (), shared)  # the truer cause
        raise
    refuse_adapters(model, traced.layers, shared)
    return traced


def _trace(model: nn.Module, shared: Collection[str]) -> Traced:
    modules = dict(model.named_modules())
    if unknown := [name for name in shared if not name or name not in modules]:
        raise InputError(f"shared: expected names of submodules, got {unknown}.")
    for name, value in (*model.named_parameters(), *model.named_buffers()):
        is_learned = isinstance(value, nn.Parameter) or "running_" in name  # a mask may hold -inf
        if nn.parameter.is_lazy(value) or (is_learned and not value.isfinite().all()):
            raise InputError(f"{name}: expected trained, finite weights.")
    is_training = any(parameter.requires_grad for parameter in model.parameters())
    frozen = [name for name, module in modules.items() if is_training and _is_frozen(module)]
    _refuse_hooks(modules, [*shared, *frozen])
    # Tracing stores constants on the module, and evaluation mode must not leak to the user's.
    twin = twin_of(model)
    try:
        graph = _Tracer({*shared, *frozen}).trace(twin)
    except Exception as error:
        raise InputError(
            f"cannot trace {type(model).__name__}.forward: {error}. It must run on one tensor, and "
            "not branch or loop on its values or sizes, except in a module named in shared=."
        ) from error
    reader = _Reader(twin, shared, frozen)
    for node in graph.nodes:
        reader.read(node)
    reader.restore_last_views()
    structure = Structure(reader.live_steps())
    layers = {step.name: modules[step.name] for step in structure.layers.values()}
    weights = [layers[step.name].weight for step in structure.layers.values()]
    if len({id(weight) for weight in weights if weight is not None}) < sum(
        weight is not None for weight in weights
    ):
        tied = next(n for n, own in layers.items() if sum(own.weight is w for w in weights) > 1)
        raise InputError(f"cannot fuse {tied!r}, whose weights are used more than once.")
    return Traced(structure, layers, reader.sizes)


class _Proxy(fx.Proxy):
    """Records `a += b` as in place, where torch's records `a = a + b`."""

    def _augment(self, function: Any, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = partialmethod(_augment, operator.iadd)
    __isub__ = partialmethod(_augment, operator.isub)
    __imul__ = partialmethod(_augment, operator.imul)
    __itruediv__ = partialmethod(_augment, operator.itruediv)


class _Tracer(fx.Tracer):
    """Looks inside torch's modules that hold nothing, so that `nn.ReLU` and `F.relu` are one."""

    def __init__(self, closed: set[str]) -> None:
        super().__init__()
        self.closed = closed

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_args_for_root(self, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        """Call the module as a user does, so that every other argument has its default."""
        return lambda x: self.root(x), [self.create_proxy("placeholder", "x", (), {})]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if m is self.root:
            return False
        home = type(m).__module__.rpartition(".")[2]
        is_plain = home in ("activation", "pooling", "dropout", "flatten", "linear")
        return module_qualified_name in self.closed or (
            super().is_leaf_module(m, module_qualified_name)
            and not (is_plain and not m.state_dict())
        )


class _Reader:
    """Turns a graph's nodes into steps, in order."""

    def __init__(self, root: nn.Module, shared: Collection[str], frozen: Collection[str]) -> None:
        self.root, self.shared, self.frozen = root, shared, frozen
        self.steps: list[Step] = []
        self.sizes: dict[int, int] = {}
        self.step_of: dict[fx.Node, int] = {}  # lacks the nodes that only compute with shapes
        self.fused: set[int] = set()  # the steps that depend on a fused layer
        self.memory: dict[fx.Node, fx.Node] = {}  # the node that made the tensor that each views
        self.stale: dict[fx.Node, str] = {}  # what changed each through another view of it
        self.views: dict[int, Step] = {}  # as written, for those that were read as flattening

    def read(self, node: fx.Node) -> None:
        flat: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), flat.append)
        tensors = [each for each in flat if each in self.step_of]
        inputs = tuple(self.step_of[each] for each in tensors)
        name = str(getattr(node.target, "__name__", node.target))
        is_function = node.op in ("call_function", "call_method", "output")
        is_about_shape = name in _ABOUT_SHAPE and node.args[1:] not in [("T",), ("data",)]
        if is_function and (is_about_shape or not inputs):
            return
        for cause in filter(None, map(self.stale.get, tensors)):
            raise InputError(
                f"cannot fuse {cause}, which changes a view in place while the tensor is still in "
                "use. Write it out of place."
            )
        is_in_place = is_function and bool(
            node.kwargs.get("inplace") or name.endswith("_") or name in _AUGMENTED
        )
        is_view = is_in_place or (is_function and name in _VIEWS)
        self.memory[node] = self.memory[tensors[0]] if is_view else node
        if is_function:
            if name in _NO_EFFECT or (node.op == "output" and isinstance(node.args[0], fx.Node)):
                self.step_of[node] = self.output = inputs[0]
                return
            step = self._function(node, name, inputs)
        elif node.op == "placeholder":
            step = Step(op="input")
        elif node.op == "call_module":
            step = self._module(name, inputs)
        else:
            step = _opaque(name, "a tensor", (), {"": operator.attrgetter(name)(self.root)})
        self.step_of[node] = self.output = at = len(self.steps)
        self.steps.append(Step.model_validate_json(step.model_dump_json()))
        if step.op in ops.LAYERS or self.fused.intersection(inputs):
            self.fused.add(at)
        for other, memory in self.memory.items() if is_in_place else ():
            if memory is self.memory[node] and self.step_of[other] in (inputs[0], at):
                self.step_of[other] = at
            elif memory is self.memory[node]:
                self.stale[other] = name

    def restore_last_views(self) -> None:
        """After the last layer no width changes, and a view need not be a flattening."""
        last = max((at for at, step in enumerate(self.steps) if step.op in ops.MIXING), default=0)
        for at, step in self.views.items():
            if at > last:
                self.steps[at] = step
                self.sizes.pop(at, None)

    def live_steps(self) -> list[Step]:
        """Leave out what the output does not depend on."""
        live = {0, self.output}
        for at in reversed(range(len(self.steps))):
            live |= set(self.steps[at].inputs) if at in live else set()
        place = {at: new for new, at in enumerate(sorted(live))}
        return [
            self.steps[at].model_copy(update={"inputs": (*map(place.get, self.steps[at].inputs),)})
            for at in place
        ]

    def _module(self, name: str, inputs: tuple[int, ...]) -> Step:
        module = self.root.get_submodule(name)
        kind, is_hidden = type(module).__name__, bool(self.fused.intersection(inputs))
        is_shared = name in self.shared or (name in self.frozen and not is_hidden)
        if type(module) in _LAYER_TYPES and not is_shared:
            if getattr(module, "groups", 1) != 1:
                raise InputError(f"cannot fuse {name!r}, a convolution with groups.")
            if not getattr(module, "track_running_stats", True):
                raise InputError(f"cannot fuse {name!r}, a batch norm with no running statistics.")
            return Step(op=kind, inputs=inputs, name=name, kwargs=ops.settings_of(module))
        if tensors_of(module) and not is_shared and not is_hidden:
            raise InputError(
                f"cannot fuse {name!r} ({kind}). If it is the same on every client, freeze it or "
                f"pass shared=[{name!r}]."
            )
        return _opaque(name, kind, inputs, tensors_of(module))

    def _function(self, node: fx.Node, name: str, inputs: tuple[int, ...]) -> Step:
        op = (_ALIASES | _AUGMENTED).get(name, name.rstrip("_"))
        kwargs = {key: value for key, value in node.kwargs.items() if key not in _IGNORED}
        given = node.args or (kwargs.pop("input", None),)
        args: Any = [a for a in given if not (isinstance(a, fx.Node) and a in self.step_of)]
        if op in ("linear", "conv1d", "conv2d", "conv3d"):
            self._refuse_own_layer(node)
        if op == "reshape" and "shape" in kwargs:
            args = [kwargs.pop("shape")]
        if op == "reshape":
            sizes = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
            args = [None if isinstance(size, fx.Node) else size for size in sizes]
            if len(args) == 2 and inputs[0] in self.fused and args[1] != 1:
                if args[1] is not None:
                    self.views[len(self.steps)] = Step(op=op, inputs=inputs, args=tuple(args))
                if args[1] not in (None, -1):
                    self.sizes[len(self.steps)] = args[1]
                return Step(op="flatten", inputs=inputs, args=(1,))
        in_order = op in ("add", "mul") or given[0] in self.step_of
        in_order &= not (kwargs and op in _AUGMENTED.values())  # such as alpha=
        try:
            json.dumps([args, kwargs])
        except TypeError:
            in_order = False
        # Clients must agree on the constants, but not on a device.
        constants = fx.node.map_arg((given, kwargs), lambda _: None) if op != "to" else ()
        if op not in ops.KNOWN or not in_order or (op == "reshape" and None in args[1:]):
            return _opaque(name, "a function", inputs, {}, constants)
        if op == "mul" and args and not args[0] > 0:
            return _opaque(name, "by a number that is not positive", inputs, {}, constants)
        return Step(op=op, inputs=inputs, args=tuple(args), kwargs=kwargs)

    def _refuse_own_layer(self, node: fx.Node) -> None:
        trained = {name for name, value in self.root.named_parameters() if value.requires_grad}
        for each in node.all_input_nodes:
            if each.op == "get_attr" and each.target in trained:
                raise InputError(
                    f"cannot fuse {each.target!r}, which is used by a subclass of a layer or by a "
                    "function. Use torch's own Linear or Conv class, or freeze it if it is the "
                    "same on every client."
                )


def _opaque(
    name: str, kind: str, inputs: tuple[int, ...], tensors: dict[str, Tensor], constants: Any = ()
) -> Step:
    """The digest lets the server see that every client's weights and constants are the same."""
    digest = hashlib.sha256(repr(constants).encode())
    for value in tensors.values():
        digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    kwargs = {"kind": kind, "digest": digest.hexdigest()[:16]}
    return Step(op="shared", inputs=inputs, name=name, kwargs=kwargs)


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)


def _refuse_hooks(modules: dict[str, nn.Module], shared: Collection[str]) -> None:
    for name, module in modules.items():
        is_shared = any(f"{name}.".startswith(f"{prefix}.") for prefix in shared)
        if not is_shared and (module._forward_hooks or module._forward_pre_hooks):
            raise InputError(
                f"cannot fuse {name or type(module).__name__!r}, which has a forward hook. "
                "Remove it first, as torch.nn.utils.prune.remove does for pruning."
            )
