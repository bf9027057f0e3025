"""Plans a layout's kernels and exchanges as ordinary ops and moves, once for each line and kind of input."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from eagre.devices.kernels.collectives import KERNELS
from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.instructions import Record
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op, declared, declared_count
from eagre.engine.base.sites import current_site
from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.core import eager
from eagre.engine.core.moves import Move, Ranks
from eagre.engine.core.planning import keep_plan, make_plan
from eagre.engine.core.tensor import Tensor
from eagre.engine.runtime.context import context
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.runtime.scope import Scope
from eagre.engine.runtime.value import Kind, Value, kind_of, new_value

OPS = {
    name.removeprefix("collective "): Op(
        name, declared, scalars="immediate", count=declared_count, any_rank=True, policy_applied=True, universal=True
    )
    for name in KERNELS
}


def renamed(queue: DeviceQueue, spec: Spec, sources: Sequence[Tensor], purpose: str) -> Tensor:
    """A tensor whose value on each of the queue's members is what that device holds of one of the sources."""
    owner = context()
    kind = kind_of(owner._runtime, spec, queue, True, False, False)
    return Tensor._around(eager.rename(owner, kind, [x._value for x in sources], purpose, current_site()))


class Slot(NamedTuple):
    """A value in a schedule. The inputs are numbered first, and then the ops' outputs."""

    number: int
    kind: Kind


class _Op(NamedTuple):
    code: bytes
    output: int  # the first
    operands: Sequence[Slot | int]
    move: Move | None = None
    own: int = 0  # of a move


class Schedule:
    """The ops of one collective. While it is planned, it is the layout's `Transport`; data goes through host memory."""

    def __init__(self, runtime: Runtime, group: Group, purpose: str, site: Site, inputs: int) -> None:
        self.size, self.queue = len(group.members), group
        self._runtime, self._purpose, self._site, self._inputs = runtime, purpose, site, inputs
        self._ops: list[_Op] = []
        self._makers: list[int] = []  # for each output of an op, which op that is
        self.outputs: Sequence[Slot] = ()

    def spec(self, x: Slot) -> Spec:
        return x.kind.spec

    def run(self, kernel: str, *operands: Slot | int, specs: tuple[Spec, ...], **attrs: Any) -> list[Slot]:
        kinds = [x.kind if isinstance(x, Slot) else type(x) for x in operands]
        attrs |= {"specs": specs, "device": self.queue.device}
        plan = make_plan(self._runtime, OPS[kernel], kinds, attrs, Scope(), self._site)
        return self._add(plan.kinds, plan.step.encode(), operands)

    def shift(self, x: Slot, distance: int, nbytes: int) -> Slot:
        ranks = tuple((rank - distance) % self.size for rank in range(self.size))
        return self.collect(x, ranks, x.kind.spec, own=x, nbytes=nbytes)

    def collect(self, x: Slot, ranks: Ranks, spec: Spec, *, own: Slot, nbytes: int = 0) -> Slot:
        """Gives each component that of `x` with some rank or, for `None`, its own of another value."""
        kind = kind_of(self._runtime, spec, self.queue, True, False, False)
        move = Move(self._runtime, x.kind, kind, self._purpose, self._site, nbytes=nbytes or spec.nbytes, ranks=ranks)
        return self._add([kind], move.code, (x, 0), move, own.number)[0]

    def _add(self, kinds: Sequence[Kind], code: bytes, operands: Sequence[Slot | int], *move: Any) -> list[Slot]:
        first = self._inputs + len(self._makers)
        self._makers += [len(self._ops)] * len(kinds)
        self._ops.append(_Op(code, first, operands, *move))
        return [Slot(number, kind) for number, kind in enumerate(kinds, first)]

    def issue(self, inputs: Sequence[Value]) -> list[Tensor]:
        """Commits all the ops with one append. Only the results become values; the rest are freed at once."""
        runtime, index = self._runtime, self.queue.index
        sender, ids = runtime.sender, [value.id for value in inputs]
        if len(sender.log) > sender.log_limit:
            sender.wake_or_wait(self.queue)
        ids += itertools.islice(sender.ids, len(self._makers))  # in one call, so that the ids are consecutive
        records = [
            (index, op.code, ids[op.output], *[ids[x.number] if isinstance(x, Slot) else x for x in op.operands])
            for op in self._ops
        ]
        results = []
        for number, kind in self.outputs:
            record = records[self._makers[number - self._inputs]]
            results.append(Tensor._around(new_value(inputs[0].context, runtime, kind, (*record[:2], ids[number]))))
            sender.live[ids[number]].shared = record
        sender.log.append(partial(self._deliver, records, ids))
        sender.log_limit -= len(records) + len(self._makers)
        return results

    def _deliver(self, records: list[Record], ids: list[int]) -> None:
        queue = self._runtime.sender.queues[self.queue.index]
        for op, record in zip(self._ops, records, strict=True):
            if op.move is None:
                queue.append(record)
            else:
                op.move.deliver(record, ids[op.own])
        for id in set(ids[self._inputs :]).difference([ids[slot.number] for slot in self.outputs]):
            queue.append(id)


def scheduled(
    lay_out: Callable[..., list[Slot]], group: Group, purpose: str, inputs: Sequence[Tensor], attrs: dict[str, Any]
) -> list[Tensor]:
    """Issues a collective. `lay_out` takes a `Schedule`, the inputs' slots and the attributes."""
    values, site = [x._value for x in inputs], current_site()
    runtime, kinds = values[0].runtime, [value.kind for value in values]
    plans, key = runtime.plans, (lay_out, site, *kinds, *attrs.items())
    if (schedule := plans.get(key)) is None:
        schedule = Schedule(runtime, group, purpose, site, len(values))
        schedule.outputs = lay_out(schedule, *itertools.starmap(Slot, enumerate(kinds)), **attrs)
        keep_plan(plans, key, schedule)
    return schedule.issue(values)
