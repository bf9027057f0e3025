"""The kernel of the op by which `eagre.numpy` calls a NumPy function."""

import importlib
import operator
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from eagre.devices.kernels import gpu_calls, quantiles, tall, views
from eagre.devices.kernels.registry import KERNELS, Array, Kernel, Module, scipy_module
from eagre.devices.kernels.views import checked_key, seen, writable
from eagre.devices.protocol import numpy_calls
from eagre.devices.protocol.numpy_calls import SPECIAL, Call, Node, Result, sequence_of

# SciPy keeps its ufuncs here. In `scipy.special` some are private, and `SCIPY_ARRAY_API` hides others in functions.
SPECIAL_UFUNCS = "scipy.special._ufuncs"
_OWN: dict[str, Callable[..., Any]] = {
    "getitem": lambda x, *indices, pattern: x[checked_key(x, pattern, indices)],
    "scalar_power": operator.pow,  # it does not always round as the ufunc does
    "triangular_factor": tall.triangular_factor,
    "householder_signs": tall.householder_signs,
}
_NAN_QUANTILES = "nanpercentile", "nanquantile"


@cache
def function_named(xp: Module, name: str) -> Callable[..., Any]:
    """Such as "linalg.solve", "add.reduce", "ndarray.sum" or "scipy.special.erf"."""
    if name.startswith(SPECIAL):
        module: Any = importlib.import_module(SPECIAL_UFUNCS) if xp is np else scipy_module(xp, "special")
        return reduce(getattr, name.removeprefix(SPECIAL).split("."), module)
    if xp is not np and (corrected := gpu_calls.CORRECTED.get(name.removeprefix("ndarray."))):
        return partial(corrected, xp)
    return _OWN.get(name) or reduce(getattr, name.split("."), xp)


def name_of(ufunc: np.ufunc) -> str | None:
    """The name by which a device finds a ufunc, if it is NumPy's or SciPy's."""
    if getattr(np, ufunc.__name__, None) is ufunc:
        return ufunc.__name__
    return _special_names().get(ufunc) if SPECIAL_UFUNCS in sys.modules else None


@cache
def _special_names() -> dict[np.ufunc, str]:
    """Some have several names, and in SciPy 1.15 one bears the name of another."""
    found = [(name, f) for name, f in vars(sys.modules[SPECIAL_UFUNCS]).items() if isinstance(f, np.ufunc)]
    return {f: SPECIAL + name for name, f in sorted(found, key=lambda each: each[0] == each[1].__name__)}


def ufunc_named(name: str) -> Any:
    """`None` unless it is the name of an elementwise ufunc."""
    found = function_named(np, name) if name.startswith(SPECIAL) else getattr(np, name, None)
    return found if isinstance(found, np.ufunc) and not found.signature else None


@cache
def generator(kind: str, bits: str) -> Any:
    """A generator whose state is set for each draw, since making one takes longer than most draws."""
    random = importlib.import_module("numpy.random")
    return getattr(random, kind)(getattr(random, bits)(0))


def state_of(rng: Any) -> Array:
    """A generator's state as a value."""
    is_legacy = isinstance(rng, np.random.RandomState)
    return _pickled(np.random.RandomState.get_state(rng, legacy=False) if is_legacy else rng.bit_generator.state)


def set_state(rng: Any, state: Array) -> Any:
    if isinstance(rng, np.random.RandomState):
        np.random.RandomState.set_state(rng, pickle.loads(state))
    else:
        rng.bit_generator.state = pickle.loads(state)
    return rng


def _pickled(thing: Any) -> Array:
    return np.frombuffer(pickle.dumps(thing, 5), np.uint8).copy()


def _pickled_error(error: Exception) -> Array:
    try:
        return _pickled(error)
    except pickle.PicklingError:  # a ufunc's may hold classes that have no name
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return _pickled(builtin(str(error)))


def numpy_call(
    xp: Module, *operands: Any, call: Call, out: Array = None, on_copy: Callable[[], None] = lambda: None
) -> Any:
    """A GPU calls `on_copy` when it takes arrays to the host for NumPy."""
    outputs = _outputs(np, operands, call, out) if xp is np else _outputs_on_gpu(xp, operands, call, on_copy)
    return outputs if len(outputs) != 1 else outputs[0]


def _outputs_on_gpu(xp: Module, operands: Any, call: Call, on_copy: Callable[[], None]) -> list[Array]:
    if gpu_calls.suits_cupy(call):
        with suppress(*gpu_calls.REFUSALS):  # it writes nothing, so it can run again
            return _outputs(xp, operands, call, None)
    is_draw = any(node[0] == "generator" for node in call.template.nodes)  # those are made on the host by design
    if not is_draw and xp.ndarray in map(type, operands):
        on_copy()
    on_host = [x.get() if type(x) is xp.ndarray else x for x in operands]
    return [xp.asarray(x) for x in _outputs(np, on_host, call, None)]


