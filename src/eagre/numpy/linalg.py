"""`numpy.linalg` on eagre's devices."""

import typing as _typing

if _typing.TYPE_CHECKING:  # editors and type checkers see NumPy's signatures
    from numpy.linalg import *  # noqa: F403
else:
    from eagre.engine.frontend.arrays.namespace import exports as _exports

    __all__, __getattr__, __dir__ = _exports("numpy.linalg", globals())
