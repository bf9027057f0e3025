"""Runs a layout's kernels and exchanges on a parallel device, as ordinary ops and moves."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from eagre.devices.kernels.collectives import KERNELS
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op, declared, declared_count
from eagre.engine.base.sites import current_site
from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.core import eager
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor
from eagre.engine.runtime.context import context
from eagre.engine.runtime.value import kind_of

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


class HostTransport:
    """Data goes from device to device through host memory."""

    def __init__(self, group: Group, purpose: str) -> None:
        self.size = len(group.members)
        self._group, self._purpose = group, purpose

    def spec(self, x: Tensor) -> Spec:
        return x._spec

    def run(self, kernel: str, *operands: Tensor | int, specs: tuple[Spec, ...], **attrs: Any) -> list[Tensor]:
        return apply(OPS[kernel], *operands, specs=specs, device=self._group.device, **attrs)

    def shift(self, x: Tensor, distance: int, nbytes: int) -> Tensor:
        return self.collect(x, _shifted(self.size, distance), x._spec, nbytes=nbytes)

    def collect(
        self, x: Tensor, ranks: tuple[int | None, ...], spec: Spec, *, own: Tensor | None = None, nbytes: int = 0
    ) -> Tensor:
        """Gives each component that of `x` with some rank or, for `None`, its own of another tensor."""
        value = x._value
        kind = kind_of(value.runtime, spec, self._group, True, False, False)
        nbytes, kept = nbytes or spec.nbytes, None if own is None else own._value
        return Tensor._around(eager.move(value, kind, self._purpose, current_site(), nbytes, ranks, kept))


@lru_cache(maxsize=1024)
def _shifted(size: int, distance: int) -> tuple[int, ...]:
    return tuple((rank - distance) % size for rank in range(size))
