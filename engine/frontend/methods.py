"""The methods of NumPy's arrays that tensors have too, with NumPy's arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import eagre as eg  # still loading; its functions are looked up when a method is called

if TYPE_CHECKING:
    from eagre.engine.core.tensor import Tensor, TensorLike
    from eagre.engine.ops.arguments import Axes


def _gathered(items: tuple[Any, ...]) -> Any:
    """A sequence that was passed either whole or item by item."""
    return items[0] if len(items) == 1 else items


class ArrayMethods:
    """A base of `Tensor`. Each method is an op, or a few, and leaves the tensor as it is."""

    __slots__ = ()

    @property
    def nbytes(self: Any) -> int:
        """The bytes that the elements take."""
        return self.size * self.dtype.itemsize

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return eg.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        """The real part of each element."""
        return eg.real(self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part of each element."""
        return eg.imag(self)

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The tensor cast to a dtype."""
        return eg.astype(self, dtype, copy=copy)

    def copy(self) -> Tensor:
        """A tensor with the same value, which assignments to this one do not change. It costs nothing."""
        return eg.asarray(self, copy=True)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in another shape, given whole or size by size."""
        return eg.reshape(self, _gathered(shape))

    def ravel(self) -> Tensor:
        """The elements as a vector."""
        return eg.reshape(self, -1)

    flatten = ravel

    def squeeze(self, axis: Axes | None = None) -> Tensor:
        """The tensor without these axes of size one; by default, without all such."""
        return eg.squeeze(self, axis)

    def transpose(self, *axes: Any) -> Tensor:
        """The tensor with its axes in this order; by default, reversed."""
        order = _gathered(axes or (None,))
        return eg.asarray(self).T if order is None else eg.permute_dims(self, order)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes swapped."""
        rank = eg.asarray(self).ndim
        same = axis1 == axis2 or abs(axis1 - axis2) == rank
        return eg.moveaxis(self, axis1, axis2) if same else eg.moveaxis(self, (axis1, axis2), (axis2, axis1))

    def sum(self, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The sum."""
        return eg.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The product."""
        return eg.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
        """The arithmetic mean."""
        return eg.mean(eg.asarray(self, dtype=dtype), axis=axis, keepdims=keepdims)

    def var(self, axis: Axes | None = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        """The variance, dividing by the number of elements less `ddof`."""
        return eg.var(eg.asarray(self, dtype=dtype), axis=axis, correction=ddof, keepdims=keepdims)

    def std(self, axis: Axes | None = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
        """The standard deviation: the square root of `var`."""
        return eg.std(eg.asarray(self, dtype=dtype), axis=axis, correction=ddof, keepdims=keepdims)

    def max(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The greatest element."""
        return eg.max(self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """The least element."""
        return eg.min(self, axis=axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first greatest element."""
        return eg.argmax(self, axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first least element."""
        return eg.argmin(self, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """Whether every element is true."""
        return eg.all(self, axis=axis, keepdims=keepdims)

    def any(self, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        """Whether some element is true."""
        return eg.any(self, axis=axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """The running sums along an axis, or of the flattened tensor."""
        return eg.cumulative_sum(eg.reshape(self, -1) if axis is None else self, axis=axis, dtype=dtype)

    def cumprod(self, axis: int | None = None, dtype: Any = None) -> Tensor:
        """The running products along an axis, or of the flattened tensor."""
        return eg.cumulative_prod(eg.reshape(self, -1) if axis is None else self, axis=axis, dtype=dtype)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
        """The indices that sort along an axis, or the flattened tensor. The sort is always stable."""
        return eg.argsort(eg.reshape(self, -1)) if axis is None else eg.argsort(self, axis=axis)

    def nonzero(self) -> tuple[Tensor, ...]:
        """For each axis, the indices of the elements that are not zero."""
        return eg.nonzero(self)

    def take(self, indices: TensorLike, axis: int | None = None) -> Tensor:
        """The items at these indices along an axis, or of the flattened tensor."""
        return eg.take(self, indices, axis=axis)

    def repeat(self, repeats: TensorLike, axis: int | None = None) -> Tensor:
        """Each element along an axis, or of the flattened tensor, repeated."""
        return eg.repeat(self, repeats, axis=axis)

    def clip(self, min: TensorLike = None, max: TensorLike = None) -> Tensor:
        """The tensor limited to a range. Unlike `eg.clip`, it promotes with the bounds, as in NumPy."""
        raised = eg.asarray(self, copy=True) if min is None else eg.maximum(self, min)
        return raised if max is None else eg.minimum(raised, max)

    def round(self, decimals: int = 0) -> Tensor:
        """Each element rounded, with halves going to the even neighbour."""
        return eg.round(self, decimals)

    def conj(self) -> Tensor:
        """The complex conjugate of each element."""
        return eg.conj(self)

    def dot(self, b: TensorLike) -> Tensor:
        """The sum of products over the last axis of this tensor and the second to last, or only, axis of `b`."""
        left, right = (x if isinstance(x, int | float | complex) else eg.asarray(x) for x in (self, b))
        ranks = getattr(left, "ndim", 0), getattr(right, "ndim", 0)
        if 0 in ranks:
            return eg.multiply(left, right)
        return eg.matmul(left, right) if ranks[1] <= 2 else eg.tensordot(left, right, axes=((-1,), (-2,)))

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """A diagonal of each matrix in two axes, as the last axis."""
        return eg.linalg.diagonal(eg.moveaxis(self, (axis1, axis2), (-2, -1)), offset=offset)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """The sum of a diagonal of each matrix in two axes."""
        return eg.linalg.trace(eg.moveaxis(self, (axis1, axis2), (-2, -1)), offset=offset)

    def __contains__(self, item: TensorLike) -> bool:
        return bool(eg.any(self == item))

    def __divmod__(self, other: TensorLike, /) -> tuple[Tensor, Tensor]:
        return eg.floor_divide(self, other), eg.remainder(self, other)

    def __rdivmod__(self, other: TensorLike, /) -> tuple[Tensor, Tensor]:
        return eg.floor_divide(other, self), eg.remainder(other, self)

    def __round__(self, ndigits: int = 0) -> Tensor:
        return eg.round(self, ndigits)
