"""Passes a traced call's token through parallel devices. A token is a value that fails once any effect has failed."""

from typing import Any

from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.core.dispatch import apply
from eagre.engine.core.placing import group_named
from eagre.engine.core.tensor import Tensor
from eagre.engine.transforms.functions.graph import Node, issue
from eagre.engine.transforms.parallel import ops
from eagre.engine.transforms.parallel.transport import OPS


def _after(x: Tensor, *earlier: Tensor, device: str) -> Tensor:
    return apply(OPS["after"], x, *earlier, specs=(x._spec,), device=device)[0]


def token_on(queue: DeviceQueue, token: Tensor) -> Tensor:
    """The token on another device. It leaves a parallel device failed if any component is."""
    origin = token._value.kind.queue
    if type(origin) is Group and origin is not queue:
        parts = [ops.component(origin, token, rank) for rank in range(len(origin.members))]
        token = _after(*parts, device=queue.members[0].device)
    return ops.placed_on(queue.device, token)


def exchange(node: Node, operands: list[Any], token: Tensor, *, has_effects: bool) -> tuple[list[Tensor], Tensor]:
    """Issues an op that moves data. After a collective, a token that had failed anywhere has failed everywhere."""
    if node.op in (ops.PACK, ops.UNPACK):
        return issue(node, operands), token
    group = group_named(token._value.runtime, node.attrs["device"], node.op.name)
    token = token_on(group, token)
    if node.op in (ops.BROADCAST, ops.PERMUTE):  # their data does not reach every component from every other
        return issue(node, operands), ops.all_reduce(group, [token], "min")[0] if has_effects else token
    outputs = issue(node, [_after(operands[0], token, device=group.device), *operands[1:]])
    return outputs, _after(token, outputs[0], device=group.device)