class _InKernel(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _is_in_kernel.get()


class _KernelWarning(Warning, metaclass=_InKernel):
    """To a filter, this is any warning that a thread raises inside the kernel."""


_is_in_kernel = ContextVar("eagre_in_kernel", default=False)
_FILTER = ("ignore", None, _KernelWarning, None, 0)


def silently(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The caller has had the warnings. `catch_warnings` is slow, and changes the filters of all threads."""
    filters: Any = warnings.filters
    if not filters or filters[0] is not _FILTER:  # an import or a custom op may put others first
        filters[:] = [_FILTER, *(other for other in filters.copy() if other is not _FILTER)]
    token = _is_in_kernel.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _is_in_kernel.reset(token)


def _outputs(xp: Module, operands: Any, call: Call, out: Array) -> list[Array]:
    written = [writable(xp, x, out) for x in operands[: call.written]] if call.written else []
    arrays: list[Array] = []
    nodes, keywords = call.template
    args = _arguments(xp, nodes, iter(operands[call.written :]), written, arrays)
    kwargs = {}
    for at, name in enumerate(keywords, -len(keywords)):
        kwargs[name] = args.pop(at)
    function = function_named(xp, call.function)
    if call.function in _NAN_QUANTILES and xp is np:
        function = partial(quantiles.in_one_dtype, function)
    report: list[Array] = []
    if (result := call.result) is not None:
        if call.errors:
            function = np.errstate(**call.errors)(function)
        new = _new_arrays(xp, result, result.tree, silently(function, args, kwargs))
    else:
        report, new = _reported(xp, partial(function, *args, **kwargs), arrays, call.errors or {})
    if written and nodes[0][0] == "generator":
        written[0] = state_of(args[0])
    outputs, count = report + written + new, len(call.specs)
    if len(outputs) != count:  # until it has the report, the caller can only guess the number of outputs
        outputs = outputs[:count] + [xp.empty(0) for _ in range(count - len(outputs))]
    return outputs


def _arguments(
    xp: Module, nodes: Sequence[Node], operands: Iterator[Any], written: list[Array], arrays: list[Array]
) -> list[Any]:
    """What the nodes stand for. Those that are arrays are also added to `arrays`."""
    arguments = []
    for node in nodes:
        if (tag := node[0]) == "array":
            strides, slot = node[3], node[4]
            x = next(operands) if slot is None else written[slot]
            x = xp.asarray(x, None, "C").view() if strides is None else seen(xp, x, node[1:4], next(operands))
            if slot is None and xp is np:
                x.setflags(False)  # values never change
            arrays.append(x)
        elif tag == "fixed" or tag == "size":
            x = node[-1]
        elif tag == "sequence":
            x = sequence_of(node[1], _arguments(xp, node[2], operands, written, arrays))
        elif tag == "generator":
            x = set_state(generator(*node[1:]), written[0])
        else:
            x = node[1](next(operands)) if tag == "number" else next(operands)[()]
        arguments.append(x)
    return arguments


def _reported(
    xp: Module, work: Callable[[], Any], arrays: list[Array], errors: dict[str, Any]
) -> tuple[list[Array], list[Array]]:
    """For a caller who is waiting: the report of what a function returned or raised, and its new arrays."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            with np.errstate(**errors):
                returned = work()
        except Exception as error:
            return [_pickled_error(error)], []
    result = numpy_calls.described(returned, arrays)._replace(warnings=tuple(w.message for w in caught))  # type: ignore[misc]
    return [_pickled(result)], _new_arrays(xp, result, result.tree, returned)


def _new_arrays(xp: Module, result: Result, node: Node, returned: Any) -> list[Array]:
    if node[0] == "new":
        output = result.outputs[node[1]]
        array = returned if xp is np else returned.astype(output.dtype, copy=False)
        return [xp.asarray(array if output.order is None else array.transpose(output.order), None, "C")]
    arrays = []
    if node[0] == "sequence":
        for item, part in zip(node[2], returned, strict=True):
            arrays += _new_arrays(xp, result, item, part)
    return arrays


_CALL, _CALL_IN_PLACE = Kernel(numpy_call), Kernel(numpy_call, writes_out=True, overwrites=1)


def kernel_of(op: str, attrs: dict[str, Any], table: dict[str, Kernel] = KERNELS) -> Kernel | None:
    """The kernel of an op of `eagre.numpy`, unless it is the tensors' own, which are in the device's `table`."""
    if "layouts" in attrs and op in table:
        return views.on_views(table[op])
    if not op.startswith(numpy_calls.PREFIXES) or (call := attrs.get("call")) is None:
        return views.KERNELS.get(op)
    return _CALL_IN_PLACE if call.written == len(call.specs) == 1 and call.specs[0].complete else _CALL
