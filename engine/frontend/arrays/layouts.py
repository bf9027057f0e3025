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
origins: dict[int, int] = {}  # each mapping's address, by the id of the array around it


@cache
def _zeros(bits: int) -> Any:
    mapping = mmap.mmap(-1, 1 << bits, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    origin = address(np.frombuffer(mapping, np.uint8))
    # It claims to be writable, so that NumPy tells which of its views are not.
    interface = {"data": (origin, False), "shape": (1 << bits,), "typestr": "|u1", "version": 3}
    zeros = np.asarray(SimpleNamespace(__array_interface__=interface, mapping=mapping))
    origins[id(zeros)] = origin
    return zeros


@lru_cache(maxsize=4096)
def dense(spec: Spec) -> StandIn:
    """For a whole value. It is shared, so its flags must not be set."""
    return np.ndarray(spec.shape, spec.dtype, _zeros(max(spec.nbytes.bit_length(), _MIN_BITS)))


def offset_of(stand_in: StandIn) -> int:
    return address(stand_in) - origins[id(stand_in.base)]


def are_alike(a: StandIn, b: StandIn) -> bool:
    """Whether two views of one value see the same items in the same places."""
    return address(a) == address(b) and (a.dtype, a.shape, a.strides) == (b.dtype, b.shape, b.strides)


def beside(origin: StandIn, dtype: Any, shape: Any, strides: Any, distance: int, *, writeable: bool) -> StandIn:
    """Another view of the same value, whose first item is some bytes from that of `origin`."""
    offset = 0 if 0 in shape else offset_of(origin) + distance
    stand_in = np.ndarray(shape, dtype, origin.base, offset, strides)
    stand_in.setflags(write=writeable)
    return stand_in
