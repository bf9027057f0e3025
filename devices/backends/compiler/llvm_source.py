"""Writes a loop as LLVM assembly, with explicit vectors, so that compiling it takes no optimiser.

The function is `loop(arrays, offsets, numbers, table, first row, end row, first column, end column, sink)`. A row runs
along the innermost axis. It is taken in *tiles*, each of which passes through all *stages*: runs of operations that are
written out, and calls of NumPy's own loops, with the temporaries between them on the stack.

`arrays` has the address of each array's Python object, and `numbers` has the loop's `number_format`. `table` has the
tile's width, the sizes, each array slot's start and strides, and each call's function, context and data. `sink` is the
address at which the first item to be reduced would lie, if nothing else keeps those.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from eagre.devices.backends.compiler.formulas import COMPARISONS, FLOAT_FUNCTIONS, Item, Writer
from eagre.devices.backends.compiler.loops import ARRAY, NUMBER, TEMPORARY, Operation, Structure
from eagre.devices.protocol.dtypes import DType, bool_, complex128, int64, real_dtype, uint8
from eagre.devices.protocol.numpy_calls import DATA_OFFSET

NAME = "loop"
TILE_BYTES = 4096  # of a temporary; a few of them stay in the first level of cache
_PADDING = 320  # between temporaries, which NumPy's loops must not take to overlap
_UNROLL = 2  # vectors at a time, so that the processor need not wait on each link of a long chain
# The processor's own prefetching stops at each page, and while a stage works on temporaries.
_AHEAD_BYTES, _LINE_BYTES = 2048, 64

_FLOAT = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_FLOAT |= {name: f"fcmp {test}" for name, test in zip(COMPARISONS, "oeq une olt ole ogt oge".split(), strict=True)}  # noqa: SIM905
_UNSIGNED = {"add": "add", "subtract": "sub", "multiply": "mul", "shift_left": "shl", "shift_right": "lshr"}
_UNSIGNED |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_UNSIGNED |= {name: f"icmp {test}" for name, test in zip(COMPARISONS, "eq ne ult ule ugt uge".split(), strict=True)}  # noqa: SIM905
_SIGNED = {name: text.replace("icmp u", "icmp s") for name, text in _UNSIGNED.items()} | {"shift_right": "ashr"}
_INSTRUCTIONS = {"f": _FLOAT, "i": _SIGNED, "u": _UNSIGNED, "b": _UNSIGNED}


def stages_of(structure: Structure) -> list[list[Operation]]:
    runs = itertools.groupby(structure.operations, structure.has_formula)
    return [stage for is_written, run in runs for stage in ([list(run)] if is_written else [[each] for each in run])]


def _scalar_type(dtype: DType) -> str:
    """A complex number is only made, copied and selected here, so it can pass for an integer."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"


def _stored(dtype: DType) -> DType:
    return uint8 if dtype == bool_ else dtype


