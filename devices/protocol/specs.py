"""A spec: the dtype and shape of a value, as far as they are known."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from eagre.devices.protocol.dtypes import dtype_name

Shape: TypeAlias = tuple[int | None, ...]

MAX_RANK = 64


class Spec(NamedTuple):
    """What is known of a value before it exists. `None` stands for an unknown dtype, rank or size."""

    dtype: Any
    shape: Any

    @property
    def ranked(self) -> bool:
        """Whether dtype and rank are known, which is what an op's rule needs."""
        return self.dtype is not None and self.shape is not None

    @property
    def complete(self) -> bool:
        return self.dtype is not None and self.shape is not None and None not in self.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of a dense array of this spec; 0 unless it is complete."""
        dtype, shape = self
        if dtype is None or shape is None or None in shape or isinstance(dtype, type):
            return 0
        return dtype.itemsize * math.prod(shape)

    def admits(self, other: "Spec") -> bool:
        """Whether the two could describe one value."""
        if self.dtype is not None and other.dtype is not None and self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None or self.shape == other.shape:
            return True
        return self.ndim == other.ndim and all(
            a is None or b is None or a == b for a, b in zip(self.shape, other.shape, strict=True)
        )

    def __str__(self) -> str:
        if isinstance(self.dtype, type):
            return dtype_name(self.dtype)
        shape = "(unknown shape)" if self.shape is None else str(self.shape)
        return shape if self.dtype is None else f"{shape} {dtype_name(self.dtype)}"


UNKNOWN = Spec(None, None)


def merged(specs: Sequence[Spec]) -> Spec:
    """What is true of all of them."""
    dtype, shape = specs[0]
    for other in specs[1:]:
        if dtype is None or other.dtype is None or dtype != other.dtype:
            dtype = None
        if shape is None or other.shape is None or len(shape) != other.ndim:
            shape = None
        else:
            shape = tuple(a if a == b else None for a, b in zip(shape, other.shape, strict=True))
    return Spec(dtype, shape)


def spec_of(operand: Any) -> Spec:
    return Spec(operand.dtype, operand.shape) if hasattr(operand, "dtype") else Spec(type(operand), ())
