"""Arrays with the rest of eagre: ops, tools, collectives, Ray, pickle and recovery."""

import copy
import pickle
import sys

import cloudpickle
import numpy
import pytest
import ray
from array_oracle import assert_same
from helpers import CPU1, PATIENCE, Gate, failing, memory_meter
from op_oracle import flat, good_calls
from op_table import ROWS

import eagre as eg
import eagre.numpy as np
from eagre.engine.frontend.arrays import handles
from eagre.engine.tools import display

DATA = numpy.arange(12.0).reshape(3, 4)


def line():
    return sys._getframe(1).f_lineno


@pytest.fixture
def no_array_reads(monkeypatch):
    monkeypatch.setattr(handles, "read_all", lambda *args: pytest.fail("an array went through the host"))


def as_view(data):
    if data.dtype.kind == "T":
        return eg.asarray(data)
    return np.array(data[::-1])[::-1] if data.ndim else np.array(data)[()]


def test_every_op_takes_arrays(ctx, no_array_reads):
    calls = [(row, call) for row in ROWS for call in good_calls(row)[:2] if "getitem" != row.op != "setitem"]
    calls = [(row, call) for row, call in calls if "." in row.name or getattr(eg, row.name, None) is row.function]
    results = [[flat(call.map(convert).into(row.function)) for convert in (as_view, eg.asarray)] for row, call in calls]
    assert len(calls) > 300
    for (row, call), (ours, expected) in zip(calls, eg.get(results), strict=True):
        for a, b in zip(ours, expected, strict=True):
            assert a.dtype == b.dtype, f"{row.name}{call}"
            eg.testing.assert_close(a, b)


def test_tensors_take_arrays_as_operands_indices_and_sizes(ctx, no_array_reads):
    a, t = np.array(DATA), eg.asarray(DATA)
    one = a.argmin() + 1
    t[0] = a[2]
    t[one, :one] = [a[0, 1]]
    t += a[0]
    expected = numpy.array([DATA[2], [1, 5, 6, 7], DATA[2]]) + DATA[0]
    variable = eg.Variable(a[0]).assign(a[1]).assign_add(a[2])
    double = eg.custom_op(lambda x: 2 * x)
    pairs = [
        (t + a, expected + DATA),
        (t[a > 9], expected[DATA > 9]),
        (t[np.array([2, 0]), one], expected[[2, 0], 1]),
        (eg.add(0.1, a), 0.1 + DATA),
        (eg.sum(t, axis=one), expected.sum(1)),
        (eg.zeros((one, 2)), numpy.zeros((1, 2), "f")),
        (eg.asarray([a[0, 1], 0.1]), numpy.array([1, 0.1])),
        (numpy.dot(t, a[0]), expected @ DATA[0]),
        (variable, DATA[1] + DATA[2]),
        (double(a.T), 2 * DATA.T),
    ]
    for tensor, wanted in pairs:
        assert isinstance(tensor, eg.Tensor)
        eg.testing.assert_equal(tensor, wanted, check_dtype=True)
    assert eg.result_type(a, t) == eg.finfo(a).dtype == "float64"


def test_converting_copies_nothing_and_later_writes_change_only_the_array(ctx):
    t = eg.zeros(100_000).wait()
    gained = memory_meter(ctx)
    a = np.asarray(t)
    back, part = eg.asarray(a), eg.asarray(a[1:])
    assert gained() == 0
    a[1] = 1
    assert [float(x.sum()) for x in (a, t, back, part)] == [1, 0, 0, 0]


def test_trees_and_files(ctx, tmp_path):
    a = np.array(DATA)
    tree, expected = {"view": a.T[1:], "item": [a[1, 1]]}, {"view": DATA.T[1:], "item": [5]}
    assert type(eg.get(tree)["view"]) is numpy.ndarray
    eg.save(tmp_path / "tree", tree)
    for same in (eg.get(tree), eg.load(tmp_path / "tree"), eg.tree_map(np.copy, tree)):
        eg.testing.assert_equal(same, expected)
    eg.testing.assert_equal(eg.parse_tensor(eg.serialize_tensor(a.T)), DATA.T)
    with pytest.raises(AssertionError, match=r"(?s)at \[1\], 4 of 4 items differ.*actual is"):
        eg.testing.assert_equal([a[0], a[1]], DATA[::2])


