"""What to write instead of a name that NumPy, JAX or PyTorch has and eagre lacks."""

import importlib

_SEED = "eg.context().set_global_seed(seed), or eg.random.Generator(seed)"
_INSTEAD = {
    "array": "eg.asarray",
    "tensor": "eg.asarray",
    "concatenate": "eg.concat",
    "power": "eg.pow",
    "cumsum": "eg.cumulative_sum, or t.cumsum()",
    "transpose": "eg.permute_dims, or t.T",
    "jit": "eg.function",
    "scan": "eg.while_loop",
    "fori_loop": "eg.while_loop",
    "vmap": "broadcasting or eg.einsum",
    "device_put": "t.to_device(name)",
    "device_get": "eg.get",
    "random.seed": _SEED,
    "random.key": _SEED,
    "random.PRNGKey": _SEED,
    "random.default_rng": "eg.random.Generator(seed)",
    "random.rand": "eg.random.uniform(shape)",
    "random.random": "eg.random.uniform(shape)",
    "random.randn": "eg.random.normal(shape)",
    "random.standard_normal": "eg.random.normal(shape)",
    "random.randint": "eg.random.integers(shape, minval, maxval)",
    "random.choice": "x[eg.random.integers(shape, 0, len(x))]",
    "random.shuffle": "eg.random.permutation",
}


def missing(module: str, name: str) -> AttributeError:
    """The error for a name that a public module lacks."""
    path = f"{module}.{name}".removeprefix("eagre.")
    problem = f"module {module!r} has no attribute {name!r}"
    if path in _INSTEAD:
        return AttributeError(f"{problem}; use {_INSTEAD[path]}")
    if not name.startswith("_") and _runs_on_tensors(path):
        return AttributeError(f"{problem}; use np.{path}, which runs on the device when it is given tensors")
    return AttributeError(problem)


def _runs_on_tensors(path: str) -> bool:
    module, _, name = f"numpy.{path}".rpartition(".")
    function = vars(importlib.import_module(module)).get(name)  # `getattr` would warn of NumPy's former names
    if not callable(function):
        return False
    from eagre.engine.frontend.numpy_functions import FUNCTIONS, UFUNCS  # here, to keep `import eagre` quick

    return function in FUNCTIONS or function in UFUNCS
