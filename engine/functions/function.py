"""`eg.function`: traces a Python function once for each signature."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, overload

import numpy as np

from eagre.devices.dtypes import as_dtype
from eagre.devices.names import PARALLEL
from eagre.devices.specs import Spec
from eagre.engine.context import Context, context
from eagre.engine.functions import compiler_ir, executable, listing, passes
from eagre.engine.functions.tracing import Trace, host_kind
from eagre.engine.lane import Group
from eagre.engine.ops import creation
from eagre.engine.scope import current_scope
from eagre.engine.shapes import TensorSpec
from eagre.engine.tensor import Tensor
from eagre.engine.variable import Variable, assign_together

MAX_TRACES = 64  # for each function; the one least recently used goes
_RETRACES_BEFORE_WARNING = 5
_numbers = itertools.count()


class Call:
    """A call's arguments, flattened. Tensors are inputs; everything else is part of the signature."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        import optree

        keys: list[Any] = []  # optree sorts each dict's, but the traced code may depend on their order

        def is_leaf(node: Any) -> bool:
            if isinstance(node, dict):
                keys.extend((type(key), key) for key in node)
            return isinstance(node, TensorSpec)

        arguments: Any = args, kwargs
        leaves, self.structure = optree.tree_flatten(arguments, is_leaf)
        self.keys = tuple(keys)
        owners = [x._owner if isinstance(x, Variable) else x._value.context for x in leaves if isinstance(x, Tensor)]
        self.context: Context = owners[0] if owners else context()
        if any(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves):
            with self.context.as_default():
                leaves = [creation.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        self.leaves: list[Any] = leaves
        self.inputs = [leaf for leaf in leaves if _is_input(leaf)]
        self.signature = tuple(map(_signature_of, leaves))
        # A trace may depend on a parallel device: its collectives name it, and their shapes follow from its size.
        scope = current_scope.get().device
        lanes = [x._value.kind.lane for x in self.inputs if isinstance(x, Tensor)]
        self.parallel = (
            scope if scope is not None and scope.type == PARALLEL else None,
            frozenset(lane.device for lane in lanes if type(lane) is Group),
        )

    def input_kinds(self) -> list[Any]:
        return [x._value.kind if isinstance(x, Tensor) else host_kind(self.context, _spec(x)) for x in self.inputs]


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | TensorSpec) and not isinstance(leaf, Variable)


def _spec(leaf: Tensor | TensorSpec) -> Spec:
    if isinstance(leaf, Tensor):
        return leaf._spec
    return Spec(None if leaf.dtype is None else as_dtype(leaf.dtype), None if leaf.shape is None else tuple(leaf.shape))


def _signature_of(leaf: Any) -> Any:
    if isinstance(leaf, Variable):
        return leaf.ref()
    if isinstance(leaf, Tensor | TensorSpec):
        return _spec(leaf)
    return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf  # 1 is not 1.0, and NaN is NaN


