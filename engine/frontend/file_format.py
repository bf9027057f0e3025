"""Trees of arrays as safetensors, format version 1. docs/files.md describes it."""

import json
import math
import zlib
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from eagre.devices.protocol import variants
from eagre.devices.protocol.dtypes import as_dtype, string

VERSION = 1
_VERSION_KEY, _TREE_KEY, _CHECKSUMS_KEY = "eagre.format", "eagre.tree", "eagre.crc32"
_MAX_DEPTH = 100
_SCALARS = (type(None), bool, int, float, str)
_STORED_DTYPES = {
    **{
        f"{letter}{bits}": f"{name}{bits}" for letter, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
}


class Writer:
    """Collects the plain arrays of a file, and describes how they make up the tree."""

    def __init__(self, tree: Any) -> None:
        self.arrays: dict[str, Any] = {}
        self.metadata = {_VERSION_KEY: str(VERSION), _TREE_KEY: json.dumps(self._node(tree, ()))}
        self.metadata[_CHECKSUMS_KEY] = " ".join(_checksums(self.metadata, self.arrays))

    def _node(self, tree: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"the tree is nested more than {_MAX_DEPTH} deep, or contains itself")
        if hasattr(tree, "__array__"):
            return self._array_node(_as_array(tree, path), path)
        if type(tree) in _SCALARS:
            return {"value": tree}
        if isinstance(tree, list | tuple):
            kind = "list" if isinstance(tree, list) else "tuple"
            return {kind: [self._node(item, (*path, position)) for position, item in enumerate(tree)]}
        if isinstance(tree, dict) and all(type(key) in _SCALARS for key in tree):
            return {"dict": [[key, self._node(item, (*path, key))] for key, item in tree.items()]}
        raise TypeError(
            f"cannot save the {type(tree).__name__} at {list(path)}: a tree holds tensors, arrays, numbers, text "
            "and None, in lists, tuples and dicts whose keys are text or numbers"
        )

    def _array_node(self, array: Any, path: tuple[Any, ...]) -> Any:
        array = array.astype(as_dtype(array.dtype), copy=False)
        if array.dtype.kind == "O":
            items = [
                [name, metadata, [self._array_node(part, (*path, at, n)) for n, part in enumerate(parts)]]
                for at, (name, metadata, parts) in enumerate(variants.to_wire(array).items)
            ]
            return {"variant": items, "shape": array.shape}
        if array.dtype.kind == "T":
            texts = [text.encode() for text in array.flat]
            ends = np.cumsum([len(text) for text in texts], dtype=np.int64).reshape(array.shape)
            utf8 = np.frombuffer(b"".join(texts), np.uint8)
            return {"string": self._add(utf8, path), "ends": self._add(ends, (*path, "ends"))}
        if array.dtype.kind == "c":
            return {"complex": self._add(np.stack([array.real, array.imag], axis=-1), path)}
        return {"tensor": self._add(array, path)}

    def _add(self, array: Any, path: tuple[Any, ...]) -> str:
        name = ".".join(map(str, path)) or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "_"
        self.arrays[name] = np.asarray(array, order="C")
        return name


def _as_array(leaf: Any, path: tuple[Any, ...]) -> Any:
    try:
        return variants.as_array(leaf)
    except TypeError as error:
        raise TypeError(f"cannot save the {type(leaf).__name__} at {list(path)}: {error}") from None


def read(data: Any, leaf: Any) -> Any:
    """The tree in a valid safetensors file's bytes, with `leaf` applied to each array."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:start]))
    metadata = header.pop("__metadata__", None) or {}
    arrays = {name: _stored_array(data, start, name, entry) for name, entry in header.items()}
    if _CHECKSUMS_KEY in metadata:  # first, as damage could make the file look foreign or newer
        _verify(metadata, arrays)
    if _VERSION_KEY not in metadata:  # from another writer
        return {name: leaf(array) for name, array in arrays.items()}
    if metadata[_VERSION_KEY] != str(VERSION):
        raise ValueError(f"its format version is {metadata[_VERSION_KEY]}, and this eagre reads {VERSION}; upgrade it")
    return _tree(json.loads(metadata[_TREE_KEY]), arrays, leaf)


def _checksums(metadata: dict[str, str], arrays: dict[str, Any]) -> Iterator[str]:
    """The CRC-32 of the header's meaning, then of each array by name. The file's layout has no part in them."""
    names = sorted(arrays)
    specs = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    yield f"{zlib.crc32(json.dumps([metadata.get(_VERSION_KEY), metadata.get(_TREE_KEY), specs]).encode()):08x}"
    for name in names:
        yield f"{zlib.crc32(arrays[name].reshape(-1).view(np.uint8)):08x}"


def _verify(metadata: dict[str, str], arrays: dict[str, Any]) -> None:
    pairs = zip_longest(metadata[_CHECKSUMS_KEY].split(" "), _checksums(metadata, arrays))
    for name, (stored, actual) in zip_longest([None, *sorted(arrays)], pairs):
        if stored != actual:
            part = "its header" if name is None else f"the tensor {name!r}"
            raise ValueError(f"it is damaged, or was changed after it was saved: {part} does not match its checksum")


def _stored_array(data: Any, start: int, name: str, entry: dict[str, Any]) -> Any:
    if entry["dtype"] not in _STORED_DTYPES:
        raise ValueError(f"the tensor {name!r} has the dtype {entry['dtype']}, which eagre lacks")
    dtype = as_dtype(_STORED_DTYPES[entry["dtype"]])
    return np.frombuffer(data, dtype, math.prod(entry["shape"]), start + entry["data_offsets"][0]).reshape(
        entry["shape"]
    )


def _tree(node: Any, arrays: dict[str, Any], leaf: Any) -> Any:
    match node:
        case {"value": value}:
            return value
        case {"list": items}:
            return [_tree(item, arrays, leaf) for item in items]
        case {"tuple": items}:
            return tuple(_tree(item, arrays, leaf) for item in items)
        case {"dict": pairs}:
            return {key: _tree(item, arrays, leaf) for key, item in pairs}
    return leaf(_array(node, arrays))


def _array(node: Any, arrays: dict[str, Any]) -> Any:
    match node:
        case {"tensor": name}:
            return arrays[name]
        case {"complex": name} if arrays[name].dtype.name in ("float32", "float64"):
            pairs = arrays[name]
            return pairs.view(f"complex{pairs.itemsize * 16}").reshape(pairs.shape[:-1])
        case {"string": name, "ends": ends}:
            utf8, bounds = arrays[name].tobytes(), [0, *arrays[ends].ravel().tolist()]
            if bounds != sorted(bounds) or bounds[-1] != len(utf8):
                raise ValueError(f"the strings of {name!r} do not match their offsets")
            return np.array([utf8[a:b].decode() for a, b in pairwise(bounds)], string).reshape(arrays[ends].shape)
        case {"variant": items, "shape": shape}:
            decoded = [variants.Item(n, meta, [_array(part, arrays) for part in parts]) for n, meta, parts in items]
            return variants.from_wire(variants.Encoded(tuple(shape), decoded))
    raise ValueError("its description of the tree is damaged")
