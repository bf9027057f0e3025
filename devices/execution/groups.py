"""A group: ops that run in one go, with what stays the same each time that they come again.

It names each id and number by its position in a *row*: the fields of some consecutive records, end to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from operator import attrgetter, contains
from typing import Any, NamedTuple, TypeAlias

from eagre.devices.backends.compiler.elements import dense_strides
from eagre.devices.backends.compiler.loops import Constant
from eagre.devices.backends.interface import Backend, Unsupported
from eagre.devices.execution.fusions import Fusion, Variant
from eagre.devices.execution.prepared import Picker, Prepared, picker
from eagre.devices.kernels.views import copy_around
from eagre.devices.memory.allocator import LARGE
from eagre.devices.memory.store import Store
from eagre.devices.protocol.numpy_calls import Layout
from eagre.devices.protocol.specs import Spec

Row: TypeAlias = tuple[Any, ...]
Fallback: TypeAlias = Callable[[Row, Collection[int]], Sequence[Any]]
_Call: TypeAlias = tuple[Backend, Picker, Picker, Picker, Any]  # what gives its arrays, offsets and numbers; its copy

_layout_of = attrgetter("dtype", "shape", "strides", "__class__")
_CAPACITY = 16
_APART_SECONDS = 3e-5  # that a loop costs more in a group of its own


class Bound(NamedTuple):
    """A group's work on certain arrays."""

    works: Sequence[Callable[[], None]]  # in their order
    backends: Sequence[Backend]  # of each
    arrays: Sequence[Any]  # the inputs, and then new buffers
    outputs: Sequence[int]  # which of those hold the outputs
    spare: Sequence[int] = ()  # the new ones that hold none
    variants: Sequence[Variant] = ()  # of its loops


class Group(ABC):
    path = "loop"  # its name in a profile

    def __init__(
        self,
        parts: Sequence[Sequence[Prepared]],
        first: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        fallback: Fallback,
    ) -> None:
        """`parts` has the ops of each work. `fallback` plans them again: in smaller groups, or some or all singly."""
        self.parts, self.first, self.fallback = parts, first, fallback
        self.inputs, self.outputs = picker(inputs), picker(outputs)

    @abstractmethod
    def bind(self, store: Store, row: Row, ids: Row, inputs: Row, apart: bool) -> Bound | str:
        """Its work, or why the ops are better run otherwise for now. Nothing is written yet.

        With `apart`, there is a work for each of its parts.
        """


class WholeGroup(Group):
    """A program that has one back end of its own."""

    def __init__(self, path: str, make: Callable[[], Backend], specs: Sequence[Spec], *details: Any) -> None:
        super().__init__(*details)
        self.path, self._make, self._specs = path, make, specs

    def bind(self, store: Store, row: Row, ids: Row, inputs: Row, apart: bool) -> Bound:
        backend = self._make()
        store.memory.require(sum(spec.nbytes for spec in self._specs))
        arrays = [*inputs, *map(store.memory.allocate, self._specs)]
        return Bound([backend.bind(arrays, (), ())], [backend], arrays, range(len(inputs), len(arrays)))


class Member(NamedTuple):
    """One of a group's loops."""

    fusion: Fusion
    first: int  # its first op's id
    inputs: list[int]
    outputs: list[int]
    immediates: list[int]
    dying: set[int]


