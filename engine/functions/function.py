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

from eagre.devices.names import PARALLEL
from eagre.devices.specs import Spec
from eagre.engine.context import Context, context
from eagre.engine.functions import compiler_ir, executable, listing, passes
from eagre.engine.functions.tracing import Trace, host_kind
from eagre.engine.lane import Group
from eagre.engine.ops import arguments, creation
from eagre.engine.scope import current_scope, current_trace
from eagre.engine.shapes import TensorSpec
from eagre.engine.tensor import Tensor
from eagre.engine.variable import Variable, assign_together

MAX_TRACES = 64  # for each function; the one least recently used goes
_RETRACES_BEFORE_WARNING = 5
_numbers = itertools.count()


class Arguments:
    """A call's arguments, flattened. Tensors are inputs; everything else is part of the signature."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        import optree

        keys: list[Any] = []  # optree sorts each dict's, but the traced code may depend on their order

        def is_leaf(node: Any) -> bool:
            if isinstance(node, dict):
                keys.extend((type(key), key) for key in node)
            return isinstance(node, TensorSpec)

        given: Any = args, kwargs
        leaves, self.structure = optree.tree_flatten(given, is_leaf)
        self.keys = tuple(keys)
        owners = [x._owner if isinstance(x, Variable) else x._value.context for x in leaves if isinstance(x, Tensor)]
        self.context: Context = owners[0] if owners else context()
        if any(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves):
            with self.context.as_default():
                leaves = [creation.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in leaves]
        self.leaves: list[Any] = leaves
        self.inputs = [leaf for leaf in leaves if _is_input(leaf)]
        self.signature = tuple(map(self._signature_of, leaves))
        # A trace may depend on a parallel device: its collectives name it, and their shapes follow from its size.
        scope = current_scope.get().device
        lanes = [x._value.kind.lane for x in self.inputs if isinstance(x, Tensor)]
        self.parallel = (
            scope if scope is not None and scope.type == PARALLEL else None,
            frozenset(lane.device for lane in lanes if type(lane) is Group),
        )

    def input_kinds(self) -> list[Any]:
        return [x._value.kind if isinstance(x, Tensor) else host_kind(self.context, self._spec(x)) for x in self.inputs]

    def _spec(self, leaf: TensorSpec) -> Spec:
        return arguments.declared_spec(*leaf, self.context._options.default_precision)

    def _signature_of(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.ref() if isinstance(leaf, Variable) else leaf._spec
        if isinstance(leaf, TensorSpec):
            return self._spec(leaf)
        return type(leaf), repr(leaf) if isinstance(leaf, float | complex) else leaf  # 1 is not 1.0, and NaN is NaN


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | TensorSpec) and not isinstance(leaf, Variable)


class ConcreteFunction:
    """One trace of a function, which can be called with arguments that fit its signature."""

    def __init__(self, function: Callable[..., Any], name: str, call: Arguments, jit_compile: bool) -> None:
        import optree

        self.name = f"{name}_{next(_numbers)}"
        self._structure, self._signature = call.structure, call.signature
        self._trace = trace = Trace(name, call.context)
        parameters = [trace.parameter(kind) for kind in call.input_kinds()]
        supply = iter(parameters)
        traced: Any = call.structure.unflatten(next(supply) if _is_input(x) else x for x in call.leaves)
        with trace.recording():
            results, self._results = optree.tree_flatten(function(*traced[0], **traced[1]))
            results = list(map(_as_result, results))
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
        call = Arguments(args, kwargs)
        for leaf, wanted in zip(call.leaves, self._signature, strict=False):
            if isinstance(leaf, Tensor) and isinstance(wanted, Spec) and not _knows_as_much(leaf._spec, wanted):
                leaf.wait()  # the trace relies on what is not yet known of it
        call = Arguments(*call.structure.unflatten(call.leaves))  # with what the waits have told
        fits = call.structure == self._structure and all(
            ours.admits(theirs) if isinstance(ours, Spec) and isinstance(theirs, Spec) else ours == theirs
            for ours, theirs in zip(self._signature, call.signature, strict=True)
        )
        if not fits:
            raise TypeError(f"{self.name} was traced for other arguments: {_difference(self, call)}")
        return self._run(call)

    def _run(self, call: Arguments) -> Any:
        if not all(isinstance(x, Tensor) for x in call.inputs):
            raise TypeError("a TensorSpec has no data: pass it to get_concrete_function, and call with tensors")
        trace = self._trace
        with trace.context._assigning if self._variables else nullcontext():
            outputs = executable.run(trace.context, self._flow, [*call.inputs, *trace.supplied()])
            assign_together(self._variables, outputs[len(outputs) - len(self._variables) :])
        for position, output in zip(self._updated, outputs[self._returned :], strict=False):
            if (outer := current_trace()) is not None:
                outer.note_update(call.inputs[position])
            call.inputs[position]._value = output._value
        supply = iter(outputs)
        return self._results.unflatten(next(supply) if leaf is _OUTPUT else leaf for leaf in self._leaves)


_OUTPUT = object()


def _as_result(leaf: Any) -> Any:
    """A tensor gets a new handle, so that the old one outlives the trace only if it came from outside."""
    if isinstance(leaf, Tensor):
        return Tensor._around(leaf._value)
    return creation.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf


def _knows_as_much(spec: Spec, other: Spec) -> bool:
    if (spec.dtype is None and other.dtype is not None) or (spec.shape is None and other.shape is not None):
        return False
    return all(a is not None or b is None for a, b in zip(spec.shape or (), other.shape or (), strict=False))


def _difference(earlier: ConcreteFunction, call: Arguments) -> str:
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
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._traces: dict[Any, ConcreteFunction] = {}
        self._misses = 0  # calls in a row that had to trace
        self._methods: dict[int, Function] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a Ray task, traces for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_traces", "_methods", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trace_count=0)
        self._start_afresh()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Arguments(args, kwargs)
        return self._concrete(call)._run(call)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """The trace for these arguments, of which any tensor may be a `TensorSpec`."""
        return self._concrete(Arguments(args, kwargs))

    def get_compiler_ir(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """A function of `stage=`, which shows the program for these arguments as text, protobuf or dot."""
        call = Arguments(args, kwargs)
        concrete = self._concrete(call)
        kinds = call.input_kinds() + [value.kind for slot in concrete._trace.slots.values() for value in slot.values]
        return functools.partial(
            compiler_ir.show, concrete._traced, executable.executable_for(call.context, concrete._flow, kinds)
        )

    def _concrete(self, call: Arguments) -> ConcreteFunction:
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

    def _warn_if_retracing(self, call: Arguments) -> None:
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
            if not hasattr(type(instance), "__weakref__"):
                raise TypeError(
                    f"to trace {self._name}, add '__weakref__' to the __slots__ of {type(instance).__name__}"
                )
            method, this = self._function, weakref.ref(instance)
            bound = functools.wraps(method)(lambda *args, **kwargs: method(this(), *args, **kwargs))
            self._methods[id(instance)] = Function(bound, self._jit_compile)
            weakref.finalize(instance, self._methods.pop, id(instance))
        return _Method(self, instance)


class _Method:
    """Keeps the instance alive for as long as someone may trace its method."""

    def __init__(self, unbound: Function, instance: object) -> None:
        self._unbound, self._instance, self._function = unbound, instance, unbound._methods[id(instance)]
        self.__name__, self.__doc__ = unbound._name, unbound.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> ConcreteFunction:
        return self._function.get_concrete_function(*args, **kwargs)

    def get_compiler_ir(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._function.get_compiler_ir(*args, **kwargs)

    @property
    def trace_count(self) -> int:
        return self._function.trace_count

    def __reduce__(self) -> tuple[Any, ...]:
        return Function.__get__, (self._unbound, self._instance)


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
