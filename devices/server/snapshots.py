"""A device's part of a checkpoint.

Buffers are saved whole, and values as views of them. So what shared memory does again, and each value keeps its
layout, which decides the order of later sums and with it their bits.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from eagre.devices.backends.transfers import DEVICE_TO_HOST, HOST_TO_DEVICE
from eagre.devices.memory.allocator import root_of
from eagre.devices.protocol.errors import UnavailableError
from eagre.devices.protocol.failures import Failure
from eagre.devices.protocol.instructions import INLINE_BYTES
from eagre.devices.protocol.network import Network

if TYPE_CHECKING:  # a client imports this module too, and must start quickly
    from eagre.devices.execution.executor import Executor
    from eagre.devices.memory.store import Store

_FETCH_SECONDS = 600


class View(NamedTuple):
    key: int  # of its buffer: the id of a value that had it when it was saved
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    on_host: bool


class Snapshot(NamedTuple):
    """From a device it has only what is new, and `None` for each value that was saved before."""

    values: dict[int, View | Failure | None]
    inline: dict[int, Any]  # small buffers, by key
    stored: dict[int, Any]  # references to the others. A buffer that is in neither could not be saved
    unread: tuple[Failure, ...] = ()
    kernels: dict[str, bytes] | None = None


class Known(NamedTuple):
    """What the client has already, which need not be copied."""

    places: dict[int, tuple[int, int]]  # the key and offset of saved values
    uploads: frozenset[int]  # keys whose buffers came from the client, and so take no further room


def take(executor: Executor, network: Network, known: Known, room: int) -> Snapshot:
    """Copies the buffers that the client lacks, the smallest first, for as long as there is room."""
    executor.hardware.synchronize()
    snapshot = Snapshot({}, {}, {})
    sharing: dict[int, list[tuple[int, Any]]] = {}
    for number, value in executor.store.values.items():
        if type(value) is Failure:
            snapshot.values[number] = value
        else:
            sharing.setdefault(id(value if value.dtype.hasobject else root_of(value)), []).append((number, value))
    new = []
    for values in sharing.values():
        if (place := _saved_place(executor.store, values, known)) is None:
            new += _buffers(values)
            continue
        key, anchor, offset = place
        room -= 0 if key in known.uploads else root_of(anchor).nbytes
        for number, value in values:
            is_new = number not in known.places
            snapshot.values[number] = _view(executor, number, value, key, anchor, offset) if is_new else None
    for buffer, values in sorted(new, key=lambda pair: pair[0].nbytes):
        key = values[0][0]
        snapshot.values.update((number, _view(executor, number, value, key, buffer, 0)) for number, value in values)
        if buffer.nbytes <= room:
            room -= _save(executor, network, snapshot, key, buffer)
    return snapshot


def _saved_place(store: Store, values: list[tuple[int, Any]], known: Known) -> tuple[int, Any, int] | None:
    """If the client has the buffer that these values share: its key, an array in it, and that array's offset."""
    for number, value in values:
        if number in known.places:
            key, offset = known.places[number]
            return key, value, offset
        if number in known.uploads:
            return number, value, 0
        if (buffer := store.buffers.get(number)) and buffer.upload in known.uploads and not value.dtype.hasobject:
            return buffer.upload, buffer.root, 0
    return None


def _buffers(values: list[tuple[int, Any]]) -> list[tuple[Any, list[tuple[int, Any]]]]:
    """Contiguous memory for values that have one root. If that has gaps, or they are empty, each gets a copy."""
    first = values[0][1]
    root = first if first.dtype.hasobject else root_of(first)
    if not (root.flags.c_contiguous or root.dtype.hasobject):
        root = root.transpose(sorted(range(root.ndim), key=lambda axis: -root.strides[axis]))
    if root.dtype.hasobject or (root.flags.c_contiguous and root.size):
        return [(root, values)]
    copies = [(number, value.copy()) for number, value in values]
    return [(copy, [(number, copy)]) for number, copy in copies]


def _view(executor: Executor, number: int, value: Any, key: int, anchor: Any, offset: int) -> View:
    """`anchor` is an array that starts at `offset` in the buffer."""
    if value is not anchor:
        offset += _address(value) - _address(anchor)
    return View(key, offset, value.shape, value.strides, value.dtype, executor.store.is_on_host(number))


def _address(array: Any) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def _save(executor: Executor, network: Network, snapshot: Snapshot, key: int, buffer: Any) -> int:
    """Returns the bytes that it took. A buffer that cannot be saved is left out, and the program goes on."""
    try:
        if buffer.dtype.hasobject:
            data = executor.transfers.uncounted().outward(buffer, DEVICE_TO_HOST, on_host=buffer.dtype.kind == "T")
        else:
            data = _as_bytes(buffer if isinstance(buffer, np.ndarray) else executor.hardware.to_host(buffer))
        if data.nbytes > INLINE_BYTES:
            snapshot.stored[key] = network.put(data)
        else:
            snapshot.inline[key] = data if buffer.dtype.hasobject else data.tobytes()
    except Exception as error:
        logging.getLogger("eagre").warning("eagre: a tensor is left out of a checkpoint: %r", error)
        executor.hardware.synchronize()  # the error may mean that the device is lost
        return 0
    return data.nbytes


def _as_bytes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint8)


def restore(executor: Executor, network: Network, snapshot: Snapshot) -> None:
    executor.steps.custom.define(snapshot.kernels or {})
    by_key: dict[int, list[tuple[int, View]]] = {}
    for number, view in snapshot.values.items():
        if isinstance(view, View):
            by_key.setdefault(view.key, []).append((number, view))
        else:
            executor.store.put(number, view)
    for key, views in by_key.items():
        try:
            if key not in snapshot.inline and key not in snapshot.stored:
                raise UnavailableError("it was too large for a checkpoint")
            data = snapshot.inline[key] if key in snapshot.inline else network.get(snapshot.stored[key], _FETCH_SECONDS)
            _restore_views(executor, data, views)
        except Exception as error:
            for number, _ in views:
                executor.store.free(number)
                message = f"the value died with its device and cannot be rebuilt: {error}"
                executor.store.put(number, Failure(executor.client, number, UnavailableError, message))


def _restore_views(executor: Executor, data: Any, views: list[tuple[int, View]]) -> None:
    arrays: dict[View, Any] = {}
    buffer = None
    for position, (number, view) in enumerate(views):
        if view not in arrays and view.dtype.hasobject:
            arrays[view] = executor.transfers.uncounted().inward(data, HOST_TO_DEVICE, on_host=view.on_host)
        elif view not in arrays:
            if not isinstance(buffer, np.ndarray):  # CuPy's views of raw memory hide that they share it
                buffer = np.frombuffer(data, np.uint8).copy() if type(data) is bytes else _as_bytes(data)
                buffer = buffer if view.on_host else executor.hardware.to_device(buffer)
            arrays[view] = _laid_out(buffer, view)
        executor.store.put(number, arrays[view], [views[0][0]] if position else [], on_host=view.on_host)


def _laid_out(buffer: Any, view: View) -> Any:
    if 0 in view.shape:
        return buffer[:0].view(view.dtype).reshape(view.shape)
    if isinstance(buffer, np.ndarray):
        return np.ndarray(view.shape, view.dtype, buffer, view.offset, view.strides)
    return type(buffer)(view.shape, view.dtype, buffer.data + view.offset, view.strides)
