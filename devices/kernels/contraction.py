"""Sums of products that stay accurate over a long axis: the matrix product, and `einsum` in terms of it."""

import math
import string
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.kernels.floats import double_dtype
from eagre.devices.kernels.registry import Array, Module
from eagre.devices.kernels.summation import SHORT, total

# The terms in one block of a long product. BLAS keeps several running totals, where NumPy's own loop has one.
BLAS_BLOCK, _LOOP_BLOCK = 4096, 256
_MIN_BLOCKS = 4
_NARROW = 16  # BLAS cuts a product with more rows and columns than this into blocks itself


def product(xp: Module, a: Array, b: Array, out: Array = None) -> Array:
    """`matmul`. On a CPU, a long and narrow product is the sum of the products of its blocks."""
    if a.size <= _MIN_BLOCKS * _LOOP_BLOCK or xp is not np or not (block := _block_length(a, b)):
        return xp.matmul(a, b, out=out)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    count, end = a.shape[-1] // block, a.shape[-1] // block * block
    left_blocks = left[..., :end].reshape(*left.shape[:-1], count, block).swapaxes(-2, -3)
    right_blocks = right[..., :end, :].reshape(*right.shape[:-2], count, block, right.shape[-1])
    result = total(np, left_blocks @ right_blocks, -3)
    result += left[..., end:] @ right[..., end:, :]
    result = result.squeeze(tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1))
    if out is None:
        return result
    out[...] = result
    return out


def _block_length(a: Array, b: Array) -> int:
    """0 if the product needs no blocks, or is one that `matmul` will refuse."""
    if not (a.ndim and b.ndim) or (length := a.shape[-1]) <= _MIN_BLOCKS * _LOOP_BLOCK or length != b.shape[-2:][0]:
        return 0
    narrowest = min(a.shape[-2] if a.ndim > 1 else 1, b.shape[-1] if b.ndim > 1 else 1)
    if narrowest > _NARROW or not (a.dtype.kind in "fc" or b.dtype.kind in "fc"):
        return 0
    block = BLAS_BLOCK if narrowest > 1 or (_suits_blas(a) and _suits_blas(b)) else _LOOP_BLOCK
    return block if length > _MIN_BLOCKS * block else 0


def _suits_blas(x: Array) -> bool:
    if x.flags.forc:
        return True
    strides = [stride for stride, size in zip(x.strides[-2:], x.shape[-2:], strict=True) if size > 1]
    return min(strides) == x.itemsize


def spelled_out(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The subscripts of an `einsum`'s inputs and of its output, with a letter for every axis."""
    inputs, arrow, output = subscripts.partition("->")
    if not arrow:
        output = "..." + "".join(sorted(letter for letter, n in Counter(inputs).items() if n == 1 and letter.isalpha()))
    terms = inputs.split(",")
    covered = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    batch = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(covered)]
    spelled = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(terms, covered, strict=True)]
    return spelled, output.replace("...", batch)


class _Operand(NamedTuple):
    letters: str  # one for each axis
    array: Array

    def arranged(self, *groups: Sequence[str]) -> Array:
        """The array with one axis for each group of letters."""
        sizes = dict(zip(self.letters, self.array.shape, strict=True))
        order = [self.letters.index(letter) for group in groups for letter in group]
        return self.array.transpose(order).reshape([math.prod(sizes[letter] for letter in group) for group in groups])

    def summed_to(self, needed: str) -> "_Operand":
        axes = tuple(axis for axis, letter in enumerate(self.letters) if letter not in needed)
        return _Operand(_among(self.letters, needed), total(np, self.array, axes)) if axes else self


@lru_cache(maxsize=256)
def _plan(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[str], str, list[Any]] | None:
    """The spelled-out subscripts, and which operands to contract at each step. `None` if no sum is long."""
    terms, output = spelled_out(subscripts, list(map(len, shapes)))
    sizes = {letter: n for pair in zip(terms, shapes, strict=True) for letter, n in zip(*pair, strict=False) if n != 1}
    if math.prod(size for letter, size in sizes.items() if letter not in output) <= SHORT:
        return None
    stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
    return terms, output, np.einsum_path(subscripts, *stand_ins, optimize="greedy")[0][1:]  # it also checks the sizes


def long_einsum(subscripts: str, arrays: Sequence[Array]) -> Array | None:
    """The `einsum` of NumPy arrays of one inexact dtype, or `None` if its sums are short enough for NumPy's own."""
    if (plan := _plan(subscripts, tuple(x.shape for x in arrays))) is None:
        return None
    terms, output, path = plan
    operands = list(map(_simplified, terms, arrays))
    for step in path:
        taken = [operands.pop(position) for position in sorted(step, reverse=True)]
        operands.append(_contracted(taken, output + "".join(x.letters for x in operands)))
    (result,) = operands
    return result.arranged(*[_among(letter, result.letters) for letter in output])


def _among(letters: str, allowed: str) -> str:
    return "".join(letter for letter in dict.fromkeys(letters) if letter in allowed)


def _simplified(term: str, x: Array) -> _Operand:
    """A view without the axes of size 1, which broadcast, and with the diagonal of those that share a letter."""
    term = "".join(letter for letter, size in zip(term, x.shape, strict=True) if size != 1)
    distinct = _among(term, term)
    return _Operand(distinct, x.squeeze() if distinct == term else np.einsum(f"{term}->{distinct}", x.squeeze()))


def _contracted(operands: list[_Operand], needed: str) -> _Operand:
    """The product of the operands, summed over all letters but the needed ones."""
    if len(operands) == 1:
        return operands[0].summed_to(needed)
    if len(operands) > 2:  # the product of any two would take too much memory
        terms, arrays = zip(*operands, strict=True)
        kept, dtype = _among("".join(terms), needed), arrays[0].dtype
        return _Operand(kept, np.einsum(f"{','.join(terms)}->{kept}", *arrays, dtype=double_dtype(dtype)).astype(dtype))
    b, a = operands
    a, b = a.summed_to(needed + b.letters), b.summed_to(needed + a.letters)
    shared = _among(a.letters, b.letters)
    batch, inner = _among(shared, needed), [letter for letter in shared if letter not in needed]
    rows, columns = ("".join(letter for letter in x.letters if letter not in shared) for x in (a, b))
    result = product(np, a.arranged(*batch, rows, inner), b.arranged(*batch, inner, columns))
    sizes = dict(zip(a.letters + b.letters, a.array.shape + b.array.shape, strict=True))
    return _Operand(batch + rows + columns, result.reshape([sizes[letter] for letter in batch + rows + columns]))
