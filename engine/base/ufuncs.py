"""The ops that are one ufunc each, and their shared rule."""

from functools import partial

from eagre.devices.kernels.elementwise import UFUNCS, ufunc_result
from eagre.devices.protocol.specs import Spec
from eagre.engine.base.op import Op
from eagre.engine.base.rules import broadcast


def _rule(name: str, *inputs: Spec, precision: int) -> Spec:
    dtype, _ = ufunc_result(name, tuple(x.dtype for x in inputs), precision)
    return Spec(dtype, broadcast(*(x.shape for x in inputs)))


OPS = {name: Op(name, partial(_rule, name), scalars="weak", needs_precision=True) for name in UFUNCS}
