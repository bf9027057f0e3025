"""Schedules, in this process: a program run in its assigned buffers must behave as it does on the executor."""

import random

import numpy as np
import pytest
from device_programs import Device, trace

from eagre.devices.execution.buffers import assign_buffers
from eagre.devices.execution.calls import FailedInside, JointCalls, Loaded, Runner
from eagre.devices.protocol import errors

PLAIN = {"transpose_a": False, "transpose_b": False}
MAKERS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: xp.tanh(a * 0.5),
    lambda xp, a, b: xp.matmul(a, b, **PLAIN) / 100.0,
    lambda xp, a, b: xp.where(a > b, a, 0.0),
    lambda xp, a, b: xp.permute_dims(a, axes=None),
    lambda xp, a, b: xp.identity(a),
    lambda xp, a, b: a - xp.sum(b, axis=0) / xp.sum(b * b),
    lambda xp, a, b: a * xp.getitem(b, pattern=((None, 1, None),)),
    lambda xp, a, b: xp.setitem(a, xp.getitem(b, pattern=((1, None, None),)), pattern=((None, -1, None),)),
    lambda xp, a, b: xp.astype(xp.astype(a, dtype=np.dtype("i4")), dtype=np.dtype("f4")),
]


def square(seed, side=150):
    return np.random.default_rng(seed).standard_normal((side, side), np.float32)


def call(device, loaded, *inputs, is_cancelled=lambda: False):
    with np.errstate(all="ignore"):
        return Runner(device.executor, is_cancelled, JointCalls())(loaded, inputs)


@pytest.mark.parametrize("side", [6, 150])
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_gives_the_bits_of_its_batch_and_spares_its_inputs_and_earlier_outputs(seed, side):
    choice, arrays = random.Random(seed), [square(0, side), square(1, side)]

    def function(xp, *inputs):
        values = list(inputs)
        for _ in range(30):
            values.append(choice.choice(MAKERS)(xp, choice.choice(values[-3:]), choice.choice(values)))
        return [values[-1], *choice.sample(values[2:-1], 2)]

    program = trace(function, *arrays)
    expected = Device().put(*(array.copy() for array in arrays)).call(program)
    device = Device()
    schedule = device.executor.schedule(Loaded(program))
    with np.errstate(all="ignore"):
        outputs = schedule.run(arrays, lambda id: True)
        schedule.run([square(2, side), square(3, side)], lambda id: True)
    assert [array.tobytes() for array in outputs] == [array.tobytes() for array in expected]
    np.testing.assert_array_equal(arrays, [square(0, side), square(1, side)])
    assert device.memory.current == 0


def test_a_call_takes_the_buffers_that_were_assigned_and_gives_back_all_but_its_outputs():
    x = square(0)
    program = trace(lambda xp, x: xp.matmul(xp.tanh(xp.matmul(x, x, **PLAIN)) + 1.0, x, **PLAIN) * 2.0, x)
    device = Device()
    call(device, Loaded(program), x)
    assert assign_buffers(program).sizes == [x.nbytes] * 3
    assert (device.memory.peak, device.memory.stats()["cached"]) == (2 * x.nbytes, x.nbytes)


def test_a_view_that_turns_out_to_be_a_copy_is_accounted_for():
    x = square(0)
    loaded, device = Loaded(trace(lambda xp, x: xp.reshape(x, shape=(-1,)), x)), Device()
    for _ in range(2):
        np.testing.assert_array_equal(call(device, loaded, x.T)[0], x.T.ravel())
    assert device.memory.peak == x.nbytes


def test_a_failure_names_its_op_and_the_next_call_succeeds():
    x = np.arange(4)
    loaded, device = Loaded(trace(lambda xp, x: xp.pow(x * 2, x - 0) + 1, x)), Device()
    with pytest.raises(FailedInside) as raised:
        call(device, loaded, -x)
    assert (raised.value.failure.op, raised.value.failure.site.lineno) == ("pow", 3)
    assert call(device, loaded, x)[0].tolist() == [2, 3, 17, 217]


def test_a_program_is_cancelled_between_two_ops():
    x, asked = square(0), []
    loaded = Loaded(trace(lambda xp, x: xp.tanh(xp.tanh(xp.tanh(x))), x))
    with pytest.raises(FailedInside) as raised:
        call(Device(), loaded, x, is_cancelled=lambda: asked.append(None) or len(asked) > 2)
    assert raised.value.failure.error_type is errors.CancelledError


def test_the_op_that_passes_the_memory_limit_is_blamed():
    x = square(0)
    loaded = Loaded(trace(lambda xp, x: [x + 1.0, x * 2.0], x))
    with pytest.raises(FailedInside) as raised:
        call(Device(limit=x.nbytes), loaded, x)
    assert (raised.value.failure.error_type, raised.value.failure.op) == (errors.ResourceExhaustedError, "multiply")


def test_an_fft_does_not_keep_a_program_from_its_schedule():
    x = square(0)
    program = trace(lambda xp, x: xp.fftshift(x * 2.0, axes=None, inverse=False), x)
    (shifted,) = Device().executor.schedule(Loaded(program)).run([x], lambda id: True)
    np.testing.assert_array_equal(shifted, np.fft.fftshift(x * 2))
