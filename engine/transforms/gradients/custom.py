"""Turns the function that a user gives to `register_gradient` into a rule."""

from collections.abc import Callable
from typing import Any

from eagre.devices.protocol.specs import Shape
from eagre.engine.base.rules import agree
from eagre.engine.ops import creation, numerics
from eagre.engine.transforms.gradients.registry import Cotangents, OpCall
from eagre.engine.transforms.gradients.shapes import known_shape, or_zeros


def custom_rule(gradient: Callable[..., Any], call: OpCall, cotangents: Cotangents) -> Cotangents:
    import cloudpickle

    pairs = zip(cotangents, call.outputs, strict=True)
    given = tuple(numerics.astype(or_zeros(g, y), y.dtype, copy=False) for g, y in pairs)
    inputs = [x.copy() for x in call.inputs]  # handles that the function may rebind
    answer = gradient(given if len(given) > 1 else given[0], *inputs, **cloudpickle.loads(call.attrs["attributes"]))
    results = answer if isinstance(answer, list | tuple) else [answer]
    if len(results) != len(inputs):
        raise TypeError(
            f"the gradient rule of {call.op.name} must return a tensor or None for each of its "
            f"{len(inputs)} inputs, but returned {len(results)}"
        )
    tensors = [
        None if g is None or not needed else creation.asarray(g) for g, needed in zip(results, call.needed, strict=True)
    ]
    for position, (g, x) in enumerate(zip(tensors, call.inputs, strict=True)):
        if g is not None and not _covers(known_shape(g), known_shape(x)):
            raise ValueError(
                f"the gradient rule of {call.op.name} returned {g._spec} for input {position}, which is {x._spec}"
            )
    return tensors


def _covers(shape: Shape, of_input: Shape) -> bool:
    """Whether an input could have been broadcast to this shape."""
    fits = (own == 1 or agree(own, size) for own, size in zip(of_input[::-1], shape[::-1], strict=False))
    return len(shape) >= len(of_input) and all(fits)