class LoopGroup(Group):
    """Loops that run one after another. The values between them never enter the store."""

    def __init__(self, members: Sequence[Member], fallback: Fallback) -> None:
        made = dict.fromkeys(id for member in members for id in member.outputs)
        dying = {id for member in members for id in member.dying}
        inputs = list(dict.fromkeys(id for member in members for id in member.inputs if id not in made))
        outputs = [id for id in made if id not in dying]
        super().__init__([x.fusion.ops for x in members], min(x.first for x in members), inputs, outputs, fallback)
        self.dying = [id for id in inputs if id in dying]
        self._sequence = partial(_Sequence, members, inputs, outputs)
        self._sequences: dict[tuple[Any, ...], _Sequence] = {}

    def bind(self, store: Store, row: Row, ids: Row, inputs: Row, apart: bool) -> Bound | str:
        layouts = tuple(map(_layout_of, inputs))
        if (sequence := self._sequences.get(layouts)) is None:
            if len(self._sequences) >= _CAPACITY:
                self._sequences.clear()
            if not all(isinstance(x, self.parts[0][0].xp.ndarray) for x in inputs):
                raise Unsupported("an input is no array")
            sequence = self._sequences[layouts] = self._sequence([each[:3] for each in layouts])
        if isinstance(backends := sequence.final or sequence.choose(), str):
            return backends
        row += sequence.constants
        if (offsets := sequence.offsets(row)) != sequence.checked:
            sequence.check(row, offsets)
        plan = sequence.buffers(tuple([at for at, spec in sequence.donors if store.can_overwrite(ids[at], spec)]))
        if plan.specs:
            store.memory.require(plan.nbytes)
            inputs += tuple(map(store.memory.allocate, plan.specs))
        joins = sequence.final is not None and not apart
        if not joins or (calls := plan.calls) is None:
            calls = sequence.calls(plan, backends, joins)
        works = []
        for backend, arrays, own_offsets, numbers, copy in calls:
            work = backend.bind(arrays(inputs), own_offsets(row), numbers(row))
            if copy is not None:
                work = partial(
                    _copy_first, work, inputs[copy.source], inputs[copy.target], copy.layout, row[copy.offset]
                )
            works.append(work)
        return Bound(works, backends, inputs, plan.outputs, plan.spare, sequence.variants)


def _copy_first(work: Callable[[], None], *details: Any) -> None:
    copy_around(*details)
    work()


class _Copy(NamedTuple):
    """For a write that is not in place, of the items around its view."""

    source: int
    target: int
    layout: Any
    offset: int


@dataclass(slots=True)
class _Buffers:
    """Where a group's values are, as positions among its inputs and the new buffers after them."""

    specs: list[Spec]  # of the new ones
    nbytes: int
    arrays: list[list[int]]  # of each loop
    copies: dict[int, _Copy]  # before some of the loops
    outputs: list[int]
    spare: list[int]
    calls: list[_Call] | None = None  # once the back ends are final


