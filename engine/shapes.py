"""Shapes as users see them."""


class TensorShape(tuple[int | None, ...]):
    """A tuple of sizes, in which `None` is a size that is not known."""

    __slots__ = ()

    @property
    def ndims(self) -> int:
        return len(self)
