"""Eager loops, in this process: a planned batch must behave as its ops do one by one."""

import dataclasses
import random

import numpy as np
import pytest
from device_programs import MAKERS, Device, entries_of, op_by_op, square, trace

from eagre.devices.execution.pipeline import Pipeline
from eagre.devices.execution.regions import Run, Task
from eagre.devices.protocol import errors
from eagre.devices.protocol.instructions import Role

ELEMENTWISE = [
    lambda xp, a, b: a * 0.5 - b,
    lambda xp, a, b: xp.sin(a + b),
    lambda xp, a, b: a - xp.flip(b, axis=0),
    lambda xp, a, b: xp.getitem(xp.concat(a, b, axis=1), pattern=((None, None, None), (1, None, 2))) + a,
]


@pytest.fixture
def outcomes(monkeypatch):
    """For each planned entry, whether it is a group or has a donor."""
    found, plan_batch = [], Pipeline.plan_batch

    def spy(*args):
        plan = plan_batch(*args)
        found.extend(type(entry) is Run or (type(entry) is Task and bool(entry.donors)) for entry in plan)
        return plan

    monkeypatch.setattr(Pipeline, "plan_batch", spy)
    return found


def looped(body, count):
    """A program that feeds a body's outputs back to it, with its float immediates changed in each round."""
    state, instructions, first = list(range(len(body.inputs))), [], len(body.inputs)
    for number in range(count):
        ids = dict(enumerate(state))
        for step, output, operands in body.instructions:
            ids[output] = first + len(instructions)
            changed = [
                ids[x] if role is Role.VALUE else x + number / 64 if type(x) is float else x
                for role, x in zip(step.roles, operands, strict=True)
            ]
            instructions.append(body.instructions[0]._make((step, ids[output], tuple(changed))))
        state = [ids[output] for output in body.outputs]
    return body._replace(instructions=tuple(instructions), outputs=tuple(state))


@pytest.mark.parametrize(("side", "threads"), [(150, 2), (512, 1), (513, 3)])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_loop_gives_the_bits_of_its_ops_and_frees_everything(seed, side, threads, outcomes):
    choice, arrays = random.Random(seed), [square(0, side), square(1, side)]

    def body(xp, *inputs):
        values = list(inputs)
        for _ in range(10):
            maker = choice.choice(MAKERS + ELEMENTWISE * 3)
            values.append(maker(xp, choice.choice(values[-3:]), choice.choice(values)))
        return [xp.sin(values[-1] + values[-2] * 0.5 - values[-3]), xp.identity(choice.choice(values[2:]))]

    program = looped(trace(body, *arrays), 5)
    device = Device(threads).put(*(array.copy() for array in arrays))
    actual, expected = device.call(program), op_by_op(program, *arrays)
    assert [array.tobytes() for array in actual] == [array.tobytes() for array in expected]
    assert any(outcomes)
    device.run([0, 1, *program.outputs])
    assert (device.memory.current, device.store.values) == (0, {})


def test_a_buffer_that_one_thread_still_reads_through_a_view_is_not_written_by_another(outcomes):
    def body(xp, x):
        mirrored = xp.flip(xp.permute_dims(xp.concat(x, axis=0), axes=None), axis=0)
        y = x - mirrored
        return y * 0.25 + y * 0.5

    x = square(0, 512)
    program = looped(trace(body, x), 4)
    assert Device().put(x).call(program)[0].tobytes() == op_by_op(program, x)[0].tobytes()
    assert any(outcomes)


def halving(count):
    x = np.full((150, 150), 2**count)
    return x, looped(trace(lambda xp, x: xp.floor_divide(x, 2) + xp.pow(x * 0, x - 1) * 0, x), count + 2)


def test_a_failure_in_a_late_round_names_its_op(outcomes):
    x, program = halving(5)
    device = Device().put(x)
    (failure,) = device.call(program)
    assert (failure.op, failure.id, device.executor.failures) == ("pow", program.instructions[-3].output, [failure])
    assert any(outcomes)


def test_the_progress_file_names_the_op_that_runs_inside_a_round(outcomes, monkeypatch):
    x, program = halving(5)
    device, seen = Device().put(x), []
    kernels = device.executor.hardware.kernels.kernels
    power = kernels["pow"]

    def bind(*args, **attrs):
        call = power.bind(*args, **attrs)
        return lambda *operands, out: seen.append(device.executor.progress.running[0]) or call(*operands, out=out)

    monkeypatch.setitem(kernels, "pow", dataclasses.replace(power, bind=bind))
    device.call(program._replace(instructions=program.instructions[:24], outputs=(24,)))
    assert seen == [4, 10, 16, 22] and any(outcomes)


def test_a_cancelled_round_does_not_run(outcomes):
    x, program = halving(5)
    device = Device().put(x)
    device.call(program._replace(instructions=program.instructions[:24], outputs=()))
    assert any(outcomes)
    device.executor.cancel_below = len(program.instructions) + 1
    assert device.call(program)[0].error_type is errors.CancelledError


def test_a_loop_with_no_memory_to_spare_runs_in_place():
    x = square(0)
    program = looped(trace(lambda xp, x: xp.tanh(x * 0.5 + 1.0) - 0.25, x), 5)
    device = Device(limit=x.nbytes).put(x.copy())
    first, *rest = entries_of(program)
    device.run([first, 0, *rest])
    np.testing.assert_array_equal(device.executor.value(program.outputs[0]), op_by_op(program, x)[0])
