"""A stand-in for a CUDA device, so that the code for one runs on every commit.

Its tensors live in ordinary memory, and are known by a mark on their storage. It refuses what a GPU
refuses, counts the traffic to and from the host, and sums `index_add_` in a new order each time.
It shows nothing of a GPU's speed, memory or rounding.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)

_MOVES = {"to", "cpu", "cuda", "as_tensor", "tensor", "asarray"}
_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "unique", "bincount", "equal", "masked_select"}
_MAY_MIX = {"copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type"}


def leaves_of(values):
    """Flatten nested arguments, in a tenth of the time that torch's general way takes."""
    found = []
    for value in values:
        found += leaves_of(value) if isinstance(value, list | tuple) else [value]
    return found


def _on_cpu(value):
    return "cpu" if _names_gpu(value) else value


def is_on_gpu(value):
    if not isinstance(value, Tensor):
        return False
    with torch._C.DisableTorchFunction():
        return hasattr(value.untyped_storage(), "on_gpu")


def _marked(value):
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunction():
            value.untyped_storage().on_gpu = True
    return value


def _names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _asked_by_the_library():
    """Torch itself must not find a GPU, or it would start the driver."""
    return sys._getframe(1).f_globals["__name__"].startswith("torch_spahm")


@dataclass
class Traffic:
    uploads: int = 0
    bytes_up: int = 0
    waits: int = 0
    bytes_down: int = 0


class PretendGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.traffic, self._rng = Traffic(), np.random.default_rng(0)
        self._driver = mock.patch.multiple(
            torch.cuda,
            is_available=_asked_by_the_library,
            device_count=lambda: 1,
            _lazy_init=lambda: None,
        )

    def __enter__(self):
        self._driver.start()
        return super().__enter__()

    def __exit__(self, *details):
        self._driver.stop()
        return super().__exit__(*details)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__len__":
            return func(*args)
        leaves = leaves_of([*args, *kwargs.values()])
        there, asked = any(map(is_on_gpu, leaves)), any(map(_names_gpu, leaves))
        if name == "_parse_to":  # how a module reads the arguments of its `to`
            device, *rest = func(*args, **kwargs)
            return (GPU if there else device, *rest)
        if func is torch.device or not (there or asked or name == "cuda"):
            return func(*args, **kwargs)
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            found = answers.get(getattr(func.__self__, "__name__", ""))
            return _marked(func(*args)) if found is None else found
        if asked:
            args, kwargs = tuple(map(_on_cpu, args)), {k: _on_cpu(v) for k, v in kwargs.items()}
        if name in _MOVES:
            return self._move(func, name, args, kwargs, asked)
        if name in ("numpy", "__array__"):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            return self._copy(args[0].detach(), to_gpu=False).numpy()

        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        on_host = [each for each in tensors if each.ndim and not is_on_gpu(each)]
        is_gpu_index = name.endswith("etitem__") and not is_on_gpu(args[0])
        if there and (is_gpu_index or (on_host and name not in _MAY_MIX)):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device.")
        is_masked = name == "__getitem__" and any(each.dtype == torch.bool for each in tensors[1:])
        self.traffic.waits += name in _READS or name in _SIZED_BY_VALUES or is_masked
        if name == "index_add_":
            order = torch.from_numpy(self._rng.permutation(len(args[2])))
            args = (*args[:2], args[2][order], args[3].index_select(args[1], order))
        result = func(*args, **kwargs)
        if name != "copy_" and (asked or kwargs.get("device") is None):
            for leaf in leaves_of([result]):
                _marked(leaf)
        return result

    def _move(self, func, name, args, kwargs, asked):
        source, targets = args[0], [*args[1:], kwargs.get("device")]
        result = source if name in ("cpu", "cuda") else func(*args, **kwargs)
        is_named = name == "cpu" or any(isinstance(t, str | torch.device | Tensor) for t in targets)
        to_gpu = asked or name == "cuda" or any(map(is_on_gpu, targets if is_named else [source]))
        if to_gpu != is_on_gpu(source):
            return self._copy(result, to_gpu)
        return _marked(result) if to_gpu else result

    def _copy(self, tensor, to_gpu):
        size = tensor.numel() * tensor.element_size()
        if to_gpu:
            self.traffic.uploads += 1
            self.traffic.bytes_up += size
            return _marked(tensor.clone())
        self.traffic.waits += 1
        self.traffic.bytes_down += size
        return tensor.clone()


@contextmanager
def waits_by_sweep(gpu):
    """Yield a list that gets the number of waits for a `PretendGPU` in each sweep."""
    from torch_spahm.search.sweep import Sweep  # numba is slow to import

    waits, call = [], Sweep.__call__

    def counted(sweep, state):
        before, later = gpu.traffic.waits, call(sweep, state)
        waits.append(gpu.traffic.waits - before)
        return later

    with mock.patch.object(Sweep, "__call__", counted):
        yield waits
