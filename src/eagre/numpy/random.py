"""`numpy.random`: the same numbers for the same seed, drawn on eagre's devices."""

import typing as _typing

if _typing.TYPE_CHECKING:  # editors and type checkers see NumPy's signatures
    from numpy.random import *  # noqa: F403
else:
    from eagre.engine.frontend.arrays.namespace import exports as _exports
    from eagre.engine.frontend.arrays.random import Generator as Generator
    from eagre.engine.frontend.arrays.random import RandomState as RandomState
    from eagre.engine.frontend.arrays.random import default_rng as default_rng
    from eagre.engine.frontend.arrays.random import member as _member

    __all__, __getattr__, __dir__ = _exports("numpy.random", globals(), _member)
