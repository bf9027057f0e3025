"""Ops in which each item of the result depends on the items at the same index, and maybe on whole tables."""

from typing import Any

import numpy as np

from eagre.devices.kernels.arrays import ufunc_named
from eagre.devices.kernels.elementwise import UFUNCS
from eagre.engine.frontend.arrays import calls, namespace
from eagre.engine.frontend.sharding.cutting import Array, is_array, xp
from eagre.engine.frontend.sharding.operations import RULES, Operation, Rule, aligned, rule


def rules_of(operation: Operation) -> list[Rule]:
    """For the ops that are too many to list: ufuncs, and their methods."""
    if not operation.is_numpy:
        return [_each_item] if operation.name in UFUNCS and not operation.op.kernels else []
    name = operation.op.name.removeprefix("numpy.")
    if ufunc_named(name):
        return [_each_item]
    owner, _, method = name.rpartition(".")
    return RULES.get(f"ufunc.{method}", []) if ufunc_named(owner) else []


@rule(
    """add_n approximate_equal astype check_numerics checked_cast clip erf full_like gelu identity imag real round
    sigmoid stop_gradient update where""",
    numpy="""angle around astype byteswap clip conj conjugate copy fix i0 isclose iscomplex isneginf isposinf isreal
    nan_to_num round sinc where""",
)
def _each_item(operation: Operation, /, *args: Any, **kwargs: Any) -> Any:
    if not operation.outputs:
        return NotImplemented
    if operation.is_numpy and any(type(x) in (list, tuple) for x in (*args, *kwargs.values())):
        args, kwargs = tuple(map(_listless, args)), {name: _listless(x) for name, x in kwargs.items()}
        return calls.on_device(calls.function_of(operation.attrs["call"]), args, kwargs, [])
    return _broadcasting(operation, operation.arrays)


def _listless(x: Any) -> Any:
    """A list is part of the step, so no worker could take just its own rows of it."""
    return xp.asarray(x) if type(x) in (list, tuple) else x


def _broadcasting(operation: Operation, arrays: list[Array]) -> Any:
    if not operation.outputs:
        return NotImplemented
    rank = operation.spec.ndim
    inputs, results = [(x, aligned(x, rank)) for x in arrays], [tuple(range(rank))] * len(operation.outputs)
    return operation.divided(inputs, *results, rowwise=True)


@rule(numpy="array asanyarray asarray ascontiguousarray asfortranarray require ones_like zeros_like full_like")
def _converted(operation: Operation, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not operation.outputs:
        return NotImplemented
    if type(x) in (list, tuple) and "_like" not in operation.name:
        return namespace.wrapped("stack")([xp.asarray(item, operation.spec.dtype) for item in x])
    if not is_array(x) or kwargs.get("shape") is not None or len(args) > 2 + ("full" in operation.name):
        return NotImplemented
    if any(type(each) in (list, tuple) for each in (*args, *kwargs.values())) and operation.name != "require":
        return NotImplemented
    return _broadcasting(operation, operation.arrays)


@rule(numpy="select choose")
def _choosing(operation: Operation, first: Any, choices: Any, /, *args: Any, **kwargs: Any) -> Any:
    lists = [choices, first] if operation.name == "select" else [choices, [first]]
    if not all(type(each) in (list, tuple) and not {list, tuple} & {*map(type, each)} for each in lists):
        return NotImplemented
    return _broadcasting(operation, operation.arrays)


@rule("isin", numpy="isin digitize interp")
def _looked_up(operation: Operation, x: Any, /, *tables: Any, **options: Any) -> Any:
    return _broadcasting(operation, [x]) if is_array(x) else NotImplemented


@rule("searchsorted", numpy="searchsorted polyval")
def _looked_up_in(operation: Operation, table: Any, x: Any, /, *args: Any, **options: Any) -> Any:
    is_plain = is_array(x) and np.ndim(table) == 1
    return _broadcasting(operation, [x]) if is_plain else NotImplemented


@rule("one_hot")
def _one_hot(operation: Operation, x: Array, **attrs: Any) -> Any:
    return operation.divided([(x, range(x.ndim))], (*range(x.ndim), None))