class ConcreteFunction:
    """One trace of a function, which can be called with arguments that fit its signature."""

    def __init__(self, function: Callable[..., Any], name: str, call: Call, jit_compile: bool) -> None:
        import optree

        self.name = f"{name}_{next(_numbers)}"
        self._structure, self._signature = call.structure, call.signature
        self._trace = trace = Trace(name, call.context)
        parameters = [trace.parameter(kind) for kind in call.input_kinds()]
        supply = iter(parameters)
        traced: Any = call.structure.unflatten(next(supply) if _is_input(x) else x for x in call.leaves)
        with trace.recording():
            results, self._results = optree.tree_flatten(function(*traced[0], **traced[1]))
            results = [creation.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in results]
            self._variables = [variable for variable, _ in trace.assigned.values()]
            # `x += 1` on an argument reaches the caller's handle, as it does eagerly.
            self._updated = [at for at, x in enumerate(parameters) if x._value is not trace.parameters[at]]
            tensors = [
                x
                for x in (*results, *(parameters[at] for at in self._updated), *self._variables)
                if isinstance(x, Tensor)
            ]
            self._traced = trace.dataflow(tensors, assigns=bool(self._variables), jit_compile=jit_compile)
        trace.seal(self._traced)
        self._flow = passes.optimized(self._traced)
        self._leaves = [_OUTPUT if isinstance(x, Tensor) else x for x in results]
        self._returned = sum(leaf is _OUTPUT for leaf in self._leaves)
        call.context._functions[self.name] = self

    @property
    def graph(self) -> listing.GraphListing:
        """The ops as they were traced."""
        return listing.listed(self._traced)._replace(name=self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        for leaf, wanted in zip(call.leaves, self._signature, strict=False):
            if isinstance(leaf, Tensor) and isinstance(wanted, Spec) and not _knows_as_much(leaf._spec, wanted):
                leaf.wait()  # the trace relies on what is not yet known of it
        fits = call.structure == self._structure and all(
            ours.admits(theirs) if isinstance(ours, Spec) and isinstance(theirs, Spec) else ours == theirs
            for ours, theirs in zip(self._signature, map(_signature_of, call.leaves), strict=True)
        )
        if not fits:
            raise TypeError(f"{self.name} was traced for other arguments: {_difference(self, call)}")
        return self._run(call)

    def _run(self, call: Call) -> Any:
        if not all(isinstance(x, Tensor) for x in call.inputs):
            raise TypeError("a TensorSpec has no data: pass it to get_concrete_function, and call with tensors")
        trace = self._trace
        with trace.context._assigning if self._variables else nullcontext():
            outputs = executable.run(trace.context, self._flow, [*call.inputs, *trace.supplied()])
            assign_together(self._variables, outputs[len(outputs) - len(self._variables) :])
        for position, output in zip(self._updated, outputs[self._returned :], strict=False):
            call.inputs[position]._value = output._value
        supply = iter(outputs)
        return self._results.unflatten(next(supply) if leaf is _OUTPUT else leaf for leaf in self._leaves)


_OUTPUT = object()


def _knows_as_much(spec: Spec, other: Spec) -> bool:
    if (spec.dtype is None and other.dtype is not None) or (spec.shape is None and other.shape is not None):
        return False
    return all(a is not None or b is None for a, b in zip(spec.shape or (), other.shape or (), strict=False))


def _difference(earlier: ConcreteFunction, call: Call) -> str:
    if call.structure != earlier._structure:
        return "the number or nesting of the arguments changed"
    for position, (before, now) in enumerate(zip(earlier._signature, call.signature, strict=True)):
        if type(before) is not type(now) or before != now:
            shown = [
                str(x) if isinstance(x, Spec) else str(x[1]) if type(x) is tuple else "a variable"
                for x in (before, now)
            ]
            return f"argument {position} (counting through containers) was {shown[0]} and is now {shown[1]}"
    return "the context, the parallel device or the order of keys changed"


class Function:
    """A function whose ops run as one program for each device."""

    def __init__(self, function: Callable[..., Any], jit_compile: bool) -> None:
        if not callable(function):
            raise TypeError(f"eg.function takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self.trace_count = 0
        self._function, self._jit_compile = function, jit_compile
        self._name: str = getattr(function, "__name__", type(function).__name__)
        self._traces: dict[Any, ConcreteFunction] = {}
        self._misses = 0  # calls in a row that had to trace
        self._methods: dict[int, Function] = {}
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        return self._concrete(call)._run(call)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """The trace for these arguments, of which any tensor may be a `TensorSpec`."""
        return self._concrete(Call(args, kwargs))

    def get_compiler_ir(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """A function of `stage=`, which shows the program for these arguments as text, protobuf or dot."""
        call = Call(args, kwargs)
        concrete = self._concrete(call)
        kinds = call.input_kinds() + [value.kind for slot in concrete._trace.slots.values() for value in slot.values]
        return functools.partial(
            compiler_ir.show, concrete._traced, executable.executable_for(call.context, concrete._flow, kinds)
        )

    def _concrete(self, call: Call) -> ConcreteFunction:
        key = id(call.context), call.structure, call.keys, call.signature, call.parallel
        try:
            hash(key)
        except TypeError as error:
            raise TypeError(
                f"{self._name}: an argument that is not a tensor must be hashable ({error}). "
                "Tensors are found only in lists, tuples, named tuples and dicts"
            ) from None
        with self._lock:
            concrete = self._traces.pop(key, None)
            self._misses = 0 if concrete else self._misses + 1
            if concrete is None:
                self._warn_if_retracing(call)
                concrete = ConcreteFunction(self._function, self._name, call, self._jit_compile)
                self.trace_count += 1
            if not concrete._trace.captures_traced:
                self._traces[key] = concrete
                if len(self._traces) > MAX_TRACES:
                    del self._traces[next(iter(self._traces))]
            return concrete

    def _warn_if_retracing(self, call: Call) -> None:
        if self._misses == _RETRACES_BEFORE_WARNING and self._traces:
            warnings.warn(
                f"{self._name} was traced on each of its last {self._misses} calls, which is slow: "
                f"{_difference(next(reversed(self._traces.values())), call)}. "
                "Pass numbers that change as tensors, and keep shapes fixed",
                stacklevel=4,
            )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, each instance has traces of its own, which go when it does."""
        if instance is None:
            return self
        if id(instance) not in self._methods:
            method, this = self._function, weakref.ref(instance)
            bound = functools.wraps(method)(lambda *args, **kwargs: method(this(), *args, **kwargs))
            self._methods[id(instance)] = Function(bound, self._jit_compile)
            weakref.finalize(instance, self._methods.pop, id(instance))
        return _Method(self._methods[id(instance)], instance)


class _Method:
    """Keeps the instance alive for as long as someone may call its method."""

    def __init__(self, function: Function, instance: object) -> None:
        self._function, self._instance = function, instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


@overload
def function(f: Callable[..., Any], /, *, jit_compile: bool = False) -> Function: ...
@overload
def function(*, jit_compile: bool = False) -> Callable[[Callable[..., Any]], Function]: ...
def function(f: Callable[..., Any] | None = None, /, *, jit_compile: bool = False) -> Any:
    """Traces `f` once for each signature, after which a call costs one instruction for each device.

    Tensors count by dtype and shape, other arguments by equality. With `jit_compile=True`, chains of
    elementwise ops and the reductions that end them become single kernels, which may round differently.
    """
    return functools.partial(Function, jit_compile=jit_compile) if f is None else Function(f, jit_compile)