class _Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names, self._block = itertools.count(), "entry"

    def value(self, expression: str) -> str:
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def moved(self, pointer: str, distance: str | int) -> str:
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {distance}")

    def word(self, pointer: str, position: int, type: str = "i64") -> str:
        return self.value(f"load {type}, ptr {self.moved(pointer, 8 * position)}, align 1")

    def intrinsic(self, name: str, result: str, *operands: tuple[str, str]) -> str:
        self.declarations[f"declare {result} @llvm.{name}({', '.join(type for type, _ in operands)})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, operands))})"
        if result != "void":
            return self.value(call)
        self.lines.append(call)
        return ""

    def prefetch(self, pointer: str, nbytes: int) -> None:
        """Asks for the bytes that come `_AHEAD_BYTES` after these. It cannot fault, even past an array's end."""
        for line in range(_AHEAD_BYTES, _AHEAD_BYTES + nbytes, _LINE_BYTES):
            hints = ("i32", "0"), ("i32", "3"), ("i32", "1")  # to be read, into the nearest cache, as data
            self.intrinsic("prefetch.p0", "void", ("ptr", self.moved(pointer, line)), *hints)

    @contextmanager
    def repeated(self, start: str, stop: str, step: str | int) -> Iterator[str]:
        """A `for` loop, which gives its index."""
        label, before = f"for{next(self._names)}", self._block
        enters, index = self.value(f"icmp slt i64 {start}, {stop}"), f"%{label}.index"
        self.lines += [f"br i1 {enters}, label %{label}, label %{label}.end", f"{label}:", ""]
        phi, self._block = len(self.lines) - 1, label
        yield index
        following = self.value(f"add nsw i64 {index}, {step}")
        self.lines[phi] = f"{index} = phi i64 [{start}, %{before}], [{following}, %{self._block}]"
        goes_on = self.value(f"icmp slt i64 {following}, {stop}")
        self.lines += [f"br i1 {goes_on}, label %{label}, label %{label}.end", f"{label}.end:"]
        self._block = f"{label}.end"


class _Vectors(Writer):
    """Writes operations on vectors of one length. Lanes outside the `mask`, if there is one, touch no memory."""

    def __init__(self, function: _Function, lanes: int) -> None:
        self._function, self._lanes, self.mask = function, lanes, ""
        self.lane_numbers = f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>"

    def type(self, dtype: DType) -> str:
        return f"<{self._lanes} x {_scalar_type(dtype)}>"

    def _suffix(self, dtype: DType) -> str:
        return f"v{self._lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"

    def primitive(self, name: str, operands: list[Item], dtype: DType) -> Item:
        own, typed = operands[-1].dtype, [(self.type(x.dtype), x.text) for x in operands]
        if name == "where" and dtype == complex128:
            condition, halves = Item(self._doubled(operands[0].text), bool_), self._of_halves()
            return self._joined(halves.primitive(name, [condition, *map(self._halved, operands[1:])], int64))
        if name == "where":
            return Item(self._function.value(f"select {', '.join(map(' '.join, typed))}"), dtype)
        if name in FLOAT_FUNCTIONS:
            name = f"{'fabs' if name == 'abs' else name}.{self._suffix(dtype)}"
            return Item(self._function.intrinsic(name, self.type(dtype), *typed), dtype)
        texts = ", ".join(x.text for x in operands)
        return Item(self._function.value(f"{_INSTRUCTIONS[own.kind][name]} {self.type(own)} {texts}"), dtype)

    def constant(self, number: float, dtype: DType) -> Item:
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else str(number)
        return Item(f"splat ({_scalar_type(dtype)} {text})", dtype)

    def convert(self, item: Item, dtype: DType) -> Item:
        if dtype.kind == "c":  # the real part is the lower half, and the zeros above it are the imaginary one
            part, bits = self.cast(item, real_dtype(dtype)), np.dtype(f"u{dtype.itemsize // 2}")
            item = Item(self._function.value(f"bitcast {self.type(part.dtype)} {part.text} to {self.type(bits)}"), bits)
        source = item.dtype
        if source.kind == "f":
            how = "fpext" if dtype.itemsize > source.itemsize else "fptrunc"
        elif dtype.kind == "f":
            how = "sitofp" if source.kind == "i" else "uitofp"
        elif source == bool_ or dtype.itemsize > source.itemsize:
            how = "sext" if source.kind == "i" else "zext"
        else:
            how = "trunc" if dtype.itemsize < source.itemsize else "bitcast"
        return Item(self._function.value(f"{how} {self.type(source)} {item.text} to {self.type(dtype)}"), dtype)

    def splat(self, scalar: str, dtype: DType) -> Item:
        type, value = self.type(dtype), self._function.value
        first = value(f"insertelement {type} poison, {_scalar_type(dtype)} {scalar}, i64 0")
        return Item(value(f"shufflevector {type} {first}, {type} poison, <{self._lanes} x i32> zeroinitializer"), dtype)

    def broadcast(self, pointer: str, dtype: DType) -> Item:
        scalar = self._function.value(f"load {_scalar_type(_stored(dtype))}, ptr {pointer}, align 1")
        return self.cast(self.splat(scalar, _stored(dtype)), dtype)

    def _addresses(self, pointer: str, distances: str | None) -> tuple[str, tuple[str, str]]:
        """The part of an intrinsic's name that says how it addresses memory, and its operand for that."""
        if distances is None:
            return "p0", ("ptr", pointer)
        pointers = self._function.value(f"getelementptr i8, ptr {pointer}, {self.type(int64)} {distances}")
        return f"v{self._lanes}p0", (f"<{self._lanes} x ptr>", pointers)

    def load(self, pointer: str, distances: str | None, dtype: DType) -> Item:
        """Adjacent items or, with `distances`, those that lie so many bytes from the pointer."""
        if dtype == complex128 and distances is None:
            return self._joined(self._of_halves().load(pointer, None, int64))
        type, (space, address) = self.type(_stored(dtype)), self._addresses(pointer, distances)
        if distances is None and not self.mask:
            text = self._function.value(f"load {type}, ptr {pointer}, align 1")
        else:
            name = f"masked.{'gather' if distances else 'load'}.{self._suffix(dtype)}.{space}"
            text = self._function.intrinsic(name, type, address, *self._masking(dtype), (type, "zeroinitializer"))
        return self.cast(Item(text, _stored(dtype)), dtype)

    def store(self, pointer: str, distances: str | None, item: Item) -> None:
        if item.dtype == complex128 and distances is None:
            self._of_halves().store(pointer, None, self._halved(item))
            return
        text, dtype = self.cast(item, _stored(item.dtype))
        if distances is None and not self.mask:
            self._function.lines.append(f"store {self.type(dtype)} {text}, ptr {pointer}, align 1")
        else:
            space, address = self._addresses(pointer, distances)
            name = f"masked.{'scatter' if distances else 'store'}.{self._suffix(dtype)}.{space}"
            self._function.intrinsic(name, "void", (self.type(dtype), text), address, *self._masking(dtype))

    def _masking(self, dtype: DType) -> list[tuple[str, str]]:
        return [("i32", str(dtype.alignment)), (self.type(bool_), self.mask or "splat (i1 true)")]

    # No processor has vectors of 128-bit items, so a `complex128` is handled as two halves where it can be.

    def _of_halves(self) -> "_Vectors":
        writer = _Vectors(self._function, 2 * self._lanes)
        writer.mask = self.mask and self._doubled(self.mask)
        return writer

    def _doubled(self, mask: str) -> str:
        type, lanes = self.type(bool_), ", ".join(f"i32 {lane // 2}" for lane in range(2 * self._lanes))
        return self._function.value(f"shufflevector {type} {mask}, {type} poison, <{2 * self._lanes} x i32> <{lanes}>")

    def _halved(self, x: Item) -> Item:
        return Item(self._function.value(f"bitcast {self.type(x.dtype)} {x.text} to <{2 * self._lanes} x i64>"), int64)

    def _joined(self, x: Item) -> Item:
        text = self._function.value(f"bitcast <{2 * self._lanes} x i64> {x.text} to {self.type(complex128)}")
        return Item(text, complex128)


class _Loop:
    def __init__(self, structure: Structure, vector_bytes: int) -> None:
        self._structure, self._slots, self._vector_bytes = structure, structure.slots, vector_bytes
        self.function = f = _Function()
        stages = stages_of(structure)
        self._strides: dict[int, list[str]] = {}  # of each array slot
        self._pointers: dict[int, str] = {}  # to the tile's first item in each slot that has memory
        self._table = (f.word("%table", position) for position in itertools.count())
        self._frame = [f.value(f"alloca [{count} x i64]") for count in (4, 1, 4)]  # a call's pointers, size and strides
        tile, sizes = next(self._table), [next(self._table) for _ in range(structure.rank)]
        bases = self._locate(structure.scratch(stages))
        calls = [list(itertools.islice(self._table, 0 if structure.has_formula(first) else 3)) for first, *_ in stages]
        with f.repeated("%column", "%columns", tile) as column:
            left = f.value(f"sub i64 %columns, {column}")
            count = f.intrinsic("smin.i64", "i64", ("i64", left), ("i64", tile))
            with f.repeated("%row", "%rows", 1) as row:
                self._aim(bases, [*self._unravel(row, sizes[:-1]), column])
                if (reduced := structure.reduced) is not None and self._slots[reduced].kind == TEMPORARY:
                    item = f.value(f"add i64 {f.value(f'mul i64 {row}, {sizes[-1]}')}, {column}")
                    distance = f.value(f"mul i64 {item}, {self._slots[reduced].dtype.itemsize}")
                    self._pointers[reduced] = f.moved("%sink", distance)
                for stage, call in zip(stages, calls, strict=True):
                    self._call(stage[0], count, *call) if call else self._write_out(stage, count)

    def _locate(self, scratch: dict[int, int]) -> dict[int, str]:
        """Points at the temporaries and numbers, and gives the address of each array slot's first item."""
        f, bases, data = self.function, {}, {}
        spacing, position = TILE_BYTES + _PADDING, 0
        stack = f.value(f"alloca [{spacing * (1 + max(scratch.values(), default=-1))} x i8], align 64")
        self._pointers |= {slot: f.moved(stack, spacing * number) for slot, number in scratch.items()}
        for number, slot in enumerate(self._slots):
            if slot.kind == NUMBER:
                self._pointers[number] = f.moved("%numbers", 8 * position)
                position += -(-slot.dtype.itemsize // 8)
            elif slot.kind == ARRAY:
                if slot.position not in data:
                    data[slot.position] = f.word(f.word("%arrays", slot.position, "ptr"), DATA_OFFSET // 8, "ptr")
                offset = 0 if slot.offset is None else f.word("%offsets", slot.offset)
                bases[number] = f.moved(f.moved(data[slot.position], offset), next(self._table))
                self._strides[number] = [next(self._table) for _ in range(self._structure.rank)]
        return bases

    def _unravel(self, row: str, sizes: Sequence[str]) -> list[str]:
        indices = []
        for size in sizes[:0:-1]:
            indices.append(self.function.value(f"urem i64 {row}, {size}"))
            row = self.function.value(f"udiv i64 {row}, {size}")
        return [row, *indices[::-1]] if sizes else []

    def _aim(self, bases: dict[int, str], indices: list[str]) -> None:
        f = self.function
        for slot, pointer in bases.items():
            for index, stride in reversed(list(zip(indices, self._strides[slot], strict=True))):
                pointer = f.moved(pointer, f.value(f"mul i64 {index}, {stride}"))
            self._pointers[slot] = pointer

    def _stride(self, slot: int) -> str:
        _, dtype, _, _, step = self._slots[slot]
        return self._strides[slot][-1] if step is None else str(step * dtype.itemsize)

    def _call(self, operation: Operation, count: str, function: str, context: str, data: str) -> None:
        f, (pointers, size, strides) = self.function, self._frame
        for position, slot in enumerate((*operation.operands, operation.result)):
            f.lines.append(f"store ptr {self._pointers[slot]}, ptr {f.moved(pointers, 8 * position)}")
            f.lines.append(f"store i64 {self._stride(slot)}, ptr {f.moved(strides, 8 * position)}")
        f.lines.append(f"store i64 {count}, ptr {size}")
        callee = f.value(f"inttoptr i64 {function} to ptr")
        f.value(f"call i32 {callee}(i64 {context}, ptr {pointers}, ptr {size}, ptr {strides}, i64 {data})")
        f.lines[-1] += f" ; numpy.{operation.function}"

    def _write_out(self, stage: list[Operation], count: str) -> None:
        """Whole vectors, and then the rest under a mask."""
        f = self.function
        widest = max(self._slots[slot].dtype.itemsize for each in stage for slot in (*each.operands, each.result))
        lanes = min(self._vector_bytes // widest, 32)
        whole = f.value(f"and i64 {count}, {-lanes * _UNROLL}")
        self._pass(stage, _Vectors(f, lanes * _UNROLL), "0", whole, lanes * _UNROLL, masked=False)
        self._pass(stage, _Vectors(f, lanes), whole, count, lanes, masked=True)

    def _pass(self, stage: list[Operation], writer: _Vectors, start: str, stop: str, lanes: int, masked: bool) -> None:
        f, slots, lane_numbers = self.function, self._slots, Item(writer.lane_numbers, int64)

        def place(slot: int) -> tuple[str, str | None]:
            stride, distances = self._stride(slot), None
            if slots[slot].step is None:
                distances = writer.apply("multiply", [writer.splat(stride, int64), lane_numbers]).text
            return f.moved(self._pointers[slot], f.value(f"mul i64 {index}, {stride}")), distances

        with f.repeated(start, stop, lanes) as index:
            if masked:
                left = writer.splat(f.value(f"sub i64 {stop}, {index}"), int64)
                writer.mask = writer.apply("less", [lane_numbers, left]).text
            items: dict[int, Item] = {}
            for function, operands, result in stage:
                for slot in operands:
                    if slot not in items and slots[slot].step == 0:
                        items[slot] = writer.broadcast(self._pointers[slot], slots[slot].dtype)
                    elif slot not in items:
                        items[slot] = writer.load(*place(slot), slots[slot].dtype)
                given = [items[slot] for slot in operands]
                items[result] = writer.cast(
                    given[0] if function == "copy" else writer.apply(function, given), slots[result].dtype
                )
                if result in self._pointers:
                    writer.store(*place(result), items[result])
            for slot in () if masked else items:
                if slots[slot].kind == ARRAY and slots[slot].step == 1:
                    f.prefetch(place(slot)[0], lanes * slots[slot].dtype.itemsize)


def tile_width(structure: Structure) -> int | None:
    """The most items that a tile may have, if its temporaries limit it."""
    sizes = [structure.slots[slot].dtype.itemsize for slot in structure.scratch(stages_of(structure))]
    return TILE_BYTES // max(sizes) if sizes else None


def llvm_source(structure: Structure, vector_bytes: int = 32) -> str:
    function = _Loop(structure, vector_bytes).function
    parameters = "".join(f"ptr noalias %{name}, " for name in ("arrays", "offsets", "numbers", "table"))
    parameters += "i64 %row, i64 %rows, i64 %column, i64 %columns, ptr %sink"
    body = [line if line.endswith(":") else f"  {line}" for line in ("entry:", *function.lines, "ret void")]
    return "\n".join([f"define void @{NAME}({parameters}) nounwind {{", *body, "}", *function.declarations, ""])
