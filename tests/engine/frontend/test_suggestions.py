"""What a NumPy or JAX user writes by habit either works, or gets an error that says what to write."""

import dataclasses

import numpy as np
import pytest

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")


@dataclasses.dataclass
class Model:
    weights: object


def loop(body, state):
    return eg.function(lambda: eg.while_loop(lambda state: state[0] < 3, body, state))()


MISTAKES = [
    (lambda: eg.array, AttributeError, r"use eg\.asarray"),
    (lambda: eg.jit, AttributeError, r"use eg\.function"),
    (lambda: eg.allclose, AttributeError, r"use np\.allclose, which runs on the device"),
    (lambda: eg.arctan2, AttributeError, r"use np\.arctan2"),
    (lambda: eg.linalg.norm, AttributeError, r"use np\.linalg\.norm"),
    (lambda: eg.fft.fft2, AttributeError, r"use np\.fft\.fft2"),
    (lambda: eg.random.seed, AttributeError, "set_global_seed"),
    (lambda: eg.histogram, AttributeError, "no attribute 'histogram'$"),
    (lambda: eg.object, AttributeError, "no attribute 'object'$"),
    (lambda: eg.random.normal(0, 1, 100), TypeError, "shape first"),
    (lambda: eg.random.normal(0.5, 2.0), TypeError, "shape first"),
    (lambda: eg.random.uniform(-1, 1, (3,)), TypeError, "shape first"),
    (lambda: eg.random.Generator(0).integers(0, 10, 5), TypeError, "shape first"),
    (lambda: setattr(eg.context(), "synchronus", True), AttributeError, "not a setting: those are synchronous"),
    (lambda: setattr(eg.context(), "recovery", False), AttributeError, r"Options go to eg\.init"),
    (lambda: eg.ParallelDevice(["CPU:0", "CPU:9"]), ValueError, "cpu_devices=n"),
    (lambda: eg.check_numerics({"w": eg.ones(1)}), TypeError, r"eg\.tree_map"),
    (lambda: eg.Variable(0).assign_add(0.5), TypeError, "^update: a"),
    (lambda: eg.grad(lambda model: model.weights)(Model(1.0)), TypeError, "Keep tensors in lists, tuples and dicts"),
    (lambda: eg.function(lambda model: 0)(Model(1.0)), TypeError, "only in lists, tuples, named tuples and dicts"),
    (lambda: eg.cond(True, eg.ones(1), eg.ones(1)), TypeError, "functions of no arguments.*not a Tensor"),
    (lambda: eg.cond(True, lambda x: x, lambda x: -x), TypeError, "functions of no arguments"),
    (lambda: loop(lambda i, x: (i + 1, x), (0, 1.0)), TypeError, "one argument, the whole state"),
    (lambda: loop(list, (0, 1.0)), TypeError, r"state: \(\*, \*\), not \[\*, \*\]"),
    (lambda: loop(lambda s: (s[0] + 1, s[1] * np.float64(2)), (0, 1.0)), TypeError, r"state\[1\].*float32.*float64"),
    (lambda: np.add.at(eg.ones(2), [0], 1), TypeError, r"add\.at\. Assign with t\[index\]"),
    (lambda: np.fill_diagonal(eg.ones((2, 2)), 0), TypeError, r"Assign with t\[index\]"),
    (lambda: eg.save({"w": eg.ones(1)}, "model"), TypeError, "a path and then the tensors"),
]


@pytest.mark.parametrize(("mistake", "error", "advice"), MISTAKES)
def test_a_mistake_says_what_to_write(mistake, error, advice):
    with pytest.raises(error, match=advice):
        mistake()


def test_empty_draws_are_still_possible():
    assert eg.random.normal(0).shape == eg.random.uniform((0,), -1, 1).shape == (0,)


def test_a_bad_path_is_named_as_it_was_given(tmp_path):
    for path, error in ((tmp_path / "absent" / "model", FileNotFoundError), (tmp_path, IsADirectoryError)):
        with pytest.raises(error) as caught:
            eg.save(path, eg.ones(1))
        assert (caught.value.filename, caught.value.filename2) == (str(path), None)