class _Sequence:
    """A group's loops for inputs of certain strides."""

    def __init__(
        self, members: Sequence[Member], inputs: list[int], outputs: list[int], layouts: Sequence[Layout]
    ) -> None:
        self._members, self._inputs, self._outputs = members, inputs, outputs
        self._hardware = members[0].fusion.hardware
        self._layouts = known = dict(zip(inputs, layouts, strict=True))
        self.variants: list[Variant] = []
        for fusion, _, sources, results, _, _ in members:
            self.variants.append(fusion.variant(tuple(known[id] for id in sources)))
            known |= {
                id: (*x, dense_strides(x.shape, x.dtype.itemsize)) for id, x in zip(results, fusion.specs, strict=True)
            }
        loops = [(variant.loop, member.immediates) for variant, member in zip(self.variants, members, strict=True)]
        constants: list[Any] = []  # they follow the row, the first of them last

        def place(places: list[int], operand: Any) -> int:
            if type(operand) is not Constant:
                return places[operand]
            constants.insert(0, operand.value)
            return -len(constants)

        offsets = [[place(places, x) for x in loop.offsets] for loop, places in loops]
        numbers = [[place(places, x) for x in loop.numbers] for loop, places in loops]
        self.constants = tuple(constants)
        self._offsets, self._numbers = offsets, numbers
        self._writes = [(at, x, picker(offsets[at])) for at, x in enumerate(self.variants) if x.reads_its_target]
        self.offsets = picker([at for each in offsets for at in each])
        self._bounds = [each for loop, _ in loops for each in loop.bounds]
        self.checked: Sequence[int] | None = None  # the last offsets, to which `_overlaps` applies
        self._overlaps: tuple[int, ...] = ()  # the loops that cannot write in place
        self.final: list[Backend] | None = None
        specs = [(at, Spec(*known[id][:2])) for at, id in enumerate(inputs) if any(id in x.dying for x in members)]
        self.donors = [(at, spec) for at, spec in specs if spec.nbytes >= LARGE]
        self._plans: dict[tuple[Any, ...], _Buffers] = {}

    def choose(self) -> list[Backend] | str:
        least = _APART_SECONDS * (len(self._members) - 1)  # a loop without code keeps the others from running in one go
        chosen: list[Any] = [
            variant.choose(max(member.fusion.seconds, least))
            for variant, member in zip(self.variants, self._members, strict=True)
        ]
        if all(variant.final for variant in self.variants):
            self.final = chosen
        return next((obstacle for obstacle in chosen if isinstance(obstacle, str)), chosen)

    def check(self, row: Row, offsets: Sequence[int]) -> None:
        if not all(map(contains, self._bounds, offsets)):
            raise Unsupported("a view is not aligned, or reaches outside its array")
        self._overlaps = tuple([at for at, variant, own in self._writes if variant.overlaps(own(row))])
        self.checked = offsets

    def calls(self, plan: _Buffers, backends: list[Backend], joins: bool) -> list[_Call]:
        """One for each loop or, if it `joins` them, for each stretch between two copies."""
        calls = []
        starts = sorted({0, *plan.copies}) if joins else range(len(backends))
        for start, stop in pairwise([*starts, len(backends)]):
            series = self._hardware.series(backends[start:stop]) if stop - start > 1 else None
            for at, end in [(start, stop)] if series else pairwise(range(start, stop + 1)):
                pickers = [picker(list(chain(*each[at:end]))) for each in (plan.arrays, self._offsets, self._numbers)]
                calls.append((series or backends[at], pickers[0], pickers[1], pickers[2], plan.copies.get(at)))
        if joins:
            plan.calls = calls
        return calls

    def buffers(self, donated: tuple[int, ...]) -> _Buffers:
        if (plan := self._plans.get(key := (donated, self._overlaps))) is None:
            if len(self._plans) >= _CAPACITY:
                self._plans.clear()
            plan = self._plans[key] = self._assign(donated)
        return plan

    def _assign(self, donated: tuple[int, ...]) -> _Buffers:
        """An output takes the buffer of an input that dies in its loop, or of an earlier one, or else a new buffer."""
        count = len(self._inputs)
        specs = [Spec(*self._layouts[id][:2]) for id in self._inputs]
        holders = {id: at for at, id in enumerate(self._inputs)}
        free: list[int] = []
        arrays, copies = [], {}
        for number, (member, variant) in enumerate(zip(self._members, self.variants, strict=True)):
            fusion, loop, sources = member.fusion, variant.loop, [holders[id] for id in member.inputs]
            dying = [at for at, id in enumerate(member.inputs) if id in member.dying]
            usable = [at for at in dying if sources[at] >= count or sources[at] in donated]
            for output, (id, spec) in enumerate(zip(member.outputs, fusion.specs, strict=True), len(sources)):
                is_last = id == member.outputs[-1]
                if fusion.written is not None and is_last:
                    donors = [fusion.written] if fusion.written in usable and number not in self._overlaps else []
                elif loop.reduction and is_last:
                    donors = []
                else:
                    donors = [at for at in usable if at != fusion.written and specs[sources[at]] == spec]
                    donors = [at for at in donors if loop.can_overwrite(at, output)]
                if donors:
                    usable.remove(donors[-1])  # the newest, which this core's cache may have
                    holders[id] = sources[donors[-1]]
                    continue
                holders[id] = next((at for at in reversed(free) if specs[at] == spec), len(specs))
                free.remove(holders[id]) if holders[id] < len(specs) else specs.append(spec)
                if fusion.target is not None and fusion.written is not None and is_last:
                    if fusion.written in dying and spec.nbytes > max(LARGE, 4 * loop.size * spec.dtype.itemsize):
                        raise Unsupported(
                            "it writes a small part of an array that is shared, or that it also reads", [-1]
                        )
                    offset = member.immediates[loop.offsets[-1]]
                    copies[number] = _Copy(sources[fusion.written], holders[id], fusion.target[1:4], offset)
            arrays.append([*sources, *(holders[id] for id in member.outputs)])
            free += [sources[at] for at in usable] + [holders[id] for id in member.outputs if id in member.dying]
        outputs = [holders[id] for id in self._outputs]
        spare = [at for at in range(count, len(specs)) if at not in outputs]
        return _Buffers(specs[count:], sum(spec.nbytes for spec in specs[count:]), arrays, copies, outputs, spare)
