"""Lays collectives out as rounds in which every component sends once and receives once, with kernels between.

The patterns are circulant, so they take ceil(log2 n) rounds for any n: Bruck's all-gather, and a reduce-scatter
that halves what each component holds. They know nothing of how data travels, or of where kernels run.
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

from eagre.devices.kernels.collectives import DESCRIPTION, packed_bytes
from eagre.devices.kernels.floats import wide_dtype
from eagre.devices.protocol.dtypes import int64, uint8
from eagre.devices.protocol.specs import Spec

T = TypeVar("T")  # a value on every component

SHARED_BYTES = 2 << 20  # copying a larger tensor into a shared buffer costs more than an exchange of its own
FREE_BYTES = 256 << 10  # sending this much takes no longer than an empty round


class Transport(Protocol[T]):
    """Runs kernels on the components, and moves data between them. NCCL could be another implementation."""

    size: int

    def spec(self, x: T) -> Spec:
        """What is known of `x` on every component."""

    def run(self, kernel: str, *operands: T | int, specs: tuple[Spec, ...], **attrs: Any) -> list[T]:
        """Runs a kernel of `devices/kernels/collectives.py` on every component."""

    def shift(self, x: T, distance: int, nbytes: int) -> T:
        """Sends each component's `x`, of about this size, to the component `distance` ranks on, wrapping round."""


