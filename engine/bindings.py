"""Gives the lower layers what they call in the upper ones. `eagre` imports this once, for that effect."""

import sys
from functools import cache
from types import ModuleType

from eagre.engine.core import hooks
from eagre.engine.frontend import lost_updates
from eagre.engine.ops import creation, elementwise, indexing, linear_algebra, manipulation, numerics, reductions, state
from eagre.engine.runtime import runtime
from eagre.engine.tools import display
from eagre.engine.tools.debugging import memory


@cache
def _explain() -> ModuleType:
    from eagre.engine.tools.debugging import explain

    return explain


@cache
def _numpy_protocols() -> ModuleType:
    from eagre.engine.frontend import numpy_protocols

    return numpy_protocols


@cache
def _passing() -> ModuleType:
    from eagre.engine.tools.guests import passing

    return passing


hooks.creation, hooks.elementwise, hooks.indexing = creation, elementwise, indexing
hooks.linear_algebra, hooks.manipulation, hooks.numerics = linear_algebra, manipulation, numerics
hooks.reductions, hooks.state, hooks.display, hooks.lost_updates = reductions, state, display, lost_updates
hooks.load_explain, hooks.load_numpy_protocols, hooks.load_passing = _explain, _numpy_protocols, _passing
runtime.describe_usage = memory.describe_usage

if "IPython" in sys.modules:
    from eagre.engine.tools import notebook

    notebook.attach()
