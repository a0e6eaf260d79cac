"""The one way in which this package compiles a loop."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(**options: Any) -> Callable[[Loop], Loop]:
    """Decorate as `numba.njit` does, with a cache on disk if there is anywhere to write one.

    A read-only install with no home has nowhere, and compiles in each process. A shared temporary
    folder would not do, since numba runs whatever it finds in its cache.
    """

    def decorate(loop: Any) -> Any:
        try:
            return njit(cache=True, **options)(loop)
        except RuntimeError:
            return njit(**options)(loop)

    return decorate
