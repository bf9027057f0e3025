"""A fusion: some steps as one loop, wherever they come with the same flow of data between them."""

from collections.abc import Sequence
from functools import lru_cache, partial

from eagre.devices.backends.compiler.loops import ARRAY, Loop
from eagre.devices.backends.hardware import Hardware
from eagre.devices.backends.interface import Backend, Unsupported
from eagre.devices.execution.prepared import Prepared
from eagre.devices.protocol.numpy_calls import Layout, may_overlap
from eagre.devices.protocol.programs import Instruction

_MAX_VARIANTS = 16


class Fusion:
    """Its inputs have the first ids and its ops' results the next. Its immediates are numbered too, in their order."""

    def __init__(
        self,
        ops: Sequence[Prepared],
        operands: Sequence[tuple[int, ...]],
        inputs: int,
        outputs: Sequence[int],
        hardware: Hardware,
    ) -> None:
        self.ops, self._outputs, self.hardware = ops, outputs, hardware
        self.specs = [ops[id - inputs].step.outputs[0] for id in outputs]
        self.seconds = sum(op.seconds for op in ops)  # if they run singly
        self._members = [
            (Instruction(op.step, id, each), op.element)
            for id, (op, each) in enumerate(zip(ops, operands, strict=True), inputs)
            if op.element
        ]
        self.target = self._members[-1][1].target
        self.written = None if self.target is None else operands[-1][0]  # the input that it writes into
        self._variants: dict[tuple[Layout, ...], Variant | Unsupported] = {}

    def variant(self, layouts: tuple[Layout, ...]) -> "Variant":
        if layouts not in self._variants:
            if len(self._variants) >= _MAX_VARIANTS:
                self._variants.clear()
            try:
                loop = Loop(self._members, dict(enumerate(layouts)), self._outputs)
                self._variants[layouts] = Variant(loop, self.written, self.hardware)
            except Unsupported as obstacle:
                self._variants[layouts] = obstacle
        if isinstance(variant := self._variants[layouts], Unsupported):
            raise variant.with_traceback(None)
        return variant


class Variant:
    """A fusion's loop for inputs of certain strides."""

    def __init__(self, loop: Loop, written: int | None, hardware: Hardware) -> None:
        self.loop, self._hardware = loop, hardware
        self._code, self._blocks = hardware.code(loop), hardware.blocks(loop)
        self.final = None if self._code else self._blocks  # its back end, once no better one can come
        # Why it will never run compiled.
        self._obstacle = (
            "" if self._code else "a reduction alone needs no code" if hardware.compiler else "the compiler is off"
        )
        slots = loop.structure.slots
        layouts = [(slot.dtype, tuple(loop.sizes), each) for slot, each in zip(slots, loop.strides, strict=True)]
        reads = [
            (x, slot.offset)
            for x, slot in zip(layouts, slots, strict=True)
            if (slot.kind, slot.position) == (ARRAY, written)
        ]
        self._rolls_it = any((slots[at].kind, slots[at].position) == (ARRAY, written) for at in loop.shifts)
        self._reads_all = any(offset is None for _, offset in reads)
        self.reads_its_target = bool(reads)
        self._overlaps = lru_cache(64)(partial(_overlaps, layouts[loop.target or 0], reads))

    def choose(self, seconds: float) -> Backend | str:
        """Its best back end for now, or why it has none. `seconds` is what running without compiled code costs."""
        code = self._code
        if code is not None and code.function is None:
            code.spend(seconds)
        elif code is not None and not (self.final or self._obstacle):
            try:
                self.final = self._hardware.kernel(self.loop, code.function)
            except Unsupported as error:
                self.final, self._obstacle = self._blocks, str(error)
        return self.final or self._blocks or self.obstacle

    @property
    def obstacle(self) -> str:
        """Why it does not run compiled, if it does not."""
        return self._obstacle or (self._code.obstacle if self._code and not self.final else "")

    def overlaps(self, offsets: Sequence[int]) -> bool:
        """Whether a write in place would change an item that the loop also reads in another place."""
        start = -offsets[-1] if self._reads_all else 0
        return self._rolls_it or self._overlaps(start, *[offset - offsets[-1] for offset in offsets])


def _overlaps(target: Layout, reads: Sequence[tuple[Layout, int | None]], start: int, *distances: int) -> bool:
    """`distances` lead from the target's first item to those of the loop's views, and `start` to that of its value."""
    placed = [(layout, start if offset is None else distances[offset]) for layout, offset in reads]
    return any(read != (target, 0) and may_overlap(target, *read) for read in placed)
