"""Dataclasses as JSON in a tensor, since only tensors travel and are stored."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from torch_spahm._arrays import Arrays, pack_words, unpack_words
from torch_spahm.errors import InputError

T = TypeVar("T")

_adapter: Any = cache(TypeAdapter)


def to_json(record: Any) -> bytes:
    return _adapter(type(record)).dump_json(record)


def from_json(text: str | bytes, kind: type[T]) -> T:
    return _adapter(kind).validate_json(text)


def pack(record: Any) -> Tensor:
    return pack_words([to_json(record).decode()])


def unpack(arrays: Arrays, name: str, kind: type[T]) -> T:
    """Read ``arrays[name]``, and hold each field to its annotation."""
    try:
        return from_json("".join(unpack_words(arrays, name)), kind)
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, (name, *fault["loc"])))
        raise InputError(f"{where}: expected a {kind.__name__} ({fault['msg']})") from error
