"""`ParallelDevice`: one program on many devices."""

import itertools
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from eagre.actors.placement import Question
from eagre.devices.protocol import host_data
from eagre.devices.protocol.errors import InvalidArgumentError
from eagre.devices.protocol.names import LOCAL_CPU, PARALLEL, name_text, parse_request
from eagre.engine.base import rules
from eagre.engine.base.blocks import Changes, guarded
from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.core.placing import described, group_named
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.core.tensor_base import unwrapped
from eagre.engine.ops import arguments, creation, joining
from eagre.engine.runtime import scope
from eagre.engine.runtime.context import Context, DeviceRecord, context, current_context
from eagre.engine.transforms.parallel import ops

_numbers = itertools.count()  # across contexts, so that a name never means two devices
# The innermost `with parallel:`. It is not kept on the device, which several threads may have entered.
_entered: ContextVar[Changes | None] = ContextVar("eagre_parallel", default=None)


class ParallelDevice:
    """Runs each op once on each of several devices, its *components*, which compute at the same time.

    Inside `with parallel:` every op does so, and ordinary tensors are replicated. Parallel tensors need no scope.
    """

    def __init__(self, names: Iterable[str | DeviceRecord]) -> None:
        if isinstance(names, str | DeviceRecord) or not isinstance(names, Iterable):
            raise TypeError(f"ParallelDevice takes a list of devices, such as ['CPU:0', 'CPU:1'], not {names!r}")
        self._context = context()
        members = _members(self._context, list(names))
        self.name = str(LOCAL_CPU._replace(type=PARALLEL, number=next(_numbers)))
        self.components = tuple(member.device for member in members)
        self._group = self._context._runtime.add_group(self.name, members, self)

    def __len__(self) -> int:
        return len(self.components)

    def __repr__(self) -> str:
        return f"<eagre.ParallelDevice {described(self._group)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(
            "a ParallelDevice belongs to its context and cannot be pickled; pass parallel.components or len(parallel)"
        )

    def __enter__(self) -> Self:
        outer = scope.current_scope.get()
        if outer.device is not None and outer.device.type == PARALLEL:
            raise InvalidArgumentError(
                f"parallel scopes cannot nest: {described(self._group)} was entered inside "
                f"{described(group_named(context()._runtime, outer.device, 'with parallel'))}"
            )

        def start(changes: Changes) -> None:
            changes.set(_entered, changes)
            changes.set(current_context, self._context)
            changes.set(scope.current_scope, scope.on_device(self.name, outer))

        Changes().make(start)
        return self

    @guarded
    def __exit__(self, *exception: object) -> None:
        if (changes := _entered.get()) is not None:
            changes.undo()

    def _open_changes(self) -> Changes | None:
        return _entered.get()

    def pack(self, values: Iterable[TensorLike]) -> Tensor:
        """A parallel tensor of one value for each component: a tensor, host data or a `ray.ObjectRef`.

        Their shapes and dtypes may differ.
        """
        from eagre.actors.cluster import is_object_ref  # the context has imported Ray

        parts = []
        with self._context.as_default():
            for device, value in zip(self.components, map(unwrapped, self._one_each("pack", values)), strict=True):
                if isinstance(value, Tensor):
                    self._check_ordinary("pack", value)
                with scope.device(device):
                    parts.append(creation.from_object_ref(value) if is_object_ref(value) else creation.asarray(value))
            return ops.pack(self._group, parts)

    def unpack(self, t: TensorLike) -> list[Tensor]:
        """The components, each an ordinary tensor on its device. Nothing is copied."""
        with self._context.as_default():
            x = ops.placed_on(self.name, Tensor._around(creation.asarray(t)._value))
            return [ops.component(self._group, x, rank) for rank in range(len(self))]

    def scalars(self, sequence: Iterable[bool | int | float | complex]) -> Tensor:
        """A parallel scalar that gives each component its own number, all in one dtype."""
        numbers = self._one_each("scalars", sequence)
        array = host_data.as_host_array(numbers, None, self._context._options.default_precision)
        if array.ndim != 1:
            raise InvalidArgumentError(f"it takes numbers, not values of shape {array.shape[1:]}; use pack", "scalars")
        return self.pack(array[rank, ...] for rank in range(len(self)))

    def replica_id(self) -> Tensor:
        """A parallel `int32` scalar: each component's position in `components`."""
        with self._context.as_default():
            return ops.replica_id(self._group)

    def shard(self, array: TensorLike, axis: int = 0) -> Tensor:
        """Splits one array along an axis, as `np.array_split` would: the first parts may be one longer."""
        if isinstance(array := unwrapped(array), Tensor):
            self._check_ordinary("shard", array)
        else:
            array = host_data.as_host_array(array, None, self._context._options.default_precision)
        axis = rules.axis_in(arguments.integer(axis, "axis"), array.ndim)
        each, longer = divmod(array.shape[axis], len(self))
        sizes = [each + (rank < longer) for rank in range(len(self))]
        if not isinstance(array, Tensor):
            return self.pack(np.split(array, np.cumsum(sizes[:-1], dtype=int), axis))
        with scope.device(array.device):
            parts = joining.split(array, sizes, axis)
        return self.pack(parts)

    def gather(self, t: TensorLike, axis: int = 0) -> Tensor:
        """The components joined along an axis, as an ordinary tensor on the first. Scalars are joined into a vector."""
        parts = [ops.placed_on(self.components[0], part) for part in self.unpack(t)]
        with scope.device(self.components[0]):
            return (joining.stack if parts[0]._spec.shape == () else joining.concat)(parts, axis=axis)

    def _one_each(self, name: str, values: Iterable[Any]) -> list[Any]:
        if isinstance(values, str | dict) or not isinstance(values, Iterable):
            raise TypeError(f"{name} takes a list with a value for each component, not a {type(values).__name__}")
        listed = list(values)
        if len(listed) != len(self):
            raise InvalidArgumentError(
                f"it needs a value for each of the {len(self)} components of {described(self._group)}, "
                f"but got {len(listed)}",
                name,
            )
        return listed

    def _check_ordinary(self, name: str, x: Tensor) -> None:
        if x._value.context is not self._context:
            raise ValueError(f"{name}: the tensor belongs to another context than {self.name}")
        if type(queue := x._value.kind.queue) is Group:
            raise InvalidArgumentError(f"it takes ordinary tensors, but got one of {described(queue)}; unpack it", name)


ParallelDevice.__module__ = "eagre"


def _members(owner: Context, names: Sequence[str | DeviceRecord]) -> list[DeviceQueue]:
    """The devices that the names mean, as they would in `device=`: a component never falls back."""
    if not names:
        raise InvalidArgumentError("it needs at least one device", "ParallelDevice")
    runtime = owner._runtime
    ranks: dict[str, int] = {}
    for rank, name in enumerate(names):
        device = str(wanted := parse_request(name))
        if wanted.type == PARALLEL:
            raise InvalidArgumentError(f"component {rank}, {device}, is itself a parallel device", "ParallelDevice")
        if device not in runtime.devices:
            placement = runtime.place(Question("identity", frozenset(), soft=False, pinned=wanted))
            if placement.device is None:
                advice = ". To split the CPU, start with eg.init(cpu_devices=n)" if wanted.type == "CPU" else ""
                raise InvalidArgumentError(
                    f"component {rank}, {name_text(name)!r}: {placement.reason}{advice}", "ParallelDevice"
                )
            device = str(placement.device)
        if ranks.setdefault(device, rank) != rank:
            raise InvalidArgumentError(f"components {ranks[device]} and {rank} are both {device}", "ParallelDevice")
    return list(map(runtime.queue, ranks))
