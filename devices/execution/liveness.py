"""Finds where in a batch each freed value is used for the last time."""

from collections.abc import Mapping, Sequence
from typing import Any

from eagre.devices.execution.prepared import Prepared
from eagre.devices.protocol.instructions import OUTPUT, STEP, Entry


def last_uses(entries: Sequence[Entry], steps: Mapping[bytes, Prepared]) -> dict[int, list[int]]:
    """For each op, by its output id, the inputs that the batch frees and that no later op reads."""
    freed: set[int] = set()
    dying: dict[int, list[int]] = {}
    entry: Any
    for entry in reversed(entries):
        if type(entry) is int:
            freed.add(entry)
        elif freed:
            for position in steps[entry[STEP]].positions:
                if (id := entry[position]) in freed:
                    freed.remove(id)
                    dying.setdefault(entry[OUTPUT], []).append(id)
    return dying
