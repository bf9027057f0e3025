"""Passes object references to a device as plain bytes, which skips Ray's reference counting.

Counting a borrowed reference costs as much as the call that carries it. It is needless here, because the client
holds each reference until the batch that imports it has finished.
"""

import pickle
from typing import Any

from ray._private.serialization import _object_ref_deserializer
from ray._private.worker import global_worker

from eagre.devices.server.imports import Source

_worker: Any = global_worker


def pack_refs(sources: dict[int, Source]) -> bytes | dict[int, Source]:
    if not all(source.is_ours for source in sources.values()):  # a user's object may hold references itself
        return sources
    describe = _worker.core_worker.serialize_object_ref  # with the value itself, if that is small and ready
    return pickle.dumps([(id, s.ref.binary(), *describe(s.ref)[1:], s.renewable) for id, s in sources.items()])


def unpack_refs(packed: bytes | dict[int, Source] | None) -> dict[int, Source] | None:
    if not isinstance(packed, bytes):
        return packed
    return {
        id: Source(_object_ref_deserializer(binary, "", owner, status, None), renewable, is_ours=True)
        for id, binary, owner, status, renewable in pickle.loads(packed)
    }
