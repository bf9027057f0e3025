"""Plans each distinct op of a graph once: a loop that was traced repeats a few ops many times."""

from collections.abc import Sequence
from typing import Any

from eagre.devices.protocol.failures import Site
from eagre.devices.protocol.names import DeviceName
from eagre.engine.base.op import Op
from eagre.engine.core.planning import Plan, look_up, make_plan
from eagre.engine.runtime.runtime import Runtime
from eagre.engine.runtime.scope import Scope
from eagre.engine.runtime.value import Kind


class Plans:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._plans: dict[Any, Plan] = {}

    def queues(self) -> frozenset[object]:
        return frozenset(plan.queue for plan in self._plans.values())

    def of(
        self, op: Op, kinds: Sequence[Kind | type], attrs: dict[str, Any], device: DeviceName | None, site: Site
    ) -> Plan:
        # The kinds of traced values are not interned.
        traits = [(k.spec, k.traits) if type(k) is Kind else k for k in kinds]
        key = op, self._runtime.generation, device, site, *traits, *attrs.items()
        if (plan := look_up(self._plans, op, key)) is None:
            plan = self._plans[key] = make_plan(self._runtime, op, kinds, attrs, Scope(device), site)
        return plan
