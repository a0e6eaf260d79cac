"""The operations that can be fused, as plain data that a server can run without a client's code."""

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional

from torch_spahm._arrays import Arrays

MIXING = {"Linear", "Conv1d", "Conv2d", "Conv3d"}
NORMS = {"BatchNorm1d", "BatchNorm2d", "BatchNorm3d"}
LAYERS = MIXING | NORMS | {"PReLU"}

RECTIFIERS = {"relu", "leaky_relu", "PReLU"}
"""The activations that commute with a positive scale."""
CURVES = {
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "logsigmoid"),
    *("mish", "relu6", "selu", "sigmoid", "silu", "softplus", "softshrink", "softsign", "tanh"),
    *("tanhshrink", "threshold", "sin", "cos", "exp", "abs"),
}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
POOLS = {f"{a}{b}_pool{d}d" for a in ("", "adaptive_") for b in ("max", "avg") for d in "123"}
REDUCTIONS = {"mean", "sum", "amax", "squeeze"}
BY_UNIT = RECTIFIERS | CURVES | DROPOUTS | POOLS | REDUCTIONS | NORMS | {"flatten", "mul"}
"""What treats each unit apart from the others."""
AT_THE_ENDS = {"softmax", "log_softmax", "reshape", "unsqueeze", "sub", "truediv"}
KNOWN = LAYERS | BY_UNIT | AT_THE_ENDS | {"add", "input", "shared"}


class Step(BaseModel, frozen=True):
    """One operation on the values of earlier steps.

    Attributes:
        op: "shared" stands for whatever only the client's own code can run.
        name: The module's path, or what to call a function in a message.
        args: Those after the tensors. For a layer, `kwargs` are its constructor's.
    """

    op: Literal[*KNOWN]  # type: ignore[valid-type]
    inputs: tuple[int, ...] = ()
    name: str = ""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}

    def __str__(self) -> str:
        if self.op == "shared":
            return f"{self.name!r} ({self.kwargs.get('kind')})"
        return f"{self.name!r} ({self.op})" if self.op in LAYERS else self.op


def call(step: Step, inputs: list[Tensor], training: bool = False) -> Tensor:
    """Run a step that is not a layer."""
    if step.op == "reshape":
        return inputs[0].reshape([len(inputs[0]) if size is None else size for size in step.args])
    function: Callable[..., Tensor]
    if step.op in ("add", "sub", "mul", "truediv"):
        function = getattr(operator, step.op)
    else:
        function = getattr(functional, step.op, None) or getattr(torch, step.op)
    mode = {"training": training} if step.op in DROPOUTS else {}
    return function(*inputs, *step.args, **step.kwargs, **mode)


def settings_of(layer: nn.Module) -> dict[str, Any]:
    """Return the constructor's arguments, but for the widths."""
    kind = type(layer).__name__
    names = ["eps", "momentum", "affine"] if kind in NORMS else []
    if kind.startswith("Conv"):
        names = ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
    # A batch norm names its bias only if it has dropped it, as older torch has no such argument.
    is_named = kind in MIXING or (kind in NORMS and layer.affine and layer.bias is None)
    bias = {"bias": layer.bias is not None} if is_named else {}
    return {name: getattr(layer, name) for name in names} | bias


def build_layer(step: Step, tensors: Arrays) -> Any:
    """Make the layer around these tensors, named as in its state dict, in evaluation mode."""
    sizes = tensors["running_mean" if step.op in NORMS else "weight"].shape[:2][::-1]
    layer = getattr(nn, step.op)(*sizes, **{**step.kwargs, "device": "meta"})
    if step.op in NORMS:
        tensors = {**tensors, "num_batches_tracked": tensors["running_mean"].new_ones(()).long()}
    layer.load_state_dict(tensors, assign=True)
    return layer.eval()
