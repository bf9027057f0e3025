"""Where a tensor came from."""

from eagre.devices.protocol.instructions import OPERANDS, RECEIVE, STEP, Record, Role, Step
from eagre.engine.runtime.runtime import Runtime


class Provenance:
    """The op that made a tensor: `op`, `device`, `placement_reason`, `filename`, `lineno`, `function`.

    `inputs` leads on to earlier ops, as far back as the bounded log reaches. Beyond that stands a record
    whose `dropped` is true and whose other fields are `None`.
    """

    def __init__(self, runtime: Runtime, record: Record | None, step: Step | None = None) -> None:
        """An op inside a traced function has only a step."""
        self._runtime, self._record = runtime, record
        self._step = step = Step.decode(record[STEP]) if record else step
        self.dropped = step is None
        self.op = None if step is None else public_name(step)
        self.device = None if step is None else step.device
        self.placement_reason = None if step is None else step.reason
        self.filename = None if step is None else step.site.filename
        self.lineno = None if step is None else step.site.lineno
        self.function = None if step is None else step.site.function

    @property
    def inputs(self) -> tuple["Provenance", ...]:
        """The records of the op's tensor inputs."""
        if self._record is None or self._step is None:
            return ()
        pairs = zip(self._step.roles, self._record[OPERANDS:], strict=True)
        ids = [operand for role, operand in pairs if role is not Role.IMMEDIATE]
        records = self._runtime.sender.run(lambda: [self._find(id) for id in ids])
        return tuple(Provenance(self._runtime, record) for record in records)

    def _find(self, id: int) -> Record | None:
        sender = self._runtime.sender
        if id in sender.live:
            return sender.live[id].full_record
        sender.flush()
        return sender.history.find(id)

    def __repr__(self) -> str:
        if self.dropped:
            return "<provenance: this history was dropped>"
        return f'<{self.op} on {self.device}, "{self.filename}", line {self.lineno}, in {self.function}>'


def public_name(step: Step) -> str:
    if step.op != RECEIVE:
        return step.op
    return "copy" if step.roles[0] is Role.REMOTE else step.attrs.get("made_by", step.attrs["origin"])
