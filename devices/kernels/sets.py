"""Kernels whose output sizes depend on the data."""

from eagre.devices.dtypes import NUMBER
from eagre.devices.kernels.registry import Array, Module, kernel


@kernel()
def listdiff(xp: Module, x: Array, y: Array) -> list[Array]:
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError("both inputs must be vectors")
    kept = xp.nonzero(~xp.isin(x, y))[0].astype("int64", copy=False)
    return [x[kept], kept]


@kernel(NUMBER)
def sparse_split(xp: Module, indices: Array, values: Array, shape: Array, *, axis: int, parts: int) -> list[Array]:
    """The indices of every part, then their values, then their shapes. Earlier parts take the remainder."""
    if indices.ndim != 2 or values.shape != indices.shape[:1] or shape.shape != indices.shape[1:]:
        raise ValueError("indices must be (n, rank), values (n,) and shape (rank,)")
    if indices.dtype.kind not in "iu" or shape.dtype.kind not in "iu":
        raise ValueError("indices and shape must be integers")
    if ((indices < 0) | (indices >= shape)).any():
        raise IndexError(f"an index lies outside the shape {tuple(shape.tolist())}")
    length = int(shape[axis])
    if parts > length:
        raise ValueError(f"an axis of size {length} cannot be cut into {parts} parts")
    pieces, start = [], 0
    for part in range(parts):
        size = length // parts + (part < length % parts)
        inside = (indices[:, axis] >= start) & (indices[:, axis] < start + size)
        part_indices, part_shape = indices[inside].astype("int64"), shape.astype("int64")
        part_indices[:, axis] -= start
        part_shape[axis] = size
        pieces.append((part_indices, values[inside], part_shape))
        start += size
    return [array for column in zip(*pieces, strict=True) for array in column]
