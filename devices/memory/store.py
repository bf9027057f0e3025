"""The values that one client keeps on a device."""

from collections.abc import Callable, Sequence
from typing import Any

from eagre.devices.memory.allocator import LARGE, Buffer, Memory, is_worth_copying, root_of
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.specs import Spec


class Store:
    """Arrays and failures by id. A small array that shares nothing has no `Buffer`, to keep it cheap."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.values: dict[int, Any] = {}
        self.buffers: dict[int, Buffer] = {}

    def put(
        self, id: int, value: Any, sources: Sequence[int] = (), *, on_host: bool = False, copies: bool = True
    ) -> None:
        """Keeps a result, which may be a view of the value of any id in `sources`. It `copies` a small such view."""
        if type(value) is not Failure:
            root = value
            if value.base is not None and is_worth_copying(value.nbytes, (root := root_of(value)).nbytes) and copies:
                value = root = value.copy()
            for source in sources:
                if self.values.get(source) is root or (source in self.buffers and self.buffers[source].root is root):
                    buffer = self.buffers[id] = self.buffers.get(source) or self._add_buffer(source)
                    buffer.owners += 1
                    break
            else:
                if on_host:
                    self.buffers[id] = Buffer(root, 0, reusable=False, on_host=True)
                else:
                    self.memory.charge(nbytes := root.nbytes)
                    if nbytes >= LARGE or root is not value:
                        self.buffers[id] = Buffer(root, nbytes, reusable=_is_plain(root))
        self.values[id] = value

    def put_all(
        self,
        first: int,
        values: Sequence[Any],
        sources: Sequence[int] = (),
        on_host: Callable[[Any], bool] = lambda value: False,
    ) -> None:
        """Keeps an op's results under consecutive ids. Each may be a view of a source, or of an earlier one."""
        arrays = [(source, self.values.get(source)) for source in sources]
        owners = {id(root_of(array)): [source] for source, array in arrays if hasattr(array, "base")}
        for output, value in enumerate(values, first):
            if type(value) is Failure:
                self.values[output] = value
            else:
                self.put(output, value, owners.get(id(root_of(value)), ()), on_host=on_host(value))
                owners.setdefault(id(root_of(self.values[output])), [output])

    def link(self, id: int, origin: "Store", source: int) -> None:
        """Becomes another owner of an array in another store."""
        self.values[id] = origin.values[source]
        buffer = self.buffers[id] = origin.buffers.get(source) or origin._add_buffer(source)
        buffer.owners += 1

    def take(self, id: int, origin: "Store", source: int) -> None:
        """Moves a value here from another store."""
        self.values[id] = origin.values.pop(source)
        if source in origin.buffers:
            self.buffers[id] = origin.buffers.pop(source)

    def borrow(self, id: int, value: Any) -> None:
        """Holds a number, or an array that no store owns. It takes no memory here, and is never overwritten."""
        self.values[id] = value
        self.buffers[id] = Buffer(root_of(value) if hasattr(value, "base") else value, 0, reusable=False)

    def clear(self) -> None:
        for id in list(self.values):
            self.free(id)

    def is_on_host(self, id: int) -> bool:
        return id in self.buffers and self.buffers[id].on_host

    def expose(self, *ids: int) -> None:
        """Other code has seen these values and may keep them, so their buffers must never be written again."""
        for id in ids:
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

    def can_overwrite(self, id: int, spec: Spec, others: int = 0) -> bool:
        """Whether a result of this spec may be written over a dying value, ignoring this many other owners."""
        buffer = self.buffers.get(id)
        if buffer is None or buffer.owners > 1 + others or not buffer.reusable:
            return False
        value = self.values[id]
        # Only a whole buffer in C order, as a fresh result has: layout decides the order of later sums, and their bits.
        is_whole = (value.dtype, value.shape) == spec and value.nbytes == buffer.root.nbytes
        return is_whole and _is_writable_in_c_order(value)

    def _add_buffer(self, id: int) -> Buffer:
        buffer = self.buffers[id] = Buffer(self.values[id], self.values[id].nbytes, reusable=False)
        return buffer


def _is_writable_in_c_order(array: Any) -> bool:
    return array.flags.c_contiguous and getattr(array.flags, "writeable", True)  # CuPy has no such flag


def _is_plain(root: Any) -> bool:
    """Whether an array owns writable memory that holds no pointers."""
    return root.flags.owndata and getattr(root.flags, "writeable", True) and not root.dtype.hasobject
