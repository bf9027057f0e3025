"""Shapes as users see them."""

from typing import Any, NamedTuple


class TensorShape(tuple[int | None, ...]):
    """A tuple of sizes, in which `None` is a size that is not known."""

    __slots__ = ()

    @property
    def ndims(self) -> int:
        """The number of axes."""
        return len(self)


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype. `None` stands for a size, a shape or a dtype that is not known."""

    shape: Any
    dtype: Any
