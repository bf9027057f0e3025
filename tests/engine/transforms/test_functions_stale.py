"""State that changes after a function was traced, or inside it: the result is right, or there is a warning."""

import copy
from types import SimpleNamespace

import pytest

import eagre as eg

pytestmark = pytest.mark.usefixtures("ctx")

USES = {
    "an operand": lambda model: model.w * 1,
    "a copy": lambda model: model.w.copy() * 1,
    "other copies": lambda model: eg.Tensor(model.w),
    "a shallow copy": lambda model: copy.copy(model.w),
    "a result": lambda model: model.w,
    "a read": lambda model: eg.asarray(model.w.tolist()),
    "a slice": lambda model: model.w[:],
    "a list of tensors": lambda model: eg.stack([model.w])[0],
    "an inner function's argument": lambda model: eg.function(lambda x: x)(model.w),
    "an inner function's capture": lambda model: eg.function(lambda: model.w * 1)(),
    "a branch": lambda model: eg.cond(eg.asarray(True), lambda: model.w * 1, lambda: eg.zeros(2)),
    "a loop's state": lambda model: eg.while_loop(lambda x: x[0] < 0, lambda x: x + 1, model.w),
    "a gradient": lambda model: eg.grad(lambda x: eg.sum(x * x) / 2)(model.w),
}


def add(model):
    model.w += 1


def assign_item(model):
    model.w[0] = 5


def replace(model):
    model.w = model.w + 1


@pytest.mark.parametrize("use", USES)
def test_any_use_of_a_captured_tensor_is_watched(use):
    model = SimpleNamespace(w=eg.ones(2))
    traced = eg.function(lambda: USES[use](model))
    assert traced().tolist() == traced().tolist() == [1, 1]
    model.w += 1
    with pytest.warns(UserWarning, match="still uses the old value of a tensor that was updated in place"):
        traced()


@pytest.mark.parametrize("change", [add, assign_item, replace, lambda model: eg.function(add_to)(model.w)])
def test_any_change_of_a_captured_tensor_warns_with_both_lines(change):
    class Model:
        @eg.function
        def scale(self, x):
            return x * self.w

    model = Model()
    model.w = eg.ones(2)
    model.scale(2)
    change(model)
    with pytest.warns(UserWarning, match=r"(?s)scale still uses the old value.*x \* self.w.*eg.Variable") as caught:
        model.scale(2)
    assert [warning.filename for warning in caught] == [__file__]


def add_to(x):
    x += 1


def test_a_change_of_a_copy_or_a_variable_does_not_warn():
    start, variable = eg.ones(2), eg.Variable(0.0)
    state = start.copy()

    @eg.function
    def step():
        local = start.copy()
        local += variable
        with eg.init_scope():
            temporary = eg.ones(2)
        return local + temporary

    step()
    state += 1
    variable += 1
    assert step().tolist() == [3, 3]


def test_graphs_and_concrete_functions_warn_of_an_update_but_may_outlive_their_tensors():
    w, inside, graph = eg.ones(1), eg.ones(1), eg.Graph()
    model = SimpleNamespace(b=eg.ones(1))
    with graph.as_default():
        inside += 1
        y = w + model.b + inside
    concrete = eg.function(lambda: w + model.b).get_concrete_function()
    del model.b
    assert (graph.run(y).item(), concrete().item()) == (4, 2)
    w += 1
    for run in (lambda: graph.run(y), concrete):
        with pytest.warns(UserWarning, match="updated in place"):
            run()


@pytest.mark.parametrize("wrap", [eg.function, lambda f: eg.function(lambda: eg.function(f)())], ids=["once", "twice"])
def test_a_seed_inside_a_function_acts_in_each_call_as_it_does_eagerly(ctx, wrap):
    def draw():
        before = eg.random.uniform()
        ctx.set_global_seed(1)
        return eg.stack([before, eg.random.uniform()])

    runs = []
    for f in (draw, wrap(draw)):
        ctx.set_global_seed(7)
        runs.append([(f().tolist(), eg.random.uniform().item()) for _ in range(3)])
    assert runs[0] == runs[1]


def test_a_seed_in_a_graphs_block_acts_once(ctx):
    with (graph := eg.Graph()).as_default():
        ctx.set_global_seed(3)
        drawn = eg.random.uniform()
    draws = [graph.run(drawn).item() for _ in range(2)]
    ctx.set_global_seed(3)
    assert draws == [eg.random.uniform().item() for _ in range(2)]


def test_a_seed_in_a_branch_and_a_setting_warn(ctx):
    with pytest.warns(UserWarning, match="set_global_seed in a branch of cond acts only while it is traced"):
        eg.function(lambda x: eg.cond(x, lambda: ctx.set_global_seed(0), lambda: None))(eg.asarray(True))
    with pytest.warns(UserWarning, match="sets synchronous only while it is traced"):
        eg.function(lambda: setattr(ctx, "synchronous", True))()


def test_a_captured_generator_goes_on_and_one_that_is_seeded_inside_and_kept_warns():
    ours, theirs, model = eg.random.Generator(2), eg.random.Generator(2), SimpleNamespace()
    traced = eg.function(lambda: ours.uniform())
    assert [traced().item(), ours.uniform().item(), traced().item()] == [theirs.uniform().item() for _ in range(3)]
    with pytest.warns(UserWarning, match="seeds a Generator and keeps it"):
        eg.function(lambda: vars(model).setdefault("generator", eg.random.Generator(0)).uniform())()
