"""Pickling tensors. Into a task one goes as a reference; out of it, and through plain pickle, by value.

Ray pickles on the caller's thread, where another Ray call that pickles would corrupt the first, and unpickles under a
lock that every `ray.get` needs. So packing leaves such calls to the sender, and unpacking waits until first use.
"""

import threading
from typing import Any

import numpy as np

from eagre.actors import whereabouts
from eagre.devices import variants
from eagre.devices.errors import FailedPreconditionError, InvalidArgumentError
from eagre.devices.instructions import OPERANDS, RECEIVE, STEP, Request, Role, Step
from eagre.devices.names import LOCAL_CPU
from eagre.devices.parcels import Parcel
from eagre.devices.specs import Spec, spec_of
from eagre.devices.transfers import DEVICE_TO_HOST
from eagre.engine import eager, reading
from eagre.engine.context import Context, context, current_context
from eagre.engine.guests.contexts import GuestContext, context_for, invitation_to
from eagre.engine.lane import Group, Shipment
from eagre.engine.ops import creation
from eagre.engine.promise import FOREVER
from eagre.engine.provenance import public_name
from eagre.engine.scope import entered
from eagre.engine.tensor import Tensor
from eagre.engine.value import Value, kind_of

_value_slot: Any = vars(Tensor)["_value"]


def pack(tensor: Tensor) -> Any:
    """The state from which `unpack` makes the tensor again."""
    if not whereabouts.is_serializing():
        return tensor.numpy()
    by_value = whereabouts.is_serializing_a_result()  # it must outlive this worker
    if (parcel := vars(tensor).get("_parcel")) is not None and (parcel.ref is None or not by_value):
        return parcel
    value = tensor._value
    value.runtime.sender.check_open()
    kind, step = value.kind, Step.decode(value.record[STEP])
    if type(kind.lane) is Group:
        raise InvalidArgumentError("a parallel tensor cannot be passed through Ray; pass pd.unpack(t) or pd.gather(t)")
    data = ref = None
    if step.op == "constant" and type(constant := value.record[OPERANDS]) is bytes:
        data = np.ndarray(kind.spec.shape, kind.spec.dtype, constant)
    elif by_value:
        (data,) = reading.fetch_as_sent([value], FOREVER)
    else:
        ref = _exported(value)
    spec = kind.spec if data is None or isinstance(data, variants.Encoded) else spec_of(data)
    made_by = Step(public_name(step), {}, (), (), (), step.device, step.reason, step.site)
    lasts = not by_value or isinstance(value.context, GuestContext)  # a worker's own devices end with it
    invitation = invitation_to(value.context) if lasts else None
    return Parcel(invitation, data, ref, spec, made_by, kind.lane.device, kind.deliberate, kind.host_data)


def _exported(value: Value) -> Any:
    """A reference to the value, or to its failure as data. The value keeps it, or Ray would free it too early."""
    if hasattr(value, "upload"):
        return value.upload
    if hasattr(value, "passed"):
        return value.passed
    sender, lane = value.runtime.sender, value.kind.lane
    if not hasattr(value, "exported") or value.exported.is_stale:
        value.exported = sender.run(lambda: sender.send(lane, Request("export", (value.id, DEVICE_TO_HOST))))
    return value.exported.reply.shared_ref()


def unpack(tensor: Tensor, state: Any) -> None:
    if type(state) is not Parcel and not whereabouts.is_deserializing():
        tensor._value = creation.asarray(state)._value
        return
    parcel = state if type(state) is Parcel else Parcel(None, state, spec=spec_of(state))
    home = parcel.invitation and context_for(parcel.invitation)
    vars(tensor).update(_parcel=parcel, _home=home, _fallback=current_context.get())
    tensor.__class__ = Arrival


class Arrival(Tensor):
    """A tensor that has come through Ray, and is on no device yet. Its first use makes it an ordinary one."""

    __slots__ = ()

    _opening = threading.RLock()

    @property
    def _value(self) -> Value:
        if whereabouts.is_deserializing():
            raise FailedPreconditionError(
                "a tensor cannot be used while Ray unpickles it, as that would wait for ever; keep it in "
                "__setstate__, and use it later"
            )
        with Arrival._opening:
            if (parcel := vars(self).get("_parcel")) is not None:
                home, fallback = vars(self)["_home"], vars(self)["_fallback"]
                self._value = _imported(parcel, home or fallback or context(), is_home=home is not None)
        return _value_slot.__get__(self)

    @_value.setter
    def _value(self, value: Value) -> None:
        _value_slot.__set__(self, value)
        for name in ("_parcel", "_home", "_fallback"):
            vars(self).pop(name, None)
        self.__class__ = Tensor  # type: ignore[assignment]

    @property
    def _spec(self) -> Spec:
        parcel = vars(self).get("_parcel")
        return self._value.kind.spec if parcel is None else parcel.spec

    def numpy(self, timeout: float | None = None, *, copy: bool = True) -> np.ndarray[Any, Any]:
        """Data that came by value needs no device."""
        parcel = vars(self).get("_parcel")
        if parcel is None or parcel.data is None:
            return Tensor.numpy(self, timeout, copy=copy)
        array = variants.from_wire(parcel.data).view()
        array.flags.writeable = False
        return reading.owned_copy(array) if copy else array


Arrival.__name__ = "Tensor"  # as displays and errors call it


def _imported(parcel: Parcel, home: Context, *, is_home: bool) -> Value:
    """On the device that it came from, if the context is the same. It keeps the op and line that made it."""
    if parcel.made_by is None or parcel.spec is None:
        with home.as_default(), entered(None, False, None):
            return creation.asarray(parcel.data)._value
    runtime = home._runtime
    runtime.sender.check_open()
    if is_home and parcel.device not in runtime.devices:
        runtime.refresh_devices()
    stays = is_home and parcel.device in runtime.devices
    lane, spec = runtime.lane(parcel.device if stays else str(LOCAL_CPU)), parcel.spec
    kind = kind_of(runtime, spec, lane, stays and parcel.deliberate, parcel.host_data, False)
    attrs = {"made_by": parcel.made_by.op, "origin": "task", "source": "the process or device that passed it"}
    ref = parcel.ref
    if ref is None:
        attrs["origin"], ref = "constant", runtime.sender.run(lambda: runtime.cluster.put(parcel.data))
    step = parcel.made_by._replace(op=RECEIVE, attrs=attrs, roles=(Role.IMMEDIATE,), inputs=(spec,), outputs=(spec,))
    step = step._replace(device=lane.device, on_host=kind.on_host)
    value = eager.receive(home, step.encode(), kind, Shipment(ref, spec.nbytes))
    if parcel.ref is not None:
        value.passed = parcel.ref
    return value
