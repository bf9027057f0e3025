"""The public names and their parameters are a promise: `data/public_names.txt` pins them.

After a change that is meant, write the list anew: `python tests/test_public_names.py > tests/data/public_names.txt`.
"""

import inspect
import pathlib
from types import ModuleType

import eagre as eg
from eagre.engine.transforms.custom_ops import CustomOp
from eagre.engine.transforms.functions.function import ConcreteFunction, Function

PINNED = pathlib.Path(__file__).parent / "data" / "public_names.txt"
RETURNED = [ConcreteFunction, CustomOp, Function]  # classes that users get but never name


def members(cls):
    """Those that eagre defines, and that no public base has as well."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        inherited = cls is eg.Variable and hasattr(eg.Tensor, name)
        if not name.startswith("_") and owner.__module__.startswith("eagre") and not inherited:
            yield name, getattr(cls, name)


def walk(path, thing):
    yield path, thing
    if isinstance(thing, ModuleType):
        for name in thing.__all__:
            yield from walk(f"{path}.{name}", getattr(thing, name))
    elif isinstance(thing, type):
        yield from ((f"{path}.{name}", member) for name, member in members(thing))


PUBLIC = dict(walk("eg", eg)) | {path: thing for cls in RETURNED for path, thing in walk(cls.__name__, cls)}


def line(path, thing):
    if not inspect.isroutine(thing):
        return path
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"{path}{inspect.Signature(parameters)}"


def listing():
    return sorted(line(path, thing) for path, thing in PUBLIC.items())


def test_the_names_and_their_parameters_are_those_pinned():
    assert listing() == PINNED.read_text().splitlines()


def test_no_module_shows_a_name_that_it_does_not_export():
    for module in (thing for thing in PUBLIC.values() if isinstance(thing, ModuleType)):
        shown = {name for name in vars(module) if not name.startswith("_")}
        assert shown - set(module.__all__) <= {"actors", "devices", "engine", "numpy"}  # sub-packages


def test_every_function_method_and_property_is_documented_and_typed():
    functions = {path: getattr(thing, "fget", thing) for path, thing in PUBLIC.items()}
    for path, function in functions.items():
        if inspect.isfunction(function) or inspect.ismethod(function):
            assert inspect.getdoc(function), f"{path} has no docstring"
            assert set(inspect.signature(function).parameters) - {"self"} | {"return"} <= set(function.__annotations__)


if __name__ == "__main__":
    print(*listing(), sep="\n")
