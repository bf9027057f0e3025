"""Cuts work into pieces, runs them on the threads, and joins their results."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.backends.workers import Workers
from eagre.devices.kernels.registry import Array

PIECE = 1 << 19  # bytes that stay in a core's cache, with their temporaries


def part_of(x: Array, axis: int, part: slice) -> Array:
    return x[(slice(None),) * axis + (part,)]


class Split(NamedTuple):
    """What a rule works with."""

    workers: Workers
    function: Callable[..., Any]  # that it stands for
    least: int  # the fewest bytes that are worth splitting

    def cut(self, length: int, nbytes: int, width: int = 1) -> list[slice]:
        """Slices of an axis, each at least `width` long, for work on this many bytes in all."""
        count = min(max(nbytes // max(PIECE, self.least // 2), 2), length // width)
        count = max(count - count % 2, 1)  # an even number, for two threads
        return [slice(length * at // count, length * (at + 1) // count) for at in range(count)]

    def map(self, function: Callable[[Any], Any], pieces: Sequence[Any]) -> list[Any]:
        results = [None] * len(pieces)

        def work(numbers: Iterator[int]) -> None:
            for number in numbers:
                results[number] = function(pieces[number])

        self.workers.share(work, range(len(pieces)))
        return results

    def joined(
        self, compute: Callable[[slice], Array], parts: Sequence[slice], axis: Callable[[Array], int] = lambda result: 0
    ) -> Array:
        """The parts' results side by side along `axis(result)`, in their own dtype and memory order.

        Each is copied by the thread that made it, while it is still in the cache. That copy is a loss for a
        single part or thread, so then the answer is `None`.
        """
        out, lock = None, threading.Lock()

        def fill(part: slice) -> None:
            nonlocal out
            result = compute(part)
            at = axis(result)
            with lock:
                if out is None:
                    out = np.empty_like(result, shape=(*result.shape[:at], parts[-1].stop, *result.shape[at + 1 :]))
            part_of(out, at, part)[...] = result

        if len(parts) > 1 and self.workers.count > 1:
            self.map(fill, parts)
        return out
