"""Traced functions, their control flow, and graphs built by hand."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same

import eagre as eg
from eagre.engine.transforms.functions.function import MAX_TRACES

pytestmark = pytest.mark.usefixtures("ctx")

LOCAL = "/job:localhost/replica:0/task:0/device:"


def ops_run(f, *args):
    with eg.collect_graphs() as graphs:
        f(*args)
    (graph,) = graphs
    return [node.op for node in graph.nodes]


def test_a_function_is_traced_once_for_each_signature(either_mode):
    @eg.function
    def scale(tree, by=2):
        return {"scaled": [x * by for x in tree["xs"]], "note": "static", "none": None}

    for _ in range(3):
        result = scale({"xs": (eg.ones(2), np.arange(3))})
    assert [x.tolist() for x in result["scaled"]] == [[2, 2], [0, 2, 4]] and result["note"] == "static"
    assert scale({"xs": (eg.ones(2).cpu(1), np.arange(3))})["scaled"][0].device == LOCAL + "CPU:1"
    assert scale.trace_count == 1
    assert scale({"xs": (eg.ones(2), np.arange(3))}, by=2.0)["scaled"][1].dtype == eg.float32
    assert scale.trace_count == 2


def test_retracing_warns_with_the_reason_and_the_cache_is_bounded(ctx):
    shift = eg.function(lambda x, n: x + n)
    x = eg.ones(())
    with pytest.warns(UserWarning, match="argument 1 .* was 3 and is now 4") as caught:
        for n in range(MAX_TRACES + 10):
            shift.get_concrete_function(x, n)
    gc.collect()
    assert len(caught) == 1 and len(shift._traces) == MAX_TRACES


def test_variables_stay_live_and_tensors_are_captured(either_mode):
    total, offset = eg.Variable([0.0, 0.0]), eg.asarray([1.0, 2.0])
    snapshot = total.read_value()

    @eg.function
    def accumulate(x):
        before = total.read_value()
        total.assign_add(x + offset)
        total[0] += 100
        return before, total + snapshot

    accumulate(eg.ones(2))
    total.assign_sub([1, 1])
    assert eg.get(accumulate(eg.ones(2)))[0].tolist() == [101, 2]
    assert total.tolist() == [203, 5] and accumulate.trace_count == 1


def test_methods_have_traces_for_each_instance_and_do_not_keep_it():
    class Counter:
        def __init__(self, step):
            self.count, self.step = eg.Variable(0), step

        @eg.function
        def bump(self):
            return self.count.assign_add(self.step)

    one, ten = Counter(1), Counter(10)
    assert [c.bump().item() for c in (one, ten, one, Counter(5))] == [1, 10, 2, 5] and one.bump.trace_count == 1
    gone = weakref.ref(one)
    del one
    assert gone() is None


def test_functions_nest_and_may_close_over_traced_values():
    double = eg.function(lambda x: 2 * x)

    @eg.function
    def outer(x):
        return double(eg.function(lambda: x + 1)())

    assert [outer(eg.asarray(n)).item() for n in (1, 5)] == [4, 12]
    assert ops_run(outer, eg.asarray(1)) == ["add", "multiply"]


def test_each_call_draws_afresh_and_as_eager_code_would(ctx):
    def draw():
        return eg.random.normal((3,)) - eg.random.normal((3,))

    runs = []
    for f in (draw, eg.function(draw)):
        ctx.set_global_seed(7)
        runs.append([f().tolist() for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1] and any(runs[0][0])


def test_dead_and_repeated_ops_go_and_constants_are_folded():
    @eg.function
    def wasteful(x):
        eg.exp(x)
        return (eg.sin(x) + eg.sin(x)) * (eg.ones(2) + 2) + (x * 0.0) * (x * -0.0)

    x = eg.ones(2)
    np.testing.assert_allclose(wasteful(x).numpy(), [6 * np.sin(1)] * 2, rtol=1e-6)
    assert "exp" not in ops_run(wasteful, x) and ops_run(wasteful, x).count("sin") == 1
    assert ops_run(wasteful, x).count("multiply") == 4
    assert "full" in wasteful.get_compiler_ir(x)() and "full" not in wasteful.get_compiler_ir(x)(stage="optimized_hlo")


@pytest.mark.parametrize("other", ["CPU:0", "CPU:1"])
def test_a_failed_effect_fails_the_outputs_and_no_assignment_commits(other, tmp_path):
    early, late = eg.Variable(0.0), eg.Variable(0.0)
    touch = eg.custom_op(pure=False)(lambda x, path: open(path, "a").write("x"))  # noqa: SIM115

    @eg.function
    def step(x):
        early.assign_add(1)
        result = x + 1
        with eg.device(other):
            eg.assert_(x > 0, "not positive")
        touch(x, path=str(tmp_path / "log"))
        late.assign_add(1)
        return result

    assert step(eg.asarray(1.0)).item() == 2
    with pytest.raises(eg.errors.InvalidArgumentError, match="assertion failed") as caught:
        step(eg.asarray(-1.0)).numpy()
    assert 'eg.assert_(x > 0, "not positive")' in str(caught.value)
    assert "called from" in str(caught.value) and "step(eg.asarray(-1.0))" in str(caught.value)
    eg.async_clear_error()
    assert (early.item(), late.item(), (tmp_path / "log").read_text()) == (1, 1, "x")


def test_a_function_without_outputs_still_runs_its_effects():
    check = eg.function(lambda x: (eg.check_numerics(x, "bad data"), None)[1])
    assert check(eg.asarray(np.nan)) is None
    with pytest.raises(eg.errors.InvalidArgumentError, match="bad data"):
        eg.async_wait()


def test_a_shape_error_inside_waits_for_the_read():
    result = eg.function(lambda x: x @ eg.ones((3, 3)) + 1)(eg.ones((2, 2)))
    with pytest.raises(eg.errors.InvalidArgumentError, match="inner sizes differ"):
        result.numpy()


def test_misusing_a_traced_tensor_names_the_line_and_the_remedy():
    leaked = []

    @eg.function
    def branch(x):
        leaked.append(x + 1)
        assert "traced" in repr(x)
        return x if x > 0 else -x

    with pytest.raises(TypeError, match=r"(?s)return x if x > 0 else -x.*Use eg.cond"):
        branch(eg.ones(()))
    for use in (lambda t: t.numpy(), lambda t: t + eg.ones(()), lambda t: eg.function(lambda: t * 2)()):
        with pytest.raises(TypeError, match=r"(?s)outside the trace.*leaked.append\(x \+ 1\).*Return it"):
            use(leaked[0])
    with pytest.raises(TypeError, match="init_scope"):
        eg.function(lambda: eg.Variable(1.0))()
    assert eg.executing_eagerly()


def test_a_concrete_function_takes_any_size_that_its_spec_leaves_open(ctx):
    concrete = eg.function(lambda x: eg.sum(x, axis=0) + eg.constant(1.0)).get_concrete_function(
        eg.TensorSpec((None, 2), eg.float32)
    )
    assert [concrete(eg.ones((n, 2))).tolist() for n in (1, 3)] == [[2, 2], [4, 4]]
    with pytest.raises(TypeError, match="traced for other arguments"):
        concrete(eg.ones((1, 3)))
    assert concrete.name in ctx.list_function_names()
    assert "Const" in [node.op for node in ctx.get_function_def(concrete.name).nodes]
    with pytest.raises(eg.errors.NotFoundError):
        ctx.get_function_def("absent")


@pytest.mark.usefixtures("no_garbage")
def test_a_function_spans_devices_and_frees_what_it_used(ctx):
    @eg.function
    def relay(x):
        with eg.device("CPU:1"):
            y = eg.tanh(x * 2)[::-1]
        with eg.device("CPU:0"):
            return y + x, x, y[1:]

    gc.collect()
    x = eg.linspace(0, 1, 100_000)
    before = ctx.get_memory_info("CPU:0")["current"]
    total, same, rest = relay(x)
    wanted = np.tanh(x.numpy() * 2)[::-1]
    np.testing.assert_array_equal(total.numpy(), wanted + x.numpy())
    same += 1
    np.testing.assert_array_equal(rest.numpy(), wanted[1:])
    assert x[0].item() == 0
    del total, same, rest
    assert ctx.get_memory_info("CPU:0")["current"] == before


@pytest.mark.gpu
def test_collected_graphs_carry_their_placement(gpu):
    def scoped(x):
        with eg.device("CPU:0"):
            return x + eg.constant(1.0)

    with eg.collect_graphs() as inside:
        eg.function(scoped)(eg.asarray(1.0))
    with eg.collect_graphs() as around, eg.device("CPU:0"):
        eg.function(lambda x: x + eg.constant(1.0))(eg.asarray(1.0))
    for (graph,) in (inside, around):
        assert [(node.op, node.device) for node in graph.nodes] == [
            ("Const", LOCAL + "CPU:0"),
            ("add", LOCAL + "CPU:0"),
        ]


@pytest.mark.parametrize("context", ["ctx", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_function_runs_on_the_gpu_if_there_is_one(context, request):
    request.getfixturevalue(context)

    @eg.function
    def square():
        a = eg.random.uniform((2, 2))
        return a @ a

    @eg.function
    def absent():
        with eg.device("GPU:42"):
            a = eg.random.uniform((2, 2))
        return a, a @ eg.ones(eg.shape(a))

    wanted = LOCAL + ("GPU:0" if context == "gpu" else "CPU:0")
    assert [t.wait().device for t in (square(), *absent())] == [wanted] * 3


def collatz_steps(n):
    def step(state):
        n, count = state
        return eg.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return eg.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def test_control_flow_runs_eagerly_or_as_one_op(either_mode):
    traced = eg.function(collatz_steps)
    assert [f(eg.asarray(n)).item() for f in (collatz_steps, traced) for n in (1, 6)] == [0, 8, 0, 8]
    assert traced(eg.asarray(27)).item() == 111 and "while_loop" in ops_run(traced, eg.asarray(3))
    assert "driven" not in traced.get_compiler_ir(eg.asarray(1))(stage="optimized_hlo")


@pytest.mark.parametrize("other", ["CPU:0", "CPU:1"])
def test_branches_and_loops_assign_assert_and_draw(other):
    evens, draws = eg.Variable(0), eg.Variable(eg.zeros(4))

    @eg.function
    def loop(limit):
        def body(i):
            eg.cond(i % 2 == 0, lambda: (evens.assign_add(1), None)[1], lambda: None)
            with eg.device(other):
                eg.assert_(i < 4)
                drawn = eg.random.uniform(())
            draws[i] = drawn
            return i + 1

        return eg.while_loop(lambda i: (i < limit) & (evens < 100), body, 0)

    assert loop(eg.asarray(4)).item() == 4 and evens.item() == 2 and len(set(draws.tolist())) == 4
    assert ("driven" in loop.get_compiler_ir(eg.asarray(4))(stage="optimized_hlo")) == (other == "CPU:1")
    with pytest.raises(eg.errors.InvalidArgumentError, match="assertion failed"):
        loop(eg.asarray(9)).numpy()
    eg.async_clear_error()
    assert evens.item() == 2


def test_branches_and_loop_states_must_agree():
    flag = eg.asarray(True)
    with pytest.raises(TypeError, match=r"same dtypes and shapes: \(2,\) float32 and \(3,\) float32"):
        eg.function(lambda: eg.cond(flag, lambda: eg.ones(2), lambda: eg.ones(3)))()
    with pytest.raises(TypeError, match="keep the dtypes and shapes"):
        eg.function(lambda: eg.while_loop(lambda x: flag, lambda x: x / 2, 8))()


def test_an_endless_loop_can_be_cancelled():
    endless = eg.function(lambda x: eg.while_loop(lambda x: x >= 0, lambda x: x * 1, x))(eg.ones(()).wait())
    with pytest.raises(eg.errors.DeadlineExceededError):
        endless.numpy(timeout=0.3)
    eg.cancel()
    with pytest.raises(eg.errors.CancelledError):
        endless.numpy()


def test_a_graph_is_built_by_hand_and_fed():
    graph = eg.Graph()
    with graph.as_default():
        x = eg.placeholder(eg.float32, (None,))
    assert [node.op for node in graph.get_operations()] == ["Placeholder"]
    with graph.as_default():
        unused = eg.placeholder(eg.int32)
        y = eg.sum(x * 2)
    assert eg.get(graph.run({"y": y}, {x: [1, 2, 3]})) == {"y": 12}
    assert graph.run(unused, {unused: 5}).item() == 5
    with pytest.raises(ValueError, match="feeds lacks"):
        graph.run(y)
    with pytest.raises(ValueError, match="cannot feed"):
        graph.run(y, {x: [[1]]})


def piecewise(x):
    return eg.sum(eg.cond(x[0] > 0, lambda: x**3, lambda: eg.cond(x[1] > 0, lambda: 2 * x, lambda: eg.ones(2))))


@pytest.mark.parametrize(
    "gradient",
    [
        eg.grad(piecewise),
        eg.grad(eg.function(piecewise)),
        eg.function(eg.grad(piecewise)),
        eg.function(eg.grad(eg.function(piecewise)), jit_compile=True),
    ],
    ids=["eager", "around", "inside", "both and compiled"],
)
def test_gradients_pass_through_functions_and_cond(gradient):
    points = [eg.asarray(point) for point in ([1.0, 2.0], [-1.0, 2.0], [-1.0, -2.0])]
    assert [gradient(x).tolist() for x in points] == [[3, 12], [2, 2], [0, 0]]
    assert eg.grad(lambda x: eg.sum(gradient(x)))(points[0]).tolist() == [6, 12]


def test_a_traced_training_step_updates_variables():
    w = eg.Variable([1.0, -2.0])

    @eg.function
    def step():
        loss, gradient = eg.value_and_grad(lambda w: eg.sum(w * w))(w)
        w.assign_sub(0.25 * gradient)
        return loss

    assert [step().item() for _ in range(2)] == [5, 1.25] and w.tolist() == [0.25, -0.5]


def test_a_traced_loop_has_no_gradient_and_says_so():
    halve = eg.function(lambda x: eg.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    with pytest.raises(NotImplementedError, match="while_loop has no gradient rule"):
        eg.grad(halve)(eg.asarray(8.0))


def test_nested_loops_never_repeat_a_draw():
    @eg.function
    def fill():
        def draw(state):
            at, drawn = state
            drawn[at] = eg.random.uniform(())
            return at + 1, drawn

        def row(state):
            return eg.while_loop(lambda inner: inner[0] < state[0] + 3, draw, state)

        return eg.while_loop(lambda state: state[0] < 9, row, (0, eg.zeros(9)))[1]

    assert len(set(fill().tolist())) == 9


def test_threads_lose_no_traced_update():
    count = eg.Variable(0)
    bump = eg.function(lambda: count.assign_add(1))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: [bump() for _ in range(200)], range(4)))
    assert count.item() == 800


def test_an_argument_is_updated_in_place_but_a_captured_tensor_is_refused():
    captured, x = eg.zeros(2), eg.zeros(2)

    @eg.function
    def update(x):
        local = eg.asarray(captured, copy=True)
        local += 1
        x[0] = 5
        x += local

    update(x)
    with pytest.raises(TypeError, match=r"eg\.Variable"):
        eg.function(lambda x: captured.__setitem__(0, x[0]))(x)
    assert (x.tolist(), captured.tolist()) == ([6, 1], [0, 0])


def test_the_order_of_keys_is_part_of_the_signature():
    join = eg.function(lambda parts: eg.stack(list(parts.values())))
    a, b = eg.asarray(1), eg.asarray(2)
    assert [join(parts).tolist() for parts in ({"a": a, "b": b}, {"b": b, "a": a})] == [[1, 2], [2, 1]]


def test_an_unknown_size_is_checked_where_a_trace_fixed_one():
    x = eg.ones(6)
    mean = eg.function(lambda x: eg.sum(x) / x.shape[0]).get_concrete_function(eg.TensorSpec((3,), eg.float32))
    with pytest.raises(TypeError, match="traced for other arguments"):
        mean(x[x > 0])
    shrink = eg.function(lambda x: eg.while_loop(lambda x: x[0] < 3, lambda x: (x + 1)[x < 2], x))
    with pytest.raises(eg.errors.InvalidArgumentError, match=r"shape \(4,\)"):
        shrink(eg.arange(4)).numpy()


def test_the_copy_policy_judges_the_ops_inside(ctx):
    x = eg.ones(1, device="CPU:0")
    ctx.device_policy = "explicit"
    assert eg.function(lambda x: (x + 1).cpu(1) * 2)(x).item() == 4
    with pytest.raises(eg.errors.InvalidArgumentError, match="explicit"):
        eg.function(lambda x: x + x.cpu(1))(x)
    ctx.device_policy = "warn"
    with pytest.warns(UserWarning, match="add: copying an input"):
        eg.function(lambda x: x + x.cpu(1))(x)


def test_a_dropped_function_leaves_nothing_on_its_device():
    x = eg.ones(1)

    def programs_kept():
        gc.collect()
        eg.async_wait()
        return len(x._value.kind.queue.kernels)

    before = programs_kept()
    assert [eg.function(lambda x, n=n: x + n)(x).item() for n in range(3)] == [1, 2, 3]
    assert programs_kept() <= before


def test_a_generator_seeded_inside_repeats_as_it_does_eagerly():
    def draw():
        return eg.random.Generator(0).uniform(())

    traced = eg.function(draw)
    assert traced().item() == traced().item() == draw().item()


def test_no_gradient_flows_through_an_assignment():
    kept = eg.Variable(0.0)
    gradient = eg.grad(lambda x: kept.assign(x) * x)
    assert gradient(eg.asarray(3.0)).item() == eg.function(gradient)(eg.asarray(3.0)).item() == 3
    assert eg.grad(eg.function(lambda x: kept.assign(x) * x))(3.0).item() == 3


def test_an_update_of_a_captured_tensor_is_refused_even_if_it_is_returned_or_made_by_an_inner_function():
    state = {"count": eg.zeros(2)}

    def returning():
        state["count"] += 1
        return state["count"]

    @eg.function
    def increment(x):
        x += 1

    def local_copy():
        copied = state["count"].copy()
        increment(copied)
        return copied

    for update in (returning, lambda: increment(state["count"])):
        with pytest.raises(TypeError, match="updates in place a tensor that it captured"):
            eg.function(update)()
    assert_same(eg.function(local_copy)(), [1, 1])
    assert_same(state["count"], [0, 0])


def test_a_method_keeps_its_instance_while_it_is_traced_and_can_be_copied():
    class Model:
        def __init__(self):
            self.factor = 2

        @eg.function
        def scale(self, x):
            return x * self.factor

    class Slotted:
        __slots__ = ()
        scale = Model.scale

    x, model = eg.ones(2), Model()
    concrete = Model().scale.get_concrete_function(x)
    twin, method = copy.deepcopy((model, model.scale))
    twin.factor = 3
    assert [f(x).tolist() for f in (concrete, copy.copy(model.scale), method)] == [[2, 2], [2, 2], [3, 3]]
    with pytest.raises(TypeError, match="add '__weakref__' to the __slots__ of Slotted"):
        Slotted().scale(x)


def test_a_declared_float_has_the_contexts_precision(new_context):
    with new_context(default_precision=64).as_default():
        spec = eg.TensorSpec((None,), float)
        assert_same(eg.function(eg.negative).get_concrete_function(spec)(eg.ones(2)), -np.ones(2))
        assert_same(eg.custom_op(infer=lambda x: spec)(lambda x: -x)(eg.ones(2)), -np.ones(2))


def test_an_argument_that_is_updated_in_place_is_returned_as_itself_and_cannot_be_passed_twice():
    @eg.function
    def step(u, by):
        u += by
        return u * 2, u

    u = eg.ones(2)
    doubled, same = step(u, eg.ones(2))
    assert same is u and (doubled.tolist(), u.tolist()) == ([4, 4], [2, 2])
    with pytest.raises(ValueError, match="passed twice"):
        step(u, u)
    assert_same(u, [2, 2])


def test_storing_into_an_arguments_container_warns_unless_it_is_returned():
    def advance(state):
        state["u"] = state["u"] + 1
        return state

    def swap(*, pair):
        pair.reverse()

    assert_same(eg.function(advance)({"u": eg.ones(1)})["u"], [2])
    with pytest.warns(UserWarning, match=r"stores a tensor at \['u'\] of argument 0") as caught:
        eg.function(lambda state: advance(state) and None)({"u": eg.ones(1)})
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"at \[0\] of argument 'pair'"):
        eg.function(swap)(pair=[eg.ones(1), eg.ones(1)])
