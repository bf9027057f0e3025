"""The caller's side: contexts, tensors, dispatch, provenance and the ops."""

if __name__ != "eagre.engine":  # under a second name, every class would be loaded twice
    raise ImportError("this folder is a private part of the eagre package: use `import eagre`")

import sys

# Tensors' methods are ops, and ops make tensors. Loading this module first resolves the cycle.
import eagre.engine.core.tensor  # noqa: F401

if "IPython" in sys.modules:
    from eagre.engine.tools import notebook

    notebook.attach()
