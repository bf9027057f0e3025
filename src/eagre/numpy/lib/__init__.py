"""`numpy.lib`, whose stride tricks make views of arrays on devices."""

import typing as _typing

if _typing.TYPE_CHECKING:  # editors and type checkers see NumPy's signatures
    from numpy.lib import *  # noqa: F403
else:
    from eagre.engine.frontend.arrays.namespace import exports as _exports
    from eagre.numpy.lib import stride_tricks as stride_tricks

    __all__, __getattr__, __dir__ = _exports("numpy.lib", globals())
