"""The vocabulary of the op table: rows, their calls, and seeded random arguments."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

BOOLS = ("bool",)
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float32", "float64")
COMPLEXES = ("complex64", "complex128")
INEXACTS = FLOATS + COMPLEXES
REALS = BOOLS + INTEGERS + FLOATS
SIGNED_NUMBERS = INTEGERS[:4] + INEXACTS
NUMBERS = INTEGERS + INEXACTS
NON_STRINGS = BOOLS + NUMBERS
EVERYTHING = (*NON_STRINGS, "T")

LARGE = (150, 120)  # in four-byte items, above the size from which devices pool and overwrite buffers
SHAPES = ((), (0,), (1,), (7,), (3, 4), (2, 0, 3), (1, 5), (2, 3, 4), (2, 1, 3, 2))


class Call:
    """Arguments. Each NumPy array among them, also in a list or a tuple, becomes a tensor."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def map(self, change):
        """The same call with `change` applied to each array."""

        def visit(item):
            if isinstance(item, list | tuple):
                return type(item)(map(visit, item))
            return change(item) if isinstance(item, np.ndarray) else item

        return type(self)(*visit(self.args), **{name: visit(value) for name, value in self.kwargs.items()})

    def arrays(self):
        found = []
        self.map(found.append)
        return found

    def into(self, function):
        return function(*self.args, **self.kwargs)

    def __repr__(self):
        shown = self.map(lambda x: f"{x.dtype}{list(x.shape)}")
        return f"({', '.join([*map(repr, shown.args), *(f'{k}={v!r}' for k, v in shown.kwargs.items())])})"


class Bad(Call):
    """Arguments with which the op must fail, when its result is read."""


class Draw:
    """Random arguments, the same on every run."""

    def __init__(self, seed: str):
        self.rng = np.random.default_rng(zlib.crc32(seed.encode()))

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def flag(self):
        return self.choice(False, True)

    def integer(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def array(self, shape, dtype="float32", *, special=False):
        """Small values, with repeats among integers. `special` adds NaN, infinities and zeros to real floats."""
        dtype = np.dtype(dtype)
        if dtype.kind in "fc":
            values = self.rng.normal(0, 2, shape) + (1j * self.rng.normal(0, 2, shape) if dtype.kind == "c" else 0)
            if special and dtype.kind == "f":
                odd = self.rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0], shape)
                values = np.where(self.rng.random(shape) < 0.25, odd, values)
        else:
            values = self.rng.integers(*{"b": (0, 2), "i": (-6, 7)}.get(dtype.kind, (0, 7)), shape)
        return np.asarray(values).astype(dtype)

    def arrays(self, dtypes, *, least_rank=0, empty=True, special=False):
        """Arrays that include every dtype and every kind of shape, and a large one."""
        shapes = [shape for shape in SHAPES if len(shape) >= least_rank and (empty or 0 not in shape)]
        start = self.integer(0, len(shapes))
        for count in range(max(len(dtypes), len(shapes))):
            yield self.array(shapes[(start + count) % len(shapes)], dtypes[count % len(dtypes)], special=special)
        usual = "float32" if "float32" in dtypes else "int32" if "int32" in dtypes else dtypes[0]
        yield self.array((4, 5), usual, special=special)
        yield self.array(LARGE, usual, special=special)

    def partner(self, shape, dtypes, **options):
        """An array that broadcasts to `shape`."""
        tail = shape[self.choice(0, 0, self.integer(0, len(shape))) :]
        return self.array(tuple(self.choice(size, size, 1) for size in tail), self.choice(*dtypes), **options)

    def indices(self, shape, size):
        """Indices into an axis of this size, from both ends."""
        return np.asarray(self.rng.integers(-size, size, shape)).astype(self.choice("int32", "int64"))

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def distinct_axes(self, rank, count):
        return tuple(int(axis) - self.choice(0, rank) for axis in self.rng.permutation(rank)[:count])

    def axes(self, rank):
        """`None`, one axis or several."""
        several = self.distinct_axes(rank, self.integer(0, rank))
        return self.choice(None, several, self.axis(rank)) if rank else self.choice(None, ())


@dataclass(frozen=True)
class Row:
    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]  # the same function of NumPy arrays
    draw_calls: Callable[[Draw], Iterable[Call]]
    op: str  # which every good call issues, itself or on the way
    exact: bool = False  # its floats need no tolerance
    static: bool = True  # its output sizes follow from its input sizes
    halves: str | None = "kept"  # half precision is "kept", "widened", or has no reference
    invariants: Callable[..., Any] | None = None  # what to compare, if the outputs are not unique
    tolerance: float | None = None

    @cached_property
    def calls(self) -> list[Call]:
        return list(self.draw_calls(Draw(self.name)))
