"""Folds the ops behind a value into one row for each op, line and device, however often a loop repeats them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from eagre.devices.protocol.failures import Failure, Site
from eagre.devices.protocol.instructions import OUTPUT, Record, Step
from eagre.devices.protocol.programs import CALL, Program
from eagre.devices.protocol.specs import Spec
from eagre.engine.client.queues import DeviceQueue
from eagre.engine.core.provenance import public_name
from eagre.engine.runtime.value import Value
from eagre.engine.tools.debugging.ancestry import Finder, LoggedStep, Walk, logged, steps_of


class Row(NamedTuple):
    """All the runs of one op from one line on one device."""

    number: int | None  # None inside a traced function, where a row follows that of the call
    op: str
    runs: int  # inside a function: how often the op stands in it
    inputs: tuple[int, ...]  # the numbers of rows; one that is not lower closes a loop
    results: tuple[Spec, ...]  # of the latest run
    device: str
    reasons: tuple[str, ...]
    site: Site
    dropped: bool = False  # the history of an input is gone
    failure: Literal["cause", "passed on"] | None = None
    is_last: bool = False  # it made the tensor itself
    ran_on: tuple[str, ...] = ()  # its device or, of a parallel one, the components that matter


Row.__module__, Row.__qualname__ = "eagre", "_Row"  # its name in pickles; see `eagre._pickles`


@dataclass(eq=False)
class _Tally:
    bit: int  # a set of tallies is the sum of their bits
    step: Step  # of the latest run
    queue: DeviceQueue
    first: float = math.inf  # the id of the earliest run
    readers: int = 0
    runs: Counter[DeviceQueue] = field(default_factory=Counter)  # each component of a parallel device has its own
    reasons: dict[str, None] = field(default_factory=dict)


class _Folding:
    """Takes ops latest first, and passes down to each input which tallies read it."""

    def __init__(self, failure: Failure | None) -> None:
        self._failure = failure
        self._by_line: dict[tuple[str, Site, str], _Tally] = {}
        self._by_step: dict[LoggedStep, _Tally] = {}
        self._readers: defaultdict[DeviceQueue, dict[int, int]] = defaultdict(dict)
        self._downstream: defaultdict[DeviceQueue, dict[int, int]] = defaultdict(dict)  # kept only to trace a failure
        self._cause: _Tally | None = None
        self._failed = self._cut_off = 0

    def add(self, logged_step: LoggedStep, record: Record) -> None:
        tally = self._by_step.get(logged_step) or self._tally(logged_step)
        if (id := record[OUTPUT]) < tally.first:
            tally.first = id
        tally.runs[logged_step.queue] += 1
        readers = self._readers[logged_step.queue]
        for output in range(id, id + logged_step.count):
            tally.readers |= readers.pop(output, 0)
        for position, queue in logged_step.inputs:
            readers, source = self._readers[queue], record[position]
            readers[source] = readers.get(source, 0) | tally.bit
        if self._failure is not None and id + logged_step.count > self._failure.id:
            self._trace_failure(logged_step, record, tally, self._failure)

    def add_last(self, logged_step: LoggedStep, record: Record) -> None:
        """An op whose own record is known, but none of those behind it."""
        self.add(logged_step, record)
        self._cut_off |= self._by_step[logged_step].bit if logged_step.inputs else 0

    def add_dropped(self, queue: DeviceQueue, id: int) -> None:
        self._cut_off |= self._readers[queue].get(id, 0)
        if self._failure is not None and self._failure.id <= id and self._cause is None:
            self._failed |= self._downstream[queue].get(id, 0)

    def _tally(self, logged_step: LoggedStep) -> _Tally:
        step = logged_step.step
        fresh = _Tally(1 << len(self._by_line), step, logged_step.queue)
        key = str(step.custom) if step.op == CALL else public_name(step), step.site, step.device
        tally = self._by_step[logged_step] = self._by_line.setdefault(key, fresh)
        tally.reasons[step.reason] = None
        return tally

    def _trace_failure(self, logged_step: LoggedStep, record: Record, tally: _Tally, cause: Failure) -> None:
        id, reached = record[OUTPUT], tally.bit
        for output in range(id, id + logged_step.count):
            reached |= self._downstream[logged_step.queue].pop(output, 0)
        if id <= cause.id and cause.device in (None, logged_step.queue.device):
            self._cause, self._failed = tally, self._failed | reached
        for position, queue in logged_step.inputs:
            downstream, source = self._downstream[queue], record[position]
            downstream[source] = downstream.get(source, 0) | reached

    def rows(self, finder: Finder) -> Iterator[Row]:
        tallies = list(self._by_line.values())
        numbers = {tally: number for number, tally in enumerate(sorted(tallies, key=lambda t: t.first), 1)}
        inputs = defaultdict(list)
        for tally, number in numbers.items():
            readers = tally.readers
            while readers:
                reader = tallies[readers.bit_length() - 1]
                inputs[reader].append(number)
                readers ^= reader.bit
        # A function's ops are listed once, however many lines call it.
        busiest = {t.step.custom: t for t in sorted(numbers, key=lambda t: (t is self._cause, t.runs.total()))}
        for tally, number in numbers.items():
            step, program = tally.step, finder.program(tally.queue, tally.step)
            yield Row(
                number,
                f"{program.name}()" if program else public_name(step),
                max(tally.runs.values()),
                tuple(inputs[tally]),
                step.outputs,
                step.device,
                () if program else tuple(reversed(tally.reasons)),
                step.site,
                bool(tally.bit & self._cut_off),
                "cause" if tally is self._cause else "passed on" if tally.bit & self._failed else None,
                tally is tallies[0],
                tuple(sorted(queue.device for queue in tally.runs)),
            )
            if program is not None and busiest[step.custom] is tally:
                yield from _rows_inside(program, self._failure if tally is self._cause else None)


def fold(value: Value, failure: Failure | None) -> list[Row]:
    """The rows in the order of their first runs."""
    sender = value.runtime.sender
    segments = logged(sender)
    own_failure = failure if failure is not None and failure.client == sender.client else None
    walk = Walk(sender, value.kind.queue, value.id, past_overwrites=failure is not None)
    folding, finder = _Folding(own_failure), Finder(sender, segments)
    for _, logged_step, record in walk.through(segments):
        folding.add(logged_step, record)
    for queue, ids in walk.wanted.items():
        for id in sorted(ids):
            if (last := finder.record(queue, id)) is None:
                folding.add_dropped(queue, id)
            else:
                folding.add_last(walk.logged_step(queue, last), last)
    return list(folding.rows(finder))


def _without_token(program: Program) -> Program:
    """A program may end by making a token, which only keeps effects in order."""
    for step, output, operands in program.instructions[-1:]:
        if step.op == "full" and operands == (True,) and step.outputs[0].shape == () and output == program.outputs[-1]:
            return program._replace(instructions=program.instructions[:-1])
    return program


def _rows_inside(program: Program, failure: Failure | None) -> Iterator[Row]:
    lines: dict[tuple[str, Site], list[Step]] = {}
    for step in steps_of(_without_token(program)):
        lines.setdefault((step.op, step.site), []).append(step)
    for (op, site), steps in lines.items():
        last, failed = steps[-1], failure is not None and (failure.op, failure.site) == (op, site)
        row = Row(None, op, len(steps), (), last.outputs, last.device, (last.reason,), site)
        yield row._replace(failure="cause") if failed else row
