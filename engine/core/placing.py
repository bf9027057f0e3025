"""Which ops run on a parallel device."""

from collections.abc import Sequence

from eagre.actors.placement import Question
from eagre.devices.protocol.errors import InvalidArgumentError
from eagre.devices.protocol.names import PARALLEL, DeviceName, parse_name
from eagre.engine.base.op import Op
from eagre.engine.client.queues import DeviceQueue, Group
from eagre.engine.runtime.runtime import Runtime

_NAMES_SHOWN = 8


def described(group: DeviceQueue) -> str:
    names = [member.device for member in group.members[:_NAMES_SHOWN]] + ["..."] * (len(group.members) > _NAMES_SHOWN)
    return f"{group.device} (over {', '.join(names)})"


def group_named(runtime: Runtime, name: DeviceName | str, op: str) -> Group:
    if (group := runtime.groups.get(str(name))) is None:
        raise InvalidArgumentError(
            f"cannot be placed: {name} is not a parallel device of this tensor's context, or has been freed", op
        )
    return group


def group_for(
    runtime: Runtime, op: Op, inputs: Sequence[DeviceQueue], pinned: DeviceName | None, scope: DeviceName | None
) -> Group | None:
    """The parallel device that is asked for or holds an input, if any. Such an input wins over an ordinary scope."""
    asked = pinned or scope
    groups = [group_named(runtime, asked, op.name)] if asked is not None and asked.type == PARALLEL else []
    held = [] if op.exchanges else [queue for queue in inputs if type(queue) is Group]
    if held and pinned is not None and not groups:
        raise InvalidArgumentError(
            f"an input is a parallel tensor of {described(held[0])}, but the result must be on {pinned}, "
            "as when it is copied there or assigned to an ordinary variable. "
            "Use parallel.unpack() or parallel.gather() first",
            op.name,
        )
    return only_group(op.name, groups + held)


def only_group(op: str, groups: Sequence[Group]) -> Group | None:
    if other := next((group for group in groups if group is not groups[0]), None):
        raise InvalidArgumentError(
            f"one op cannot use two parallel devices, {described(groups[0])} and {described(other)}. "
            "Unpack a tensor from one, and pack it on the other",
            op,
        )
    return groups[0] if groups else None


def needs_host(runtime: Runtime, group: Group, question: Question) -> bool:
    """Whether GPU components lack the kernel, and so run the CPU's in their own process. Raises if nothing can."""
    question = question._replace(soft=question.soft and "bfloat16" not in question.results)  # no GPU can hold that
    on_host = False
    for member in {member.is_gpu: member for member in group.members}.values():
        name = parse_name(member.device)
        placement = runtime.place(question._replace(scope=name))
        if placement.device is None:
            raise InvalidArgumentError(f"cannot be placed on {described(group)}: {placement.reason}", question.op)
        on_host |= placement.device != name
    return on_host
