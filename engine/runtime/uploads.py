"""Keeps the host data that a line uploads again and again, so that a loop sends it only while it changes."""

import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np

IDLE_SECONDS = 2.0  # after which an unused upload is dropped
_MAX_BYTES = 1 << 30
_MAX_KEPT = 256
_MAX_SEEN = 4096
_STORE_SHARE = 8  # the kept uploads take at most this fraction of the object store
_LIMIT_SHARE = 64  # and this one of `memory_limit`, which a program may mean to fill
_SAMPLE_ITEMS = 256
_MAX_FLAT_RANK = 32  # NumPy's limit for `flat`
_BLOCK_BYTES = 1 << 18  # compared at a time, so that a change ends the comparison early


@dataclass(slots=True)
class Kept:
    value: Any
    data: Any  # what was uploaded: `bytes`, or an array in the object store
    nbytes: int
    code: CodeType  # kept alive because its id is in the key
    last_use: float = field(default_factory=time.monotonic)


class Table(dict[Hashable, Kept]):
    """Unlike a plain dict, it can be held weakly."""


class Uploads:
    """A context's kept uploads. Every change is one step, so threads and Ctrl-C need no lock.

    A value keeps its context alive, so the context must not hold the table. Only those hold it who hold the context
    anyway: its open `as_default()` blocks and, until it is closed, the default context itself.
    """

    def __init__(self) -> None:
        self._table = weakref.ref(Table())
        self._lasting: Table | None = None
        self._seen: set[int] = set()  # the hashes of the keys of recent uploads

    def table(self, *, lasting: bool = False) -> Table:
        if (table := self._table()) is None:
            self._table = weakref.ref(table := Table())
        if lasting:
            self._lasting, self._table = table, weakref.ref(table)  # both, in case another thread made one too
        return table

    def find(self, key: Hashable, array: Any, first_id: int) -> Any:
        """The kept value, if it has exactly the bytes of the array. Those with ids below `first_id` may have failed."""
        if not (table := self._table()) or (kept := table.get(key)) is None:
            return None
        if kept.value.id < first_id or not _has_bytes(array, kept.data):
            table.pop(key, None)
            return None
        kept.last_use = time.monotonic()
        return kept.value

    def is_repeated(self, key: Hashable) -> bool:
        """Notes an upload, and says whether there has been one like it."""
        if (mark := hash(key)) in self._seen:
            return True
        if len(self._seen) >= _MAX_SEEN:
            self._seen.clear()
        self._seen.add(mark)
        return False

    def has_room(self, nbytes: int, store_bytes: int, memory_limit: int | None) -> bool:
        room = min(_MAX_BYTES, store_bytes // _STORE_SHARE)
        if memory_limit is not None:
            room = min(room, memory_limit // _LIMIT_SHARE)
        sizes = [kept.nbytes for kept in self.table().copy().values()]
        return len(sizes) < _MAX_KEPT and sum(sizes) + nbytes <= room

    def periodic_check(self) -> None:
        """Drops the uploads that no line has used lately."""
        if table := self._table():
            oldest = time.monotonic() - IDLE_SECONDS
            for key, kept in table.copy().items():
                if kept.last_use < oldest:
                    table.pop(key, None)

    def clear(self) -> None:
        self.table().clear()
        self._seen.clear()


def can_keep(array: Any) -> bool:
    """Its bytes must be all there is to it. A scalar is sent as quickly as it is found."""
    return 0 < array.ndim <= _MAX_FLAT_RANK and not array.dtype.hasobject


def sample_of(array: Any) -> bytes:
    """Tells a line's arrays apart, so that data which comes only once is neither kept nor compared."""
    return array.flat[:: array.size // _SAMPLE_ITEMS | 1].tobytes()


def _has_bytes(array: Any, data: Any) -> bool:
    if type(data) is bytes:
        return array.tobytes() == data
    ours, theirs = (x.ravel().view(np.uint8 if x.nbytes % 8 else np.uint64) for x in (array, data))
    step = _BLOCK_BYTES // ours.itemsize
    return all((ours[at : at + step] == theirs[at : at + step]).all() for at in range(0, len(ours), step))
