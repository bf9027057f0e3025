"""Traced programs, in this process: a call must behave as its ops do in a batch."""

import random

import numpy as np
import pytest
from device_programs import MAKERS, PLAIN, Device, square, trace

from eagre.devices.execution.buffers import assign_buffers
from eagre.devices.protocol import errors
from eagre.devices.protocol.instructions import Role

FIRST = 100  # the id of a call's first output


def call(device, program, *inputs, donate=False):
    """The outputs, which leave the device without giving their buffers to its pool."""
    ids, outputs = range(len(inputs)), range(FIRST, FIRST + len(program.outputs))
    device.put(*inputs).run([(0, device.function(program), FIRST, *ids), *(ids if donate else ())])
    results = [device.store.values[id] for id in outputs]
    device.store.expose(*ids, *outputs)
    device.store.clear()
    return results


@pytest.mark.parametrize("side", [6, 150, 600])
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_gives_the_bits_of_its_batch_and_spares_its_inputs_and_earlier_outputs(seed, side):
    choice, arrays = random.Random(seed), [square(0, side), square(1, side)]

    def function(xp, *inputs):
        values = list(inputs)
        for _ in range(30):
            values.append(choice.choice(MAKERS)(xp, choice.choice(values[-3:]), choice.choice(values)))
        return [values[-1], *choice.sample(values[2:-1], 2)]

    program = trace(function, *arrays)
    expected = [array.tobytes() for array in Device().put(*(array.copy() for array in arrays)).call(program)]
    device = Device()
    outputs = call(device, program, *arrays)
    call(device, program, square(2, side), square(3, side))
    donated = call(device, program, square(0, side), square(1, side), donate=True)
    assert [array.tobytes() for array in outputs] == [array.tobytes() for array in donated] == expected
    np.testing.assert_array_equal(arrays, [square(0, side), square(1, side)])
    assert device.memory.current == 0


def test_a_call_takes_the_buffers_that_were_assigned_and_gives_back_all_but_its_outputs():
    x = square(0)
    program = trace(lambda xp, x: xp.matmul(xp.tanh(xp.matmul(x, x, **PLAIN)) + 1.0, x, **PLAIN) * 2.0, x)
    device = Device()
    call(device, program, x)
    assert [spec.nbytes for spec in assign_buffers(program).buffers] == [x.nbytes] * 3
    assert (device.memory.peak, device.memory.stats()["cached"]) == (3 * x.nbytes, x.nbytes)


def test_a_view_that_turns_out_to_be_a_copy_is_accounted_for():
    x = square(0)
    program, device = trace(lambda xp, x: xp.reshape(x, shape=(-1,)), x), Device()
    for _ in range(2):
        np.testing.assert_array_equal(call(device, program, x.T)[0], x.T.ravel())
    assert device.memory.peak == 2 * x.nbytes


def test_a_failure_names_its_op_and_the_next_call_succeeds():
    x = np.arange(4)
    program, device = trace(lambda xp, x: xp.pow(x * 2, x - 0) + 1, x), Device()
    (failure,) = call(device, program, -x)
    assert (failure.op, failure.site.lineno, failure.id) == ("pow", 3, FIRST)
    assert call(device, program, x)[0].tolist() == [2, 3, 17, 217]


def test_a_program_is_cancelled_between_two_ops(monkeypatch):
    x, asked, device = square(0), [], Device()
    monkeypatch.setattr(device.executor, "_is_cancelled", lambda id: asked.append(None) or len(asked) > 2)
    (failure,) = call(device, trace(lambda xp, x: xp.erf(xp.erf(xp.erf(x))), x), x)
    assert (failure.error_type, failure.site.lineno) == (errors.CancelledError, 2)


def test_the_op_that_passes_the_memory_limit_is_blamed():
    x = square(0)
    failure, _ = call(Device(limit=2 * x.nbytes), trace(lambda xp, x: [x + 1.0, x * 2.0], x), x)
    assert (failure.error_type, failure.op) == (errors.ResourceExhaustedError, "multiply")


def test_an_op_that_may_return_a_view_and_does_not_is_no_obstacle():
    x, device = square(0), Device()
    fallbacks = device.fallbacks()
    (shifted,) = call(device, trace(lambda xp, x: xp.fftshift(x * 2.0, axes=None, inverse=False), x), x)
    np.testing.assert_array_equal(shifted, np.fft.fftshift(x * 2))
    assert fallbacks() == {}


# Writing into inputs.


def write(xp, x, value=7.0, row=0):
    return xp.setitem(x, value, pattern=((row, row + 1, None),))


def written(x, value=7.0, row=0):
    x = x.copy()
    x[row] = value
    return x


@pytest.mark.parametrize("side", [150, 1100], ids=["singly", "in a group"])
def test_a_program_writes_into_a_dying_input_and_takes_no_other_memory(side):
    x = square(0, side)
    expected = np.tanh(written(x) * 2)
    (result,) = call(Device(limit=x.nbytes), trace(lambda xp, x: xp.tanh(write(xp, x) * 2.0), x), x, donate=True)
    assert result is x
    np.testing.assert_array_equal(result, expected)


def test_a_dying_input_that_was_passed_twice_or_is_returned_keeps_its_items():
    x = square(0)
    program, device = trace(lambda xp, a, b: [write(xp, a), b], x, x), Device().put(x)
    device.run([(0, device.function(program), FIRST, 0, 0), 0])
    np.testing.assert_array_equal([device.store.values[FIRST + at] for at in (0, 1)], [written(square(0)), square(0)])


def update_variable(device, program, *inputs):
    """Calls a program on a variable, whose ids are 0 and 50. Gives what a read then gets, and its last good value."""
    step = program.instructions[0].step
    attrs, specs = {"spec": program.inputs[0], "fresh": False}, program.inputs[:1]
    assign = step._replace(op="assign", attrs=attrs, roles=(Role.VALUE,) * 3, inputs=specs * 3, outputs=specs * 2)
    device.put(*inputs).store.put(50, inputs[0], [0])
    records = [(0, device.function(program), FIRST, *range(len(inputs))), (0, assign.encode(), 200, 0, 50, FIRST)]
    device.run([*records, 0, 50, *range(FIRST, FIRST + len(program.outputs))])
    return device.store.values[200], device.store.values[201]


def test_a_program_writes_into_a_variable():
    x = square(0)
    program = trace(lambda xp, x: write(xp, write(xp, x), 8.0, 1), x)
    current, good = update_variable(Device(limit=x.nbytes), program, x)
    assert current is good is x
    np.testing.assert_array_equal(x, written(written(square(0)), 8, 1))


@pytest.mark.parametrize("rounds", [3, 150], ids=["within its log", "beyond it"])
@pytest.mark.parametrize("scale", [False, True])
def test_a_program_that_fails_after_its_writes_leaves_the_variables_old_value_whole(rounds, scale):
    def function(xp, x, exponent):
        for row in range(rounds):
            x = write(xp, write(xp, x, 7.0, row), 8.0, row // 2)
        return [x * 2.0 if scale else x, xp.pow(exponent, exponent)]

    x, device = square(0), Device()
    current, good = update_variable(device, trace(function, x, np.arange(2)), x, -np.arange(2))
    assert (current.op, good is x) == ("pow", True)
    np.testing.assert_array_equal(good, square(0))
    assert device.memory.current == x.nbytes + 16
