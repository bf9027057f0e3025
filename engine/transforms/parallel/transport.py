"""Runs a layout's kernels and exchanges on a parallel device, as ordinary ops and moves."""

from collections.abc import Sequence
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


def routed(
    queue: DeviceQueue, spec: Spec, sources: Sequence[tuple[DeviceQueue, Tensor]], purpose: str, nbytes: int = 0
) -> Tensor:
    """A tensor whose value on each of the queue's members is what some device holds of some tensor."""
    owner = context()
    kind = kind_of(owner._runtime, spec, queue, True, False, False)
    ids = [(origin, x._value.id) for origin, x in sources]
    return Tensor._around(eager.route(owner, kind, ids, purpose, current_site(), nbytes or spec.nbytes))


class RayTransport:
    """Data goes from device to device through Ray's object store, and so through host memory."""

    def __init__(self, group: Group, purpose: str) -> None:
        self.size = len(group.members)
        self._group, self._purpose = group, purpose

    def spec(self, x: Tensor) -> Spec:
        return x._spec

    def run(self, kernel: str, *operands: Tensor | int, specs: tuple[Spec, ...], **attrs: Any) -> list[Tensor]:
        return apply(OPS[kernel], *operands, specs=specs, device=self._group.device, **attrs)

    def shift(self, x: Tensor, distance: int, nbytes: int) -> Tensor:
        return self.collect([((rank - distance) % self.size, x) for rank in range(self.size)], x._spec, nbytes)

    def collect(self, sources: Sequence[tuple[int, Tensor]], spec: Spec, nbytes: int = 0) -> Tensor:
        """Gives each component the component of some rank of some tensor."""
        group = self._group
        origins = [(group.members[rank], x) for rank, x in sources]
        return routed(group, spec, origins, self._purpose, nbytes)
