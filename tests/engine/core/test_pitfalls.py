"""The warnings for updates that would lose digits, or be lost altogether. Any other warning fails a test."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import eagre as eg
from eagre.engine.frontend import lost_updates

pytestmark = pytest.mark.usefixtures("ctx")


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable])
@pytest.mark.parametrize("wide", [np.ones(2), np.float64(1)])
def test_an_update_that_narrows_warns_at_its_line(make, wide):
    x = make([1.0, 2.0])
    with pytest.warns(UserWarning, match="rounds float64 data to float32") as caught:
        x += wide
    assert [warning.filename for warning in caught] == [__file__]
    assert (x.dtype, x.tolist()) == (eg.float32, [2, 3])


def test_an_assignment_that_narrows_warns():
    v = eg.Variable(eg.zeros(2, dtype=eg.float16))
    with pytest.warns(UserWarning, match="rounds float32 data to float16"):
        v.assign(eg.ones(2))
    assert v.tolist() == [1, 1]


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable])
def test_updates_that_lose_nothing_are_silent(make):
    x = make([1.0, 2.0])
    x += 1.0
    x *= eg.asarray([2, 2])
    x -= eg.ones(2, dtype=eg.float16)
    assert x.tolist() == [3, 5]


def test_python_floats_assign_silently_and_keep_their_digits():
    assert eg.Variable(np.zeros(1)).assign([0.1]).tolist() == [0.1]


@pytest.mark.parametrize("make", [eg.asarray, eg.Variable])
@pytest.mark.parametrize("statement", ["u[0][1] = 5", "u[0][:1] = 5", "u[0][1] += 5", "u.T[0] = 5"])
def test_assignment_into_a_temporary_warns(make, statement):
    u = make(np.zeros((2, 2)))
    with pytest.warns(UserWarning, match=r"temporary.*u\[i, j\]") as caught:
        exec(statement, {"u": u})
    assert [warning.filename for warning in caught] == ["<string>"]
    assert not u.any()


def test_assignment_into_a_tensor_that_is_held_is_silent():
    u = eg.zeros((2, 2))
    row, listed, holder, namespace = u[0], [u[0]], SimpleNamespace(row=u[0]), {"row": u[0]}
    row[1] = 5
    listed[0][1] = 5
    holder.row[0] = 0
    holder.row.__setitem__(1, 5)
    exec("row[1] = 5", namespace)
    u[0, 1] += 5
    assert [x.tolist() for x in (row, listed[0], holder.row, namespace["row"], u[0])] == [[0, 5]] * 5


VIEWS = ["u[0]", "u[:, 1:]", "u.T", "u.reshape(-1)", "u.swapaxes(0, 1)", "u.transpose(1, 0)[0]"]
UPDATES = ["v[0] = 5", "v += 1", "v[0] = [1.0][0]; v[-1] = 2; v *= 2", "np.add(v, 1, out=v)"]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("update", UPDATES)
def test_an_updated_view_that_is_dropped_unread_warns_once_at_its_update(view, update):
    u = eg.zeros((2, 2))
    with pytest.warns(UserWarning, match="this update is lost") as caught:
        exec(f"v = {view}\n{update}\ndel v", {"u": u, "np": np})
    assert [(warning.filename, warning.lineno) for warning in caught] == [("<string>", 2)]
    assert not u.any()


@pytest.mark.parametrize(
    "program",
    [
        "u[0] += 1",
        "u[0, 1:] *= 2",
        "v = u[0]; v += 1; u[0] = v",
        "v = u[0]; v += 1; u + v",
        "v = u[0]; v += 1; assert eg.asarray(v) is v and type(v) is eg.Tensor",
        "v = u[0]; v += 1; assert eg.astype(v, u.dtype, copy=False) is v",
        "v = u[0]; v[0] = 1; assert repr(v).startswith('<Tensor')",
        "v = u[0]; v += 1; v.sum(); v += 1",  # a loop's last update is often unread
        "v = u[0].copy(); v += 1",
        "v = u[0, 0]; v += 1",
        "v = u + 1; v += 1",
        "eg.function(lambda x: x[0].__iadd__(1))(u)",
        "eg.grad(lambda x: x[0].__imul__(2).sum())(u)",
    ],
)
def test_an_update_that_is_used_or_not_of_a_view_is_silent(program):
    with warnings.catch_warnings(record=True, action="always") as caught:
        exec(f"{program}\nv = None", {"u": eg.zeros((2, 2)), "eg": eg})
    assert caught == []


def test_an_augmented_item_assignment_is_not_watched(monkeypatch):
    watched = []
    monkeypatch.setattr(lost_updates, "watch", watched.append)
    u = eg.zeros((2, 2))
    holder = SimpleNamespace(row=u[0])
    u[0] += 1
    u[1:] *= 2
    holder.row += 1
    assert [view is holder.row for view in watched] == [True]