def test_parallel_devices(ctx, no_array_reads):
    a, parallel = np.array(DATA), eg.ParallelDevice(["CPU:0", "CPU:1"])
    eg.testing.assert_equal(parallel.gather(parallel.shard(a.T)), DATA.T)
    packed = parallel.pack([a[0], a[1]])
    for x in (packed, np.asarray(packed)):
        eg.testing.assert_equal(parallel.unpack(eg.collective.all_reduce(x)), [DATA[0] + DATA[1]] * 2)


def test_the_tools_name_the_users_op_and_line(ctx):
    with eg.profile() as profile:
        u, made = np.ones((300, 300)), line()
        u[1:, 0], logged = np.log(u[1:, 1] - 2), line()
        total = u.T[0].sum().wait()
    for x in (total, u, u[1:]):
        found = eg.debug.first_nonfinite(x)
        assert (found.op, found.filename, found.lineno) == ("log", __file__, logged)
    assert (u.provenance.op, u.provenance.lineno, u.provenance.inputs[0].lineno) == ("write", logged, made)
    assert "np.log(u[1:, 1] - 2)" in total.explain() and "numpy.ones" in total.explain()
    assert any(row.lineno == logged and row.nbytes >= u.nbytes for row in eg.debug.memory_by_line("CPU:0"))
    assert "numpy.ones" in str(profile.summary())


def test_copies_and_pickles_are_arrays_of_their_own(ctx):
    a = np.array(DATA)
    for ours, theirs in ((a, DATA), (a.T, DATA.T), (a[::2, 1], DATA[::2, 1].copy()), (a.sum(), DATA.sum())):
        pickled = pickle.dumps(ours)
        assert b"eagre.engine" not in pickled and b"eagre.devices" not in pickled
        for same in (pickle.loads(pickled), copy.copy(ours), copy.deepcopy([ours])[0]):
            assert_same(same, theirs)
            same += 1
            assert_same(same, theirs + 1)
    assert_same(a, DATA)
    gradient = pickle.loads(cloudpickle.dumps(eg.grad(lambda x: np.sum(x * x))))
    assert_same(gradient(a), 2 * DATA)


def test_arrays_go_into_and_out_of_ray(ctx):
    class Guest:
        def bump(self, a, scalar):
            assert type(a) is np.ndarray
            a[0] += scalar
            self.kept = a
            return a, a.sum(), a.device

        def row(self):
            return self.kept[0]

    guest = ray.remote(num_cpus=0)(Guest).remote()
    try:
        a = np.array(DATA, device="CPU:1")
        reply = guest.bump.remote(a.T, a[0, 1])
        a[...] = 0  # too late for the call to see
        expected = DATA.T.copy("K")
        expected[0] += 1
        assert_same(ray.get(reply, timeout=PATIENCE), (expected, expected.sum(), CPU1))
        assert_same(ray.get(guest.row.remote(), timeout=PATIENCE), expected[0].copy())
        with Gate() as gate:
            reply = guest.bump.remote(np.asarray(gate.tensor())[::-1], 1)  # the call does not wait for the array
        assert_same(ray.get(reply, timeout=PATIENCE)[0], numpy.float32([3, 1]))
    finally:
        ray.kill(guest)


def test_the_display_has_numpys_text_and_neither_waits_nor_raises(ctx, monkeypatch):
    for xp_array in (lambda xp: xp.arange(4000.0).reshape(40, 100).T, lambda xp: xp.arange(3).sum()):
        assert xp_array(np)._repr_mimebundle_() == {"text/plain": repr(xp_array(numpy))}
    assert "failed with InvalidArgumentError" in np.asarray(failing("oh"))[1:]._repr_mimebundle_()["text/plain"]
    monkeypatch.setattr(display, "_TIMEOUT_SECONDS", 0.02)
    with Gate() as gate:
        a = np.asarray(gate.tensor())
        for x in (a[1:], a[a > 0], a.sum(), np.tile(a, 1000)):
            assert "pending" in x._repr_mimebundle_()["text/plain"]


def test_views_writes_and_draws_survive_a_killed_device(new_context):
    def program(xp, interrupt):
        rng, u = xp.random.default_rng(1), xp.zeros((40, 50))
        inner = u[1:-1].T
        for _ in range(2):
            inner += rng.normal(size=inner.shape)
            u[0] = u[2, ::-1]
            seen = float(u.sum())
            rng.shuffle(u)
            interrupt()
        return u, inner, seen, rng.random()

    new_context(cpu_devices=1, gpus=0)
    assert_same(program(np, lambda: eg.testing.kill_device("CPU:0")), program(numpy, lambda: None))
