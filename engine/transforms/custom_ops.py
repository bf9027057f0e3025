"""Ops that users define with NumPy functions."""

import functools
import operator
from collections.abc import Callable
from typing import Any, overload

from eagre.devices.protocol import pickling
from eagre.devices.protocol.names import DEVICE_TYPES
from eagre.devices.protocol.specs import UNKNOWN, Spec
from eagre.engine.base.op import Op, custom_ops
from eagre.engine.base.options import check_count
from eagre.engine.base.shapes import TensorShape, TensorSpec
from eagre.engine.core.dispatch import apply
from eagre.engine.core.tensor import Tensor, TensorLike
from eagre.engine.core.tensor_base import DeviceArray
from eagre.engine.ops import arguments, creation
from eagre.engine.transforms.gradients.custom import custom_rule
from eagre.engine.transforms.gradients.registry import rules

Function = Callable[..., Any]


class CustomOp:
    """Call it with tensors as positional arguments and attributes as keywords."""

    def __init__(self, kernel: Function, infer: Function | None, outputs: int | None, pure: bool) -> None:
        if outputs is not None:
            check_count("outputs", outputs, 1, 4096)
        functools.update_wrapper(self, kernel, updated=())
        self._name: str = getattr(kernel, "__name__", type(kernel).__name__)
        self._pure = pure
        self._infer, self._outputs = infer, outputs
        self._kernels: dict[str, Function] = {}
        self._gradient: Function | None = None
        self.register_kernel("CPU", kernel)

    def register_kernel(self, device_type: str, kernel: Function) -> None:
        """Gives the op a kernel for `"CPU"` or `"GPU"`. A real GPU passes it CuPy arrays."""
        if device_type not in DEVICE_TYPES or not callable(kernel):
            raise ValueError(f"register_kernel takes 'CPU' or 'GPU' and a function, not {device_type!r}, {kernel!r}")
        self._kernels[device_type] = kernel
        self.__dict__.pop("_op", None)
        custom_ops[self._name] = frozenset(self._kernels)

    def register_gradient(self, gradient: Function) -> Function:
        """Gives the op a rule, `gradient(g, *inputs, **attributes)`, written in eagre's ops. It can decorate.

        `g` is the gradient of the output, or a tuple for several. The rule returns a gradient or `None` for each input.
        """
        if not callable(gradient):
            raise TypeError(f"register_gradient takes a function, not {gradient!r}")
        self._gradient = gradient
        if "_op" in self.__dict__:
            self._differentiable(self._op)
        return gradient

    def _differentiable(self, op: Op) -> Op:
        if self._gradient is not None:
            rules[op] = functools.partial(custom_rule, self._gradient)
        return op

    @functools.cached_property
    def _op(self) -> Op:
        """Made at the first call, when all that the kernels refer to exists; their closures are copied then."""
        packed = {where: pickling.pack(kernel, f"the op {self._name}") for where, kernel in self._kernels.items()}
        rule = functools.partial(_rule, self._infer)
        impure = not self._pure
        count = operator.itemgetter("count")
        op = Op(self._name, rule, count=count, needs_precision=True, kernels=packed, effect=impure, impure=impure)
        return self._differentiable(op)

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes the op again, as only that gives it its gradient rule there."""
        return {name: value for name, value in vars(self).items() if name != "_op"}

    def __call__(self, *inputs: TensorLike, **attributes: Any) -> Any:
        import cloudpickle

        if tensors := [name for name, value in attributes.items() if isinstance(value, Tensor | DeviceArray)]:
            raise TypeError(f"{self._name}: keywords are attributes, so pass the tensor {tensors[0]} by position")
        count = self._outputs or self._count_outputs(inputs, attributes)
        outputs = apply(self._op, *inputs, attributes=cloudpickle.dumps(attributes), count=count)
        return outputs[0] if count == 1 else tuple(outputs)

    def _count_outputs(self, inputs: tuple[TensorLike, ...], attributes: dict[str, Any]) -> int:
        """Learns the number of outputs from `infer`, once."""
        if self._infer is None:
            return 1
        tensors = [creation.asarray(x) for x in inputs]
        try:
            specs = [x._spec if x._spec.ranked else Spec(x.dtype, x.shape) for x in tensors]
            self._outputs = len(_inferred(self._infer, specs, attributes, arguments.precision(*tensors)))
        except (ValueError, IndexError):  # the op's rule raises it again, which fails the op
            return 1
        return self._outputs


def _rule(infer: Function | None, *inputs: Spec, attributes: bytes, count: int, precision: int) -> list[Spec]:
    import cloudpickle

    if infer is None:
        return [UNKNOWN] * count
    outputs = _inferred(infer, list(inputs), cloudpickle.loads(attributes), precision)
    if len(outputs) != count:
        raise TypeError(f"infer returned {len(outputs)} specs, but the op has {count} outputs")
    return outputs


def _inferred(infer: Function, inputs: list[Spec], attributes: dict[str, Any], precision: int) -> list[Spec]:
    answer = infer(*(TensorSpec(TensorShape(x.shape), x.dtype) for x in inputs), **attributes)
    specs = answer if isinstance(answer, list | tuple) and not isinstance(answer, TensorSpec) else [answer]
    if not specs or not all(isinstance(spec, TensorSpec) for spec in specs):
        raise TypeError(f"infer must return an eg.TensorSpec(shape, dtype) or a tuple of them, not {answer!r}")
    return [arguments.declared_spec(spec.shape, spec.dtype, precision) for spec in specs]


@overload
def custom_op(kernel: Function, /) -> CustomOp: ...
@overload
def custom_op(
    *, infer: Function | None = None, outputs: int | None = None, pure: bool = True
) -> Callable[[Function], CustomOp]: ...
def custom_op(
    kernel: Function | None = None, /, *, infer: Function | None = None, outputs: int | None = None, pure: bool = True
) -> Any:
    """Makes a NumPy function an op, with the function as its CPU kernel.

    `infer` takes a `TensorSpec` for each input, and the attributes, and returns the spec of each output.
    Without it, specs are known once the op has run, and `outputs` gives their number if it is not one.
    `pure=False` declares that running the op twice is not the same as running it once.
    """
    make = functools.partial(CustomOp, infer=infer, outputs=outputs, pure=pure)
    return make if kernel is None else make(kernel)
