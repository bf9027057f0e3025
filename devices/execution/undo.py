"""Lets a write go straight into a variable's buffer, although a failed op or call must leave its old value whole."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from eagre.devices.backends.hardware import Hardware
from eagre.devices.execution.prepared import Prepared
from eagre.devices.memory.allocator import Buffer
from eagre.devices.memory.store import Store

_SHARE = 4  # a log holds at most this fraction of its buffer; beyond that, copying the buffer is as quick
_ENTRY_BYTES = 512


class UndoLog:
    """The items that writes have replaced in one buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, buffer.undo = buffer, self
        self.owners = buffer.owners  # the variable's own references, which do not stand in the way of a write
        self._room = buffer.nbytes // _SHARE
        self._restores: list[Callable[[], Any]] = []

    def save(self, hardware: Hardware, op: Prepared, operands: Sequence[Any]) -> bool:
        """Prepares to undo an op that writes over its first operand, and says whether it can."""
        if op.step.op != "setitem":
            return False
        array, _, *index = operands
        index = [part.copy() if hasattr(part, "copy") else part for part in index]  # their buffers may be reused
        old = hardware.kernels.kernels["getitem"].run(op.xp, array, *index, **op.step.attrs)
        self._room -= _ENTRY_BYTES + sum(getattr(part, "nbytes", 0) for part in (old, *index))
        if self._room >= 0:
            self._restores.append(partial(op.call, array, old.copy(), *index, out=array))
        return self._room >= 0

    def end(self, *, failed: bool) -> None:
        self._buffer.undo = None
        for restore in reversed(self._restores) if failed else ():
            restore()


def begin(store: Store, variables: Iterable[set[int]]) -> list[UndoLog]:
    """Starts a log for each buffer that only one variable's ids refer to."""
    logs = []
    for ids in variables:
        buffer, *others = {store.buffers.get(id) for id in ids}
        if buffer is not None and not others and buffer.owners == len(ids):
            logs.append(UndoLog(buffer))
    return logs
