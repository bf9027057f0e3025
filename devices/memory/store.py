"""The values that one client keeps on a device."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.memory.allocator import LARGE, Buffer, Memory, is_sliver, root_of
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.specs import Spec, spec_of


class Store:
    """Arrays and failures by id. A small array that shares nothing has no `Buffer`, to keep it cheap."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.values: dict[int, Any] = {}
        self.buffers: dict[int, Buffer] = {}

    def put(self, id: int, value: Any, sources: Sequence[int] = (), *, on_host: bool = False) -> None:
        """Keeps a result, which may be a view of the value of any id in `sources`."""
        if type(value) is not Failure:
            root = value if value.base is None else root_of(value)
            if is_sliver(value.nbytes, root.nbytes):
                value = root = value.copy()
            buffer = self._buffer_around(root, sources)
            if buffer is None and on_host:
                buffer = Buffer(root, 0, reusable=False, on_host=True)
            elif buffer is None:
                self.memory.charge(root.nbytes)
                if root.nbytes >= LARGE or root is not value:
                    buffer = Buffer(root, root.nbytes, reusable=_is_plain(root))
            if buffer is not None:
                buffer.owners += 1
                self.buffers[id] = buffer
        self.values[id] = value

    def borrow(self, id: int, value: Any) -> None:
        """Holds a program's input, which its caller owns and has accounted for."""
        self.values[id] = value
        is_array = hasattr(value, "dtype")  # else a random draw's seed or counter
        buffer = self.buffers[id] = Buffer(root_of(value) if is_array else value, 0, reusable=False)
        buffer.owners = 1

    def clear(self) -> None:
        for id in list(self.values):
            self.free(id)

    def is_on_host(self, id: int) -> bool:
        return id in self.buffers and self.buffers[id].on_host

    def expose(self, id: int) -> None:
        """Users' code has seen this value and may keep it, so its buffer must never be written again."""
        if id in self.buffers:
            self.buffers[id].reusable = False

    def note_upload(self, id: int) -> None:
        """Its buffer stays as it came, so that no checkpoint need copy it, under whatever id it lives on."""
        if id in self.buffers:
            self.buffers[id].upload, self.buffers[id].reusable = id, False

    def free(self, id: int) -> None:
        """Forgets a value. An unknown id is no error: it was released at its last use, or never made."""
        value: Any = self.values.pop(id, None)
        if (buffer := self.buffers.pop(id, None)) is not None:
            self.memory.release(buffer)
        elif value is not None:
            self.memory.current -= value.nbytes

    def can_overwrite(self, id: int, spec: Spec) -> bool:
        """Whether a result of this spec may be written over a value that is about to be freed."""
        buffer = self.buffers.get(id)
        if buffer is None or buffer.owners > 1 or not buffer.reusable:
            return False
        value = self.values[id]
        # Only a whole buffer in C order, as a fresh result has: layout decides the order of later sums, and their bits.
        return spec_of(value) == spec and value.nbytes == buffer.root.nbytes and _is_writable_in_c_order(value)

    def _buffer_around(self, root: Any, sources: Sequence[int]) -> Buffer | None:
        for source in sources:
            if (buffer := self.buffers.get(source)) is not None:
                if buffer.root is root:
                    return buffer
            elif source in self.values and self.values[source] is root:
                buffer = self.buffers[source] = Buffer(root, root.nbytes, reusable=False)
                buffer.owners = 1
                return buffer
        return None


def _is_writable_in_c_order(array: Any) -> bool:
    return array.flags.c_contiguous and getattr(array.flags, "writeable", True)  # CuPy has no such flag


def _is_plain(root: Any) -> bool:
    """Whether an array owns writable memory that holds no pointers."""
    return root.flags.owndata and getattr(root.flags, "writeable", True) and not root.dtype.hasobject
