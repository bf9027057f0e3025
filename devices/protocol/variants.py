"""Variants: users' objects as the items of a tensor. They travel and are stored encoded, never pickled."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.protocol import host_data, pickling
from eagre.devices.protocol.errors import NotFoundError

CopyArray = Callable[[Any], Any]


class Codec(NamedTuple):
    name: str
    cls: type
    encode: Callable[[Any], tuple[Any, Sequence[Any]]]
    decode: Callable[[Any, list[Any]], Any]
    copy: Callable[[Any, str, CopyArray], Any] | None


class Item(NamedTuple):
    name: str
    metadata: str  # JSON
    arrays: list[Any]


class Encoded(NamedTuple):
    """An array of variants on its way between processes, or to a file."""

    shape: tuple[int, ...]
    items: list[Item]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for item in self.items for array in item.arrays)


_codecs: dict[str, Codec] = {}  # by name
_by_class: dict[type, Codec] = {}  # a class that was defined again stays, as its objects may still be in tensors
shipped: dict[str, bytes] = {}  # the definitions that every device needs, the latest last
_unopened: list[bytes] = []  # on a device, those that it has not needed yet


def register_variant(
    name: str,
    cls: type,
    *,
    encode: Callable[[Any], tuple[Any, Sequence[Any]]],
    decode: Callable[[Any, list[Any]], Any],
    copy: Callable[[Any, str, CopyArray], Any] | None = None,
) -> None:
    """Lets instances of `cls` be the items of tensors of dtype `eg.variant`. A name may be registered again.

    `encode(obj)` gives JSON metadata and a list of arrays, and `decode(metadata, arrays)` the object.
    `copy(obj, direction, copy_array)` moves an object to or from a GPU; by default, through those two.
    """
    if not isinstance(name, str) or not isinstance(cls, type) or not (callable(encode) and callable(decode)):
        raise TypeError("register_variant takes a name, a class, and the functions encode= and decode=")
    codec = Codec(name, cls, encode, decode, copy)
    shipped[f"variant {len(shipped)}"] = pickling.pack(codec, f"the variant {name!r}")
    _add(codec)


def define(definition: bytes) -> None:
    """On a device. It is opened on first use, so that a codec that cannot load fails only variants' ops."""
    _unopened.append(definition)


def _add(codec: Codec) -> None:
    _codecs[codec.name] = _by_class[codec.cls] = codec


def _known() -> dict[str, Codec]:
    while _unopened:
        _add(pickling.unpack(_unopened.pop(0)))
    return _codecs


def _find(obj: object) -> Codec | None:
    _known()
    return next((_by_class[cls] for cls in type(obj).__mro__ if cls in _by_class), None)


def _codec_of(obj: object) -> Codec:
    if (codec := _find(obj)) is None:
        raise TypeError(f"{type(obj).__name__} is not a variant type; declare it with eg.register_variant")
    return codec


def holds_variants(obj: Any) -> bool:
    """Whether this is a registered object, or nested lists or an object array that start with one."""
    if _find(obj) is not None:
        return True
    if isinstance(obj, np.ndarray):
        return obj.dtype.kind == "O" and (obj.size == 0 or _find(obj.flat[0]) is not None)
    return isinstance(obj, list | tuple) and len(obj) > 0 and holds_variants(obj[0])


def as_array(obj: Any) -> Any:
    """Data that has no declared dtype, and may be variants. Python's numbers get 64 bits, as in NumPy."""
    return as_variant_array(obj) if holds_variants(obj) else host_data.as_host_array(obj, None, 64)


def as_variant_array(obj: Any) -> Any:
    """An object array from a registered object, or from nested lists or an array of them."""
    if _find(obj) is None and isinstance(obj, np.ndarray):
        for item in obj.flat:
            _codec_of(item)
        return _array(obj.flat, obj.shape)
    if _find(obj) is None and isinstance(obj, list | tuple):
        return np.stack([as_variant_array(row) for row in obj]) if obj else _array((), (0,))
    _codec_of(obj)
    return _array([obj], ())


def _array(objects: Iterable[Any], shape: tuple[int, ...]) -> Any:
    return np.fromiter(objects, object).reshape(shape)  # unlike `np.array`, it never looks inside an object


def _encode(codec: Codec, obj: Any) -> tuple[Any, list[Any]]:
    metadata, arrays = codec.encode(obj)
    parts = list(arrays)
    for part in parts:
        host_data.check_readable(part)
    return metadata, parts


def to_wire(array: Any, to_host: CopyArray = np.asarray) -> Any:
    """An array as it travels: contiguous, which the object store takes without pickling, or else encoded."""
    if array.dtype.kind != "O":
        return np.asarray(array, order="C")
    items = []
    for obj in array.flat:
        codec = _codec_of(obj)
        metadata, arrays = _encode(codec, obj)
        arrays = [to_host(part) for part in arrays]
        if any(part.dtype.kind == "O" for part in arrays):
            raise TypeError(f"the encode function of the variant {codec.name!r} returned an object array")
        items.append(Item(codec.name, json.dumps(metadata), arrays))
    return Encoded(array.shape, items)


def from_wire(data: Any) -> Any:
    if not isinstance(data, Encoded):
        return data
    codecs = _known()
    for item in data.items:
        if item.name not in codecs:
            raise NotFoundError(f"the variant {item.name!r} is not registered; call eg.register_variant first")
    objects = [codecs[i.name].decode(json.loads(i.metadata), [a.copy() for a in i.arrays]) for i in data.items]
    return _array(objects, data.shape)


def copied(array: Any, direction: str, copy_array: CopyArray) -> Any:
    """The variants with their arrays moved by `copy_array`."""

    def copy(obj: Any) -> Any:
        codec = _codec_of(obj)
        if codec.copy is not None:
            return codec.copy(obj, direction, copy_array)
        metadata, arrays = _encode(codec, obj)
        return codec.decode(metadata, [copy_array(part) for part in arrays])

    return _array([copy(obj) for obj in array.flat], array.shape)
