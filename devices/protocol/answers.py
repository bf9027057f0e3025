"""How a device's answers travel. Small ones go as bytes, which a socket can carry."""

import pickle
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import INLINE_BYTES, Request
from eagre.devices.protocol.specs import Spec

_SMALL_BYTES = 1024  # an array this small is quicker to copy than for Ray to share


class _Large(list[Any]):
    """Ray pickles this whole. A plain list it takes apart with msgpack, and long ones came back mixed up."""


class Notice(NamedTuple):
    """A device's warning. A client gives one for each topic."""

    topic: Hashable
    message: str
    site: Site


class Warned(NamedTuple):
    answer: Any
    notices: list[Notice]


def pack(answer: Any, request: Request | None) -> Any:
    if type(answer) is Warned:
        return answer._replace(answer=pack(answer.answer, request))
    if answer is None or request is None or request.method in ("publish", "snapshot"):
        return answer
    if request.method == "export":
        return _in_parts([answer]) if _is_plain(answer) and answer.nbytes < INLINE_BYTES else answer
    if request.method == "describe":
        return _in_parts(answer)
    if request.method != "fetch":
        return pickle.dumps((answer, False), 5)
    nbytes = answer[0].nbytes if len(answer) == 1 else sum([value.nbytes for value in answer])
    if nbytes > INLINE_BYTES and nbytes > _SMALL_BYTES * len(answer):
        return _Large(answer)
    return _in_parts(answer)


def _in_parts(answer: list[Any]) -> bytes:
    return pickle.dumps((list(map(_parts, answer)), True), 5)


def _parts(item: Any) -> Any:
    """Pickling an array or a spec takes ten times as long as pickling its parts."""
    if _is_plain(item):
        return item.shape, item.dtype.str, item.tobytes()
    return (item.shape, item.dtype.str) if type(item) is Spec and item.dtype.kind in "biufc" else item


def _whole(item: Any) -> Any:
    if type(item) is not tuple:
        return item
    return np.ndarray(*item) if len(item) == 3 else Spec(np.dtype(item[1]), item[0])


def unpack(packed: Any) -> Any:
    if type(packed) is not bytes:
        return packed._replace(answer=unpack(packed.answer)) if type(packed) is Warned else packed
    answer, has_parts = pickle.loads(packed)
    return list(map(_whole, answer)) if has_parts else answer


def pack_message(data: Any) -> bytes:
    """A small value for another device, as `unpack_export` takes it."""
    return _in_parts([data])


def unpack_export(packed: Any) -> Any:
    return unpack(packed)[0] if type(packed) is bytes else packed


def _is_plain(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"
