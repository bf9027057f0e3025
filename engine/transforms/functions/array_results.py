"""The arrays of `eagre.numpy` that a traced function returns or writes. They share items as they would without it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from eagre.engine.core.tensor import Tensor
from eagre.engine.core.tensor_base import DeviceArray, Form, first_array
from eagre.engine.transforms.functions.cells import CapturedCell
from eagre.engine.transforms.functions.signature import Arguments
from eagre.engine.transforms.functions.tracing import Trace


class ArrayResult(NamedTuple):
    """An array as a view of an argument, of a captured cell or of a cell that the call makes."""

    view: Callable[[Any], Any] | None  # none for the argument itself
    argument: int | None = None
    captured: CapturedCell | None = None
    made: int = 0


class ArrayResults:
    def __init__(self, trace: Trace, arguments: dict[int, DeviceArray]) -> None:
        self.count = 0
        self.made: list[Tensor] = []  # the values of the new cells, which the graph must output
        self._trace, self._arguments = trace, arguments
        self._forms: list[Form] = []
        self._numbers: dict[int, int] = {}  # of the new cells, by their ids

    def described(self, leaves: list[Any]) -> list[Any]:
        """What the traced code returned, with an `ArrayResult` for each array."""
        if (example := first_array([*self._arguments.values(), *leaves])) is None:
            return leaves
        leaves = [example._adopted(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        return [self._described(x) if isinstance(x, DeviceArray) else x for x in leaves]

    def _described(self, array: DeviceArray) -> ArrayResult:
        self.count += 1
        cell, view = array._located()
        for position, argument in self._arguments.items():
            if argument._located()[0] is cell:
                return ArrayResult(None if array is argument else view, position)
        if not (array._is_scalar or self._trace.made(cell._value)):
            return ArrayResult(view, captured=self._trace.capture(cell))
        if id(cell) not in self._numbers:
            self._numbers[id(cell)] = len(self.made)
            tensor, form = cell._taken_apart()
            self.made.append(tensor)
            self._forms.append(form)
        return ArrayResult(view, made=self._numbers[id(cell)])

    def builder(self, call: Arguments, outputs: Sequence[Tensor]) -> Callable[[ArrayResult], Any]:
        """For one call, whose outputs start with the values of the new cells."""
        made = [form(x) for form, x in zip(self._forms, outputs, strict=False)]

        def build(result: ArrayResult) -> Any:
            if result.argument is not None:
                base = call.given(result.argument)
            else:
                base = made[result.made] if result.captured is None else result.captured.cell
            return base if result.view is None else result.view(base)

        return build


def check_overlaps(trace: Trace, arrays: dict[int, DeviceArray], updated: list[int], assigned: Sequence[Any]) -> None:
    """The trace has each argument as an array of its own, so a write could not reach another that overlaps it."""
    written = [(arrays[at], other) for at in updated if at in arrays for to, other in arrays.items() if to != at]
    written += [
        (array, variable.cell)
        for variable in trace.cells.values()
        for at, array in arrays.items()
        if at in updated or any(variable is other for other in assigned)
    ]
    if any(array._overlaps(other) for array, other in written):
        raise ValueError(
            f"{trace.name} writes to an array, but an argument overlaps another argument or an array that it captured. "
            "Pass a.copy() for the one that it only reads, or pass the whole array and take the views inside"
        )
