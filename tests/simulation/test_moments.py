"""Deaths at particular moments, which random schedules seldom meet. Each step is first run once, to plan it."""

from contextlib import nullcontext

import numpy as np
import pytest
import test_simulation as now
from test_simulation import simulate
from world import Network

import eagre as eg
from eagre.devices.protocol.network import LostObjectError
from eagre.devices.server import moves
from eagre.errors import CancelledError, InvalidArgumentError, UnavailableError


@eg.custom_op(infer=lambda x, seconds: x)
def nap(x, seconds):
    now.world.clock.sleep(seconds)
    return x


def kill(device):
    now.world.crash(now.world.devices[device])


@pytest.mark.parametrize("scheduler_too", [False, True])
def test_a_call_that_was_stopped_stays_so(tmp_path, scheduler_too):
    def work():
        pd = eg.ParallelDevice(["CPU:0", "CPU:1"])
        with pd:
            count = eg.Variable(0)

        @eg.function
        def step(x):
            eg.assert_(x > 0)
            return count.assign_add(1) * x

        bad = pd.scalars([1, -1]).wait()
        step(pd.scalars([1, 1])).wait()
        nap(eg.ones(1, device="CPU:0"), seconds=3)
        result = pd.unpack(step(bad))[0]
        for _ in range(3):
            with pytest.raises(InvalidArgumentError, match="assertion failed"):
                result.numpy()
            eg.async_clear_error()
            assert eg.get(pd.unpack(count)) == [1, 1]
            if scheduler_too:
                now.world.crash(now.world.scheduler)
                eg.async_wait()
            kill(pd.components[0])

    simulate(work, 1, tmp_path)


def test_cancelling_and_killing_a_stuck_device_keeps_what_it_had_finished(tmp_path):
    def work():
        for seconds in (0, 1000):
            v = eg.Variable(np.ones(2))
            x = v + 1
            stuck = nap(x, seconds=seconds)
            x.wait()
        eg.cancel()
        for _ in range(2):
            kill(x.device)
            assert (v.tolist(), x.tolist()) == ([1, 1], [2, 2])
            with pytest.raises(CancelledError):
                stuck.numpy()

    simulate(work, 1, tmp_path)


def test_a_cancelled_op_stays_so_if_the_device_dies_before_it_can_say_so(tmp_path):
    def work():
        for seconds in (0, 3):
            running = nap(eg.ones(1), seconds=seconds)
            dropped = running + 1
            now.world.clock.sleep(2)
        eg.cancel()
        (cancellation,) = eg.context()._queue(running.device).cancellations
        assert cancellation.call.reply.done(5)
        cancellation.call.ref.lose(0)
        for _ in range(2):
            kill(running.device)
            assert running.tolist() == [1]
            with pytest.raises(CancelledError):
                dropped.numpy()

    simulate(work, 1, tmp_path, transport="ray")


def test_an_impure_ops_own_failure_outlives_a_death_later_in_its_batch(tmp_path):
    @eg.custom_op(infer=lambda x: x, pure=False)
    def write(x):
        raise ValueError("disk full")

    def work():
        x = eg.ones(1)
        for seconds in (0, 5):
            eg.async_clear_error()
            write(x)
            nap(x, seconds=seconds)
            now.world.clock.sleep(2)
        kill(x.device)
        with pytest.raises(InvalidArgumentError, match="disk full"):
            eg.async_wait()

    simulate(work, 1, tmp_path)


def test_two_parallel_devices_keep_the_order_of_ops_on_a_device_that_they_share(tmp_path):
    @eg.custom_op(infer=lambda x, name: x, pure=False)
    def note(x, name):
        now.launches[name, len(now.launches)] += 1
        return x

    def work():
        first, second = (eg.ParallelDevice([name]).scalars([0]) for name in ("CPU:0", "cpu:0"))
        for name in range(12):
            note((first, second)[name % 2], name=name % 4)
        eg.async_wait()
        assert [name for name, _ in now.launches] == [0, 1, 2, 3] * 3

    simulate(work, 1, tmp_path)


def test_a_device_that_cannot_be_reached_fails_the_move_and_only_for_as_long_as_that_lasts(tmp_path, monkeypatch):
    def unreachable(*args):
        raise LostObjectError

    def work():
        x = eg.ones(1, device="CPU:0")
        for seconds, fails in ((0, False), (1, False), (5, True), (0.1, False)):
            with monkeypatch.context() as patch:
                patch.setattr(Network, "ask", unreachable)
                moved = nap(x, seconds=seconds).cpu(1)
                with pytest.raises(UnavailableError, match="could not be reached") if fails else nullcontext():
                    assert moved.tolist() == [1]
            now.world.clock.sleep(6)

    monkeypatch.setattr(moves, "_UNREACHABLE_SECONDS", 3)
    simulate(work, 1, tmp_path)


@pytest.mark.parametrize("moment", ["snapshot", "run"])
def test_values_are_given_up_only_if_saving_them_kills_their_device_again_and_again(tmp_path, monkeypatch, moment):
    def fatal(network, data):
        now.world.crash(network._actor)
        now.world.clock.pause()

    def work():
        runtime, clock = eg.context()._runtime, now.world.clock
        runtime.sender.history.budget = 10**9  # or the variants that other tests register could cause a checkpoint
        x, last = eg.ones(100).wait(), runtime.sender.history.checkpoint
        if moment == "snapshot":
            monkeypatch.setattr(Network, "put", fatal)
        for _ in range(8):
            x.wait()
            device = now.world.devices[x.device]
            nap(x, seconds=0.5 * (moment == "run"))
            runtime.sender.run(runtime.supervisor.checkpoints.begin)
            clock.sleep(0.25)
            if moment == "run":
                kill(x.device)
            assert clock.wait(lambda device=device: not device.alive, 5)
        x.wait()
        runtime.sender.run(runtime.supervisor.checkpoints.begin)
        assert clock.wait(lambda: runtime.sender.history.checkpoint is not last, 20)
        kill(x.device)
        with pytest.raises(UnavailableError, match="checkpoint") if moment == "snapshot" else nullcontext():
            assert x.tolist() == [1] * 100

    simulate(work, 1, tmp_path)
