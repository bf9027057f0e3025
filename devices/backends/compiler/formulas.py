"""What an op does to one item, as an expression that means the same in Numba's Python and in CUDA C++.

An op or dtype without a formula is left to its own kernel. Formulas are built only from the text here.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from eagre.devices.kernels.elementwise import UFUNCS, operand_dtypes
from eagre.devices.protocol.dtypes import BOOL, INTEGER, DType, bool_, float64, uint64
from eagre.devices.protocol.instructions import Role, Step
from eagre.devices.protocol.programs import Instruction

DTYPES = tuple(np.dtype(name) for name in sorted(BOOL | INTEGER | {"float32", "float64"}))
ELEMENTARY = ("exp", "expm1", "log", "log1p", "tanh")  # each back end has them as `exp_float32` and so on

# {0}, {1} and {2} are the operands, {t} is their type and {bits} its width. The result is cast afterwards.
_EQUALITY = {"equal": "{0} == {1}", "not_equal": "{0} != {1}"}
_BITWISE = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_ORDERED = _EQUALITY | {
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "positive": "{0}",
}
_BOOLEAN = {
    **_EQUALITY,
    **_BITWISE,
    **dict.fromkeys(("logical_and", "multiply", "minimum"), "{0} & {1}"),
    **dict.fromkeys(("logical_or", "add", "maximum"), "{0} | {1}"),
    **dict.fromkeys(("logical_not", "bitwise_invert"), "{0} ^ boolean(1)"),
    "logical_xor": "{0} ^ {1}",
}
# Signed overflow is undefined in both languages. Unsigned arithmetic wraps, and compilers narrow it again.
_UNSIGNED = {
    **_ORDERED,
    **_BITWISE,
    "abs": "{0}",
    "add": "uint64({0}) + uint64({1})",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "select(uint64({1}) < uint64({bits}), uint64({0}) << uint64({1} & {t}(63)), uint64(0))",
    "bitwise_right_shift": "select({1} < {t}({bits}), {t}({0} >> ({1} & {t}({bits} - 1))), {t}(0))",
    "maximum": "select({0} > {1}, {0}, {1})",
    "minimum": "select({0} < {1}, {0}, {1})",
    "multiply": "uint64({0}) * uint64({1})",
    "negative": "uint64(0) - uint64({0})",
    "sign": "{0} > {t}(0)",
    "square": "uint64({0}) * uint64({0})",
    "subtract": "uint64({0}) - uint64({1})",
}
_SIGNED = _UNSIGNED | {
    "abs": "select({0} < {t}(0), uint64(0) - uint64({0}), uint64({0}))",
    "bitwise_right_shift": "{0} >> select(uint64({1}) < uint64({bits}), {1}, {t}({bits} - 1))",
    "sign": "{t}({0} > {t}(0)) - {t}({0} < {t}(0))",
}
_FLOAT = {
    **_ORDERED,
    **{name: name + "_{t}({0})" for name in ELEMENTARY},
    **{name: name + "({0})" for name in ("ceil", "floor", "sqrt", "trunc")},
    "abs": "fabs({0})",
    "add": "{0} + {1}",
    "copysign": "copysign({0}, {1})",
    "divide": "{0} / {1}",
    "isfinite": "fabs({0}) < {t}(INF)",
    "isinf": "fabs({0}) == {t}(INF)",
    "isnan": "{0} != {0}",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "multiply": "{0} * {1}",
    "negative": "-{0}",
    "reciprocal": "{t}(1) / {0}",
    "sigmoid": "{t}(1) / ({t}(1) + exp_{t}(-{0}))",
    "sign": "select({0} > {t}(0), {t}(1), select({0} < {t}(0), {t}(-1), fabs({0})))",
    "signbit": "copysign({t}(1), {0}) < {t}(0)",
    "square": "{0} * {0}",
    "subtract": "{0} - {1}",
}
_BY_KIND = {"b": _BOOLEAN, "u": _UNSIGNED, "i": _SIGNED, "f": _FLOAT}
_POWERS = {2: "{0} * {0}", 3: "{0} * {0} * {0}"}
_FOLDS = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Formula(NamedTuple):
    template: str
    dtypes: tuple[DType, ...]  # to which the operands are cast first

    def write(self, *operands: str) -> str:
        dtype = self.dtypes[-1]
        return self.template.format(*operands, t=type_name(dtype), bits=8 * dtype.itemsize)


class Fold(NamedTuple):
    """A reduction over trailing axes."""

    ufunc: str
    dtype: DType  # of the running total
    start: Any
    axes: int  # how many

    def write(self, total: str, item: str) -> str:
        if self.dtype.kind == "f":  # these may be reordered, which lets the loop be vectorised
            return f"fold_{self.ufunc}({total}, {item})"
        return f"{type_name(self.dtype)}({Formula(_UNSIGNED[self.ufunc], (self.dtype,)).write(total, item)})"


def type_name(dtype: DType) -> str:
    return "boolean" if dtype == bool_ else dtype.name


def cast(item: str, source: DType, target: DType) -> str:
    if source == target:
        return item
    return f"({item} != {type_name(source)}(0))" if target == bool_ else f"{type_name(target)}({item})"


def as_scalar(immediate: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return np.array(immediate, dtype)[()]


def formula_of(instruction: Instruction) -> Formula | None:
    step = instruction.step
    if not _is_plain(step) or (formula := _look_up(instruction)) is None:
        return None
    for role, operand, spec, dtype in zip(step.roles, instruction.operands, step.inputs, formula.dtypes, strict=True):
        if dtype not in DTYPES or not (_casts(spec.dtype, dtype) if role is Role.VALUE else _fits(operand, dtype)):
            return None
    return formula


def fold_of(step: Step) -> Fold | None:
    if step.op not in _FOLDS or not _is_plain(step) or step.roles != (Role.VALUE,):
        return None
    (source,), (result,), axis = step.inputs, step.outputs, step.attrs["axis"]
    if math.prod(source.shape) == math.prod(result.shape) or result.dtype == bool_:
        return None
    axes = range(source.ndim) if axis is None else [at % source.ndim for at in np.atleast_1d(axis)]
    if min(axes) != source.ndim - len(axes) or not _casts(source.dtype, result.dtype):
        return None
    ufunc, is_float = _FOLDS[step.op], result.dtype.kind == "f"
    if ufunc in ("add", "multiply"):
        dtype, start = float64 if is_float else uint64, getattr(np, ufunc).identity
    else:
        dtype = result.dtype
        least, greatest = (-math.inf, math.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        start = least if ufunc == "maximum" else greatest
    return Fold(ufunc, dtype, as_scalar(start, dtype), len(axes))


def _look_up(instruction: Instruction) -> Formula | None:
    step = instruction.step
    result = step.outputs[0].dtype
    if step.op == "where":
        return Formula("select({0}, {1}, {2})", (bool_, result, result))
    if step.op == "astype":
        return Formula("{0}", (result,))
    if step.op == "sigmoid":
        dtypes: tuple[DType, ...] = (result,)
    elif step.op not in UFUNCS:
        return None
    elif step.op.startswith("logical"):
        dtypes = (bool_,) * len(step.inputs)
    else:
        dtypes = operand_dtypes(step.op, tuple(spec.dtype for spec in step.inputs), step.attrs["precision"])
    if step.op == "pow" and result.kind == "f" and step.roles[1] is Role.IMMEDIATE:
        template = _POWERS.get(instruction.operands[1])
    else:
        template = _BY_KIND.get(dtypes[0].kind, {}).get(step.op)
    return Formula(template, dtypes) if template and len(set(dtypes)) == 1 else None


def _is_plain(step: Step) -> bool:
    """Whether this is a built-in op from arrays of known specs to one that has items."""
    if step.custom or step.refusal or step.late or step.on_host or len(step.outputs) != 1:
        return False
    if Role.VALUE not in step.roles or len(step.roles) != len(step.inputs):
        return False
    arrays = [spec for role, spec in zip(step.roles, step.inputs, strict=True) if role is Role.VALUE]
    return all(spec.nbytes and spec.dtype in DTYPES for spec in (*arrays, *step.outputs))


def _casts(source: DType, target: DType) -> bool:
    """A float that an integer cannot hold has no defined cast."""
    return not (source.kind == "f" and target.kind in "iu")


def _fits(immediate: Any, dtype: DType) -> bool:
    if type(immediate) is not int:
        return type(immediate) in (bool, float)
    limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
    return limits.min <= immediate <= limits.max
