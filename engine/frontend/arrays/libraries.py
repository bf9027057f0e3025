"""Hands NumPy's own arrays and scalars to libraries that know them by their exact types and offer no protocol.

Left alone, pandas would keep our scalars as objects, among which it misses NaNs, and take a mask for row numbers.
"""

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import numpy as np
import wrapt

from eagre.engine.frontend.arrays import handles
from eagre.engine.frontend.arrays.handles import Handle

# By library, the functions through which values enter it.
_ENTRIES = {
    "pandas": (
        "pandas._libs.lib.item_from_zerodim",
        "pandas._libs.lib.maybe_convert_objects",
        "pandas.core.algorithms._ensure_arraylike",
        "pandas.core.common.apply_if_callable",
        "pandas.core.construction.sanitize_array",
        "pandas.core.dtypes.cast.infer_dtype_from_scalar",
        "pandas.core.dtypes.cast.np_can_hold_element",
        "pandas.core.groupby.grouper.get_grouper",
    ),
    "PIL.Image": ("PIL.Image.fromarray",),
}


def _on_host(argument: Any) -> Any:
    """With NumPy's own objects in place of ours, also among the items of a list, a tuple or an array of objects."""
    if isinstance(argument, Handle):
        return argument._read() if argument._is_scalar else argument.numpy()  # type: ignore[attr-defined]
    is_objects = type(argument) is np.ndarray and argument.dtype == object and argument.ndim == 1
    if not (is_objects or type(argument) in (list, tuple)):
        return argument
    if not any(issubclass(kind, Handle) for kind in set(map(type, argument))):
        return argument
    fetched = iter(handles.read_all([x for x in argument if isinstance(x, Handle)]))
    items = (next(fetched).copy()[()] if isinstance(x, Handle) else x for x in argument)
    return np.fromiter(items, object) if is_objects else type(argument)(items)


def _converting(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_on_host, args), **{name: _on_host(value) for name, value in kwargs.items()})

    return entry


def _adapt(entries: tuple[str, ...], library: Any) -> None:
    package = library.__name__.partition(".")[0] + "."
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(package)]
    for entry in entries:
        home, _, name = entry.rpartition(".")
        if (function := getattr(sys.modules.get(home), name, None)) is not None:  # another version may lack it
            converting = _converting(function)
            for module in modules:  # some have imported it by name
                if vars(module).get(name) is function:
                    setattr(module, name, converting)


for _library, _entries in _ENTRIES.items():
    wrapt.register_post_import_hook(partial(_adapt, _entries), _library)
