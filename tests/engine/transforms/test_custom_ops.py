import os
import sys
import threading

import numpy as np
import pytest

import eagre as eg


def test_a_closure_with_attributes_becomes_an_op(either_mode):
    table = np.arange(100_000.0)

    @eg.custom_op
    def look_up(indices, *, scale, offsets):
        return table[indices] * scale + sum(offsets)

    found = look_up([1, 99_999], scale=2, offsets=[1, 2])
    assert (found.shape, found.dtype, found.tolist()) == ((2,), eg.float64, [5, 200_001])
    assert found.provenance.op == "look_up" and "look_up" in either_mode.list_kernels("CPU:1")


def test_a_function_from_a_notebook_cell_works(ctx):
    cell = {"__name__": "__main__", "np": np}
    exec("def helper(x): return np.cumsum(x)\ndef running(x): return helper(x) + 1", cell)
    assert eg.custom_op(cell["running"])([1, 2, 3]).tolist() == [2, 4, 7]


def test_a_loader_runs_in_the_scoped_device(ctx):
    pid = eg.custom_op(pure=False)(lambda: os.getpid())
    with eg.device("CPU:1"):
        assert pid().item() == ctx.status()[1].pid


def test_several_outputs_are_declared_by_count_or_by_infer(either_mode):
    assert [t.tolist() for t in eg.custom_op(outputs=2)(np.divmod)([7], [2])] == [[3], [1]]
    assert [t.tolist() for t in eg.custom_op(infer=lambda x, y: (x, x))(np.divmod)([7], [2])] == [[3], [1]]
    with pytest.raises(eg.errors.InvalidArgumentError, match="returned 2 outputs, not 1"):
        eg.custom_op(np.divmod)([7], [2]).numpy()


def test_an_inferred_spec_is_answered_at_once_and_checked_later(ctx, tmp_path):
    @eg.custom_op(infer=lambda x, gate: eg.TensorSpec((), x.dtype))
    def gated(x, gate):
        for _ in range(3000):
            if os.path.exists(gate):
                break
            threading.Event().wait(0.01)
        return x

    result = gated([1.0, 2.0], gate=str(tmp_path / "open"))
    assert (result.shape, result.dtype, result.ready()) == ((), eg.float32, False)
    (tmp_path / "open").touch()
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"\(2,\) float32, but \(\) float32 was declared"):
        result.numpy()


def test_an_error_in_infer_waits_for_the_read(ctx):
    def refuse(x):
        raise ValueError("no vectors")

    result = eg.custom_op(infer=refuse)(np.negative)([1])
    with pytest.raises(eg.errors.InvalidArgumentError, match="no vectors"):
        result.numpy()


def test_a_kernels_exception_keeps_its_type_and_both_stacks(ctx):
    class Unusual(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    @eg.custom_op
    def broken(x, how):
        if how == "exit":
            sys.exit(3)
        raise KeyError("absent") if how == "key" else Unusual(1, 2)

    for how, wanted in (("key", KeyError), ("own", Unusual), ("exit", RuntimeError)):
        with pytest.raises(wanted) as caught:
            (broken(1, how=how) + 1).numpy()
        assert isinstance(caught.value, eg.errors.OpError) and caught.value.op == "broken"
        assert "in broken" in str(caught.value) and "broken(1, how=how)" in str(caught.value)


@pytest.mark.parametrize("wrap", [lambda op: op, eg.function], ids=["eager", "traced"])
def test_a_kernel_can_neither_change_nor_share_a_tensor(ctx, wrap):
    kept = []

    @wrap
    @eg.custom_op
    def hoard(x):
        kept.append(x)
        return kept[0]

    x = eg.ones(100_000)
    with pytest.raises(ValueError, match="read-only"):
        eg.custom_op(lambda x: x.fill(0))(x).numpy()
    first = hoard(x)
    x += 1  # would write into the buffer that the kernel has kept
    first += 5
    assert eg.max(hoard(x)).item() == 1 and x[0].item() == 2


def test_misuse_raises_at_the_call(ctx):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to a device"):
        eg.custom_op(lambda: lock)()
    with pytest.raises(TypeError, match="by position"):
        eg.custom_op(np.add)(1, other=eg.ones(1))
    with pytest.raises(TypeError, match="TensorSpec"):
        eg.custom_op(infer=lambda x: x.shape)(np.negative)([1])


@pytest.mark.gpu
def test_each_type_of_device_has_its_own_kernel(gpu):
    op = eg.custom_op(lambda x: x + 1)
    with eg.device("GPU:0"):
        assert op(0).device.endswith("CPU:0")
        gpu.soft_device_placement = False
        with pytest.raises(eg.errors.InvalidArgumentError, match="register_kernel"):
            op(0)
        op.register_kernel("GPU", lambda x: x + 2)
        assert op(0).item() == 2
    with eg.device("CPU:0"):
        assert op(0).item() == 1


def test_strings_are_python_text(ctx):
    words = eg.asarray(["", "naïve ☃", "x" * 1000])
    assert words.dtype == eg.string and (words + "!").tolist()[:2] == ["!", "naïve ☃!"]
    assert (words.cpu(1) == "").tolist() == [True, False, False] and words[1].item() == "naïve ☃"
    assert eg.custom_op(np.strings.upper)(words)[1].item() == "NAÏVE ☃"
