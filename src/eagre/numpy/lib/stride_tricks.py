"""`numpy.lib.stride_tricks` for arrays on devices."""

import typing as _typing

if _typing.TYPE_CHECKING:  # editors and type checkers see NumPy's signatures
    from numpy.lib.stride_tricks import *  # noqa: F403
else:
    from eagre.engine.frontend.arrays.namespace import exports as _exports

    __all__, __getattr__, __dir__ = _exports("numpy.lib.stride_tricks", globals())
