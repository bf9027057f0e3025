"""What the pipeline asks of a back end: the code that runs a group of ops in one go."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol


class Unsupported(Exception):
    """A back end cannot run a group. If only some of its ops are in the way, `members` has their positions."""

    def __init__(self, reason: str, members: Sequence[int] = ()) -> None:
        super().__init__(reason)
        self.members = members


class Backend(Protocol):
    name: str  # as a profile shows it

    def bind(self, arrays: Sequence[Any], offsets: Sequence[int], numbers: Sequence[Any]) -> Callable[[], None]:
        """The work that fills the outputs, which follow the inputs in `arrays`.

        Nothing is written before it is called, so the ops can still run singly.
        """
