"""A count of the arithmetic that `fuse` does on the stand-in for a GPU, and on the host.

An operation counts once for each value, a matrix product twice for each term, a sort n log n, and a
factorisation 10 n³. The count errs towards the host: there copies count too, and so does every
operator in each line of the package that runs. That covers the loops, if numba is turned off.
"""

import dis
import math
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
from torch import Tensor

from tests.pretend_gpu import PretendGPU, is_on_gpu, leaves_of

_PRODUCTS = {"matmul", "addmm", "dot"}
_SORTS = {"sort", "argsort", "unique", "lexsort", "median", "quantile", "searchsorted"}
_FACTORISATIONS = {"eigh", "eigvalsh", "inv", "cholesky"}
_FREE = {"__get__", "__len__", "dim", "numel", "size", "detach", "view", "reshape", "unsqueeze"}
_FREE |= {"split", "chunk", "unbind", "flatten", "expand", "squeeze", "element_size", "numpy"}
_COPIES = {"__getitem__", "__setitem__", "index_select", "gather", "clone", "contiguous", "to"}
_COPIES |= {"cat", "concatenate", "stack", "hstack", "vstack", "column_stack", "cpu", "double"}
_COPIES |= {"full", "new_full", "new_zeros", "new_ones", "zeros_like", "ones_like", "full_like"}
_COPIES |= {"arange", "long", "tensor", "as_tensor"}
_MAKERS = ("arange", "array", "empty", "eye", "full", "ones", "zeros")

counts: Counter[str] = Counter()


def _cost(name: str, inputs: list, result: object) -> float:
    def shapes(values: list) -> list[tuple[int, ...]]:
        return [each.shape for each in leaves_of(values) if isinstance(each, Tensor | np.ndarray)]

    given, made = shapes(inputs), shapes([result])
    if name in _PRODUCTS and made:
        return 2 * math.prod(made[0]) * given[-2][-1]
    if name in _FACTORISATIONS:
        return 10 * given[0][0] ** 3
    size = max(map(math.prod, made if name == "__getitem__" else given + made), default=1)
    return size * math.log2(size + 2) if name in _SORTS else size


class CountingGPU(PretendGPU):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = super().__torch_function__(func, types, args, kwargs), func.__name__
        if name in _FREE:
            return _counted(result)
        if not any(map(is_on_gpu, leaves_of([*args, result]))):
            counts["host"] += _cost(name, args, result)
        elif name not in _COPIES:
            counts["device"] += _cost(name, args, result)
        return result


class _Counted(np.ndarray):
    """An array that counts what NumPy does with it, and passes that on to the results."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _run(getattr(ufunc, method), ufunc.__name__, inputs, options)

    def __array_function__(self, func, types, args, kwargs):
        return _run(func, func.__name__, args, kwargs)


def _run(function, name, args, options):
    result = function(*_plain(args), **{key: _plain(value) for key, value in options.items()})
    counts["host"] += _cost(name, args, result)
    return _counted(result)


def _plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, _Counted) else value


def _counted(value):
    if isinstance(value, tuple) and value and isinstance(value[0], np.ndarray):
        return tuple(map(_counted, value))
    return value.view(_Counted) if type(value) is np.ndarray else value


@cache
def _operators_by_line(code) -> Counter[int]:
    steps = dis.get_instructions(code)
    return Counter(each.positions.lineno for each in steps if each.opname.endswith("_OP"))


def _trace(frame, event, argument):
    if not _is_ours(frame):
        return None
    operators = _operators_by_line(frame.f_code)

    def line(frame, event, argument):
        counts["host"] += 1 + operators[frame.f_lineno]
        return line

    return line


def _is_ours(frame) -> bool:
    return frame.f_globals.get("__name__", "").startswith("torch_spahm")


@contextmanager
def counting():
    """Yield a stand-in for a GPU, and fill `counts` with the work of the "device" and "host"."""

    def counting_maker(make):
        def made(*args, **options):
            array = make(*args, **options)
            return _counted(array) if _is_ours(sys._getframe(1)) else array

        return made

    counts.clear()
    with ExitStack() as stack:
        for name in _MAKERS:
            stack.enter_context(patch.object(np, name, counting_maker(getattr(np, name))))
        gpu = stack.enter_context(CountingGPU())
        sys.settrace(_trace)
        stack.callback(sys.settrace, None)
        yield gpu
