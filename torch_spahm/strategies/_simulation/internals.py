"""The parts of Flower that the engines need, and that its minor releases move."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import flwr

RUN_ID = 1
SERVER_NODE_ID = 1
_TESTED = "1.24 to 1.42"


def find(name: str, *modules: str) -> Any:
    """Return `name` from the first of Flower's `modules` that has it, or None."""
    for module in modules:
        try:
            return getattr(importlib.import_module(f"flwr.{module}"), name)
        except (ImportError, AttributeError):
            continue
    return None


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Say that an error in the block comes from a Flower whose internals are not known here."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, RuntimeError) as error:
        raise RuntimeError(
            f"simulate() does not know the internals of Flower {flwr.__version__} ({error}). It is "
            f"tested on {_TESTED}: install one of those, or upgrade torch-spahm. The strategy "
            "itself needs no internals, and still runs under `flwr run`."
        ) from error


def server_identity() -> AbstractContextManager[None]:
    """Stand in for the runtime, without which a newer Flower can make no `Message`."""
    if (identity := find("TaskIdentity", "supercore.task_identity")) is None:
        return nullcontext()
    return overriding(identity, _task_id=1, _run_id=RUN_ID, _node_id=SERVER_NODE_ID)


@contextmanager
def overriding(owner: object, **values: object) -> Iterator[None]:
    """Set existing attributes for the length of the block."""
    with explaining_failure():
        before = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
