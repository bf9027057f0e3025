"""Stand-ins: NumPy arrays with no data, on which NumPy does the arithmetic of views and raises its own errors.

A stand-in has an array's dtype, shape and strides, and lies as far into a mapping of zeros as that array's first item
lies into its value. The mapping is read-only, so it takes no memory, and nothing may write to a stand-in.
"""

import mmap
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from eagre.devices.protocol.numpy_calls import address
from eagre.devices.protocol.specs import Spec

StandIn: TypeAlias = Any

_MIN_BITS = 20
_origins: dict[int, int] = {}  # each mapping's address, by the id of the array around it


@cache
def _zeros(bits: int) -> Any:
    mapping = mmap.mmap(-1, 1 << bits, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    origin = address(np.frombuffer(mapping, np.uint8))
    # It claims to be writable, so that NumPy tells which of its views are not.
    interface = {"data": (origin, False), "shape": (1 << bits,), "typestr": "|u1", "version": 3}
    zeros = np.asarray(SimpleNamespace(__array_interface__=interface, mapping=mapping))
    _origins[id(zeros)] = origin
    return zeros


@lru_cache(maxsize=4096)
def dense(spec: Spec) -> StandIn:
    """For a whole value. It is shared, so its flags must not be set."""
    return np.ndarray(spec.shape, spec.dtype, _zeros(max(spec.nbytes.bit_length(), _MIN_BITS)))


def offset_of(stand_in: StandIn) -> int:
    return address(stand_in) - _origins[id(stand_in.base)]


def beside(origin: StandIn, dtype: Any, shape: Any, strides: Any, distance: int, *, writeable: bool) -> StandIn:
    """Another view of the same value, whose first item is some bytes from that of `origin`."""
    offset = 0 if 0 in shape else offset_of(origin) + distance
    stand_in = np.ndarray(shape, dtype, origin.base, offset, strides)
    stand_in.setflags(write=writeable)
    return stand_in


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The first byte that a view covers and the byte after its last, counted from its first item."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize
