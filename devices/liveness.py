"""Finds where in a batch each freed value is used for the last time."""

from collections.abc import Callable, Sequence

from eagre.devices.instructions import OUTPUT, Entry, Record


def last_uses(entries: Sequence[Entry], input_ids: Callable[[Record], Sequence[int]]) -> dict[int, list[int]]:
    """For each op, by its output id, the inputs that the batch frees and that no later op reads."""
    freed: set[int] = set()
    dying: dict[int, list[int]] = {}
    for entry in reversed(entries):
        if isinstance(entry, int):
            freed.add(entry)
        elif freed:
            for id in input_ids(entry):
                if id in freed:
                    freed.remove(id)
                    dying.setdefault(entry[OUTPUT], []).append(id)
    return dying
