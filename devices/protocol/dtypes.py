"""The data types, their categories, and how they promote."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
# A Python scalar operand is "weak": it has a kind, written as its class, but no precision.
DTypeOrWeak: TypeAlias = DType | type

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")
string: DType = np.dtypes.StringDType()
variant: DType = np.dtype(object)  # objects of classes given to `register_variant`

BOOL = frozenset({"bool"})
SIGNED = frozenset({"int8", "int16", "int32", "int64"})
UNSIGNED = frozenset({"uint8", "uint16", "uint32", "uint64"})
HALF = frozenset({"float16", "bfloat16"})
FLOAT = HALF | {"float32", "float64"}
COMPLEX = frozenset({"complex64", "complex128"})
STRING = frozenset({"string"})
INTEGER = SIGNED | UNSIGNED
INEXACT = FLOAT | COMPLEX
REAL = BOOL | INTEGER | FLOAT
NUMBER = REAL | COMPLEX
ANY = NUMBER | STRING
WITH_VARIANTS = ANY | {"variant"}  # for kernels that only move items

WEAK_TYPES = (bool, int, float, complex)  # in order of promotion


def bfloat16() -> DType:
    """The one dtype that NumPy lacks, whose `kind` is "V". Its package takes a second to import, so that waits."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


@cache
def dtype_name(dtype: DTypeOrWeak) -> str:
    """The name under which kernels, messages and files know a dtype."""
    if isinstance(dtype, type):
        return f"Python {dtype.__name__}"
    return {"T": "string", "U": "string", "O": "variant"}.get(dtype.kind, dtype.name)


def as_dtype(dtype: Any, precision: int = 32) -> DType:
    """The dtype that a user means by a dtype, a name, or one of NumPy's or Python's classes."""
    if isinstance(dtype, type) and dtype in WEAK_TYPES:
        return default_dtype(dtype, precision)
    if dtype is None:
        raise TypeError("a dtype is required, such as eg.float32")
    if isinstance(dtype, str):
        dtype = bfloat16() if dtype == "bfloat16" else {"string": string, "variant": variant}.get(dtype, dtype)
    found = np.dtype(dtype)
    if dtype_name(found) not in WITH_VARIANTS:
        raise TypeError(f"tensors cannot have dtype {found}; the dtypes are {', '.join(sorted(ANY))}")
    return string if found.kind in "TU" else np.dtype(found.type)  # in native byte order


def default_dtype(weak: type, precision: int) -> DType:
    """The dtype that a Python scalar of this class takes when no tensor decides."""
    narrow, wide = {
        bool: (bool_, bool_),
        int: (int32, int64),
        float: (float32, float64),
        complex: (complex64, complex128),
    }[weak]
    return narrow if precision == 32 else wide


def weak_override(types: tuple[DTypeOrWeak, ...], precision: int) -> DType | None:
    """The default dtype of a Python scalar that outranks exact tensors, where NumPy would give 64 bits."""
    highest = max((WEAK_TYPES.index(t) for t in types if isinstance(t, type)), default=-1)
    names = {dtype_name(t) for t in types if not isinstance(t, type)}
    outranked = BOOL | INTEGER if highest >= 2 else BOOL if highest == 1 else frozenset()
    return default_dtype(WEAK_TYPES[highest], precision) if highest >= 0 and names <= outranked else None


@cache
def promote(types: tuple[DTypeOrWeak, ...], precision: int = 32) -> DType:
    """The common dtype: NumPy's, except where `weak_override` applies."""
    override = weak_override(types, precision)
    if override is not None:
        return override
    return np.result_type(*(t() if isinstance(t, type) else t for t in types))


def accumulator(dtype: DType, precision: int) -> DType:
    """The dtype of a sum or product: narrow integers widen to the default integer's size."""
    if dtype.kind in "biu" and dtype.itemsize * 8 < precision:
        return np.dtype(f"{'u' if dtype.kind == 'u' else ''}int{precision}")
    return dtype


def real_dtype(dtype: DType) -> DType:
    """The dtype of one component of a complex dtype; any other dtype itself."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def type_of(operand: Any) -> DTypeOrWeak:
    """The dtype of an array, or the class of a Python scalar."""
    return type(operand) if type(operand) in WEAK_TYPES else operand.dtype
