"""What a client and its devices tell each other during the search for a NaN."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from eagre.devices.protocol.instructions import Entry, Record, Step
from eagre.devices.server.snapshots import Snapshot

DROPPED = "dropped"


class Finding(NamedTuple):
    """Where a NaN or infinity was made or first seen, or else a gap: an op that could not be run again."""

    # Whether it is only a gap; the id of the op or value, negated for a gap, as the nearest explains most; the
    # position inside a call.
    rank: tuple[bool, int, int]
    device: str
    detail: str = ""
    record: Record | None = None  # of the op that made it, unless it was seen in a value that could not be replayed
    inner: Step | None = None  # the op inside, if that is a call
    gap: str | None = None  # why something was not replayed: `DROPPED`, or a sentence


class SearchSetup(NamedTuple):
    """What a device needs for all its requests."""

    definitions: dict[str, bytes]
    saved: Snapshot  # what the ops take from the checkpoint
    cancelled: frozenset[int]  # the ops that never ran
    nan_only: bool


class SearchRequest(NamedTuple):
    """The next part of a search for one device."""

    ticket: int  # an id taken when the search began, so that `eg.cancel()` ends it
    device: str
    entries: list[Entry]
    sources: dict[int, Any]  # of the `receive` ops: object references, and the bytes of small moves
    inherited: dict[int, Finding]  # by the id of a move, its source's finding
    asked: set[int]  # the values whose findings are wanted
    setup: SearchSetup | None  # with the first


def earliest(findings: Iterable[Finding | None]) -> Finding | None:
    return min(filter(None, findings), key=lambda finding: finding.rank, default=None)