class Blocks(Generic[T]):
    """A tensor of some spec that is cut along its first axis into a block for each component."""

    def __init__(self, transport: Transport[T], whole: Spec, rows: T | int) -> None:
        self._transport, self._whole, self._rows = transport, whole, rows

    def spec(self, count: int) -> Spec:
        """Of this many blocks."""
        return part_spec(self._whole, count, self._transport.size)

    def gather(self, own: T) -> list[T]:
        """Every block on every component, as pieces that start with its own. Each round doubles what it holds."""
        pieces, held = [own], 1
        while count := min(held, self._transport.size - held):
            pieces.append(self._shift(own if count == 1 else self._take(pieces, 0, count), -held, count))
            held += count
        return pieces

    def join(self, pieces: Sequence[T]) -> T:
        return self._transport.run("join", self._rows, *pieces, specs=(self._whole,))[0]

    def reduce(self, x: T, op: str) -> T:
        """Each component's own block, reduced over all. Half precision is rounded once, at the end."""
        transport, dtype = self._transport, self._whole.dtype
        wide = self._whole._replace(dtype=None if dtype is None else wide_dtype(dtype))
        if op in ("sum", "mean", "prod") and (dtype is None or wide.dtype != dtype):
            total = Blocks(transport, wide, self._rows)._fold(transport.run("widen", x, specs=(wide,))[0], op)
        else:
            total = self._fold(x, op)
            if op != "mean":
                return total
        return transport.run("finish", total, x, op=op, specs=(self.spec(1),))[0]

    def _fold(self, x: T, op: str) -> T:
        """Each round passes on half of the blocks that a component holds."""
        held = self._transport.size
        while held > 1:
            kept, whole = (held + 1) // 2, held == self._transport.size
            received = self._shift(self._take([x], kept, held - kept, whole), kept, held - kept)
            (x,) = self._transport.run(
                "fold", self._take([x], 0, kept, whole), received, op=op, specs=(self.spec(kept),)
            )
            held = kept
        return x

    def _take(self, pieces: Sequence[T], start: int, count: int, whole: bool = False) -> T:
        specs = (self.spec(count),)
        return self._transport.run("take", self._rows, *pieces, whole=whole, start=start, count=count, specs=specs)[0]

    def _shift(self, x: T, distance: int, count: int) -> T:
        return self._transport.shift(x, distance, self._whole.nbytes * count // self._transport.size)


def all_reduce(transport: Transport[T], tensors: Sequence[T], op: str) -> list[T]:
    specs = [transport.spec(x) for x in tensors]
    results: dict[int, T] = {}
    if unknown := [at for at, spec in enumerate(specs) if not spec.complete]:
        for at, rows in zip(unknown, agreed(transport, [tensors[at] for at in unknown], "all_reduce"), strict=True):
            (results[at],) = _reduce_in_blocks(transport, [tensors[at]], op, rows)
    for bucket in _buckets(specs, transport.size):
        members, wanted = [tensors[at] for at in bucket], [specs[at] for at in bucket]
        if _gathering_is_cheap(wanted, transport.size):
            reduced = _reduce_gathered(transport, members, op)
        else:
            reduced = _reduce_in_blocks(transport, members, op, sum(math.prod(spec.shape) for spec in wanted))
        results.update(zip(bucket, reduced, strict=True))
    return [results[at] for at in range(len(tensors))]


def all_gather(transport: Transport[T], x: T) -> T:
    spec = transport.spec(x)
    whole = gathered_spec(spec, transport.size)
    blocks = Blocks(transport, whole, whole.shape[0] if spec.complete else agreed(transport, [x], "all_gather")[0])
    return blocks.join(blocks.gather(x))


def reduce_scatter(transport: Transport[T], x: T) -> T:
    spec = transport.spec(x)
    rows = spec.shape[0] if spec.complete and spec.ndim else agreed(transport, [x], "reduce_scatter")[0]
    if transport.size == 1:
        return transport.run("after", x, rows, specs=(spec,))[0]
    return Blocks(transport, spec, rows).reduce(x, "sum")


def part_spec(whole: Spec, count: int, size: int) -> Spec:
    """Of `count` out of `size` blocks."""
    if not whole.shape or count == size:
        return whole
    length, *rest = whole.shape
    return Spec(whole.dtype, (None if length is None or length % size else length // size * count, *rest))


def gathered_spec(x: Spec, size: int) -> Spec:
    if x.shape is None:
        return x
    length, *rest = x.shape or (1,)
    return Spec(x.dtype, (None if length is None else length * size, *rest))


def agreed(transport: Transport[T], tensors: Sequence[T], collective: str) -> list[T]:
    """Has the components compare their specs. Gives each tensor's `rows`, or the same failure on all of them."""
    blocks = Blocks(transport, Spec(int64, (transport.size, len(tensors), DESCRIPTION)), transport.size)
    (own,) = transport.run("describe", *tensors, specs=(blocks.spec(1),))
    specs = (Spec(int64, None),) * len(tensors)
    return transport.run("agree", *blocks.gather(own), collective=collective, specs=specs)


def _buckets(specs: Sequence[Spec], size: int) -> list[list[int]]:
    """The positions of the tensors of known spec, grouped by the exchange that they share."""
    large = [[at] for at, spec in enumerate(specs) if spec.nbytes > SHARED_BYTES]
    small = [at for at, spec in enumerate(specs) if spec.complete and spec.nbytes <= SHARED_BYTES]
    if small and _gathering_is_cheap([specs[at] for at in small], size):
        return [small, *large]
    by_dtype: dict[Any, list[int]] = {}  # blocks are reduced on the way, so they must have one dtype
    for at in small:
        by_dtype.setdefault(specs[at].dtype, []).append(at)
    return [*by_dtype.values(), *large]


def _gathering_is_cheap(specs: Sequence[Spec], size: int) -> bool:
    """Gathering takes half the rounds, but sends n - 1 times the data where blocks send about twice."""
    return size <= 3 or packed_bytes(specs) * (size - 1) <= FREE_BYTES


def _reduce_gathered(transport: Transport[T], tensors: Sequence[T], op: str) -> list[T]:
    specs = tuple(map(transport.spec, tensors))
    blocks = Blocks(transport, Spec(uint8, (transport.size, packed_bytes(specs))), transport.size)
    (own,) = transport.run("pack", *tensors, specs=(blocks.spec(1),))
    return transport.run("reduce", *blocks.gather(own), op=op, specs=specs)


def _reduce_in_blocks(transport: Transport[T], tensors: Sequence[T], op: str, items: T | int) -> list[T]:
    """Each block is reduced on one component and then copied, so that all get the same bits."""
    specs = tuple(map(transport.spec, tensors))
    whole = Spec(specs[0].dtype, (items if type(items) is int else None,))
    blocks = Blocks(transport, whole, items)
    (flat,) = transport.run("flatten", *tensors, specs=(whole,))
    flat = blocks.join(blocks.gather(blocks.reduce(flat, op)))
    return transport.run("unflatten", flat, *tensors, specs=specs)
