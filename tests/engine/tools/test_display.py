"""Text and HTML of tensors, tables and graphs."""

import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import Gate, failing
from hypothesis import given
from hypothesis import strategies as st

import eagre as eg
from eagre.engine.base import drawing, html
from eagre.engine.tools import display

MARKUP = '<script>alert("&\'")</script>'


def page_of(shown):
    """The HTML as a tree, without its style. Parsing fails if anything is left unescaped."""
    page = ElementTree.fromstring(shown._repr_html_())
    page.remove(page.find("style"))
    assert page.find(".//script") is None
    return page


def words_of(element):
    return "".join(element.itertext())


def test_only_markup_passes_unescaped():
    cell = html.table([MARKUP], [[html.tag("b", MARKUP, title=MARKUP)]])
    table = ElementTree.fromstring(cell)
    assert (table.find(".//th").text, table.find(".//b").text, table.find(".//b").get("title")) == (MARKUP,) * 3


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (2000,), (300, 5), (20, 30, 40)])
def test_a_tensor_shows_its_items_as_numpy_does(ctx, shape):
    data = np.random.default_rng(0).integers(0, 10, shape)
    x = eg.asarray(data, device="CPU:1")
    items = np.array2string(data)
    assert re.fullmatch(rf"<Tensor {re.escape(str(shape))} int64 on CPU:1:\s{re.escape(items)}>", repr(x))
    page = page_of(x)
    assert page.find("pre").text == items
    assert words_of(page.find("div")).split() == f"Tensor {shape} int64 on CPU:1 ready".split()
    assert x._repr_mimebundle_() == {"text/plain": repr(x), "text/html": x._repr_html_()}


def test_only_the_edges_of_a_large_tensor_are_fetched(ctx):
    x = eg.ones((1000, 1000)).wait()
    before = ctx.get_transfer_info("CPU:0")["device_to_host"]["bytes"]
    assert "..." in repr(x)
    assert ctx.get_transfer_info("CPU:0")["device_to_host"]["bytes"] - before == 7 * 7 * 4


def test_showing_works_on_a_gpu_under_every_policy_and_scope(gpu):
    x = eg.arange(5000).gpu()
    gpu.device_policy, gpu.synchronous = "explicit", True
    with eg.device("GPU:1"):
        assert repr(x) == "<Tensor (5000,) int32 on GPU:0: [   0    1    2 ... 4997 4998 4999]>"


@pytest.mark.parametrize("size", [2, 5000])
def test_pending_tensors_share_one_wait_and_show_their_values_later(ctx, monkeypatch, size):
    with Gate(np.ones(size)) as gate, monkeypatch.context() as patch:
        x, patience = gate.tensor(), []
        patch.setattr(display, "_TIMEOUT_SECONDS", 0.3)
        patch.setattr(display, "_items", lambda t, d, items=display._items: patience.append(d._timeout) or items(t, d))
        with eg.synchronous():
            assert repr([x, x]) == f"[{', '.join([f'<Tensor ({size},) float32 on CPU:0: pending>'] * 2)}]"
        assert patience[0] == 0.3
        assert display._gave_up.keys() == {x.device}
        assert "pending" in words_of(page_of(x))
    display._gave_up.clear()
    assert "[1. 1." in repr(x)


def test_a_parallel_tensor_shows_each_component(ctx):
    pd = eg.ParallelDevice(["CPU:0", "CPU:1"])
    assert page_of(pd.pack([np.eye(2, dtype=int), np.arange(500)])).find("pre").text.splitlines() == [
        "CPU:0: [[1 0]",
        "        [0 1]]",
        "CPU:1: [  0   1   2 ... 497 498 499]",
    ]


def test_a_graph_built_by_hand_is_drawn_and_can_still_grow(ctx):
    graph = eg.Graph()
    with graph.as_default():
        x = eg.placeholder(eg.float32, (2,))
        y = -x
    assert [box.find("text").text for box in page_of(graph).iter("g")] == ["input_0", "negative"]
    with graph.as_default():
        z = y * 2
    assert graph.run(z, {x: [1, 2]}).tolist() == [-2, -4]


def test_users_text_stays_text(ctx):
    assert MARKUP in page_of(failing(MARKUP)).find("pre").text
    assert page_of(eg.asarray([MARKUP])).find("pre").text == np.array2string(np.array([MARKUP]))


def test_a_variable_shows_its_state_and_showing_is_no_use_of_it(ctx):
    v = eg.Variable.uninitialized((2,), eg.float32)
    assert repr(v) == "<Variable (2,) float32 on CPU:0: uninitialized>"
    assert repr(v.assign([1, 2])) == "<Variable (2,) float32 on CPU:0: [1. 2.]>"
    assert "failed" in words_of(page_of(v.assign(failing("planted"))))


def test_printing_inside_a_trace_records_nothing(ctx):
    large, shown = eg.ones(5000), []
    traced = eg.function(lambda x: shown.extend(map(repr, (x, large))) or x + 1)
    assert [node.op for node in traced.get_concrete_function(eg.ones(2)).graph.nodes] == ["add"]
    assert shown[0].endswith(": traced>")
    assert "[1. 1. 1. ... 1. 1. 1.]" in shown[1]


def test_an_item_that_cannot_be_printed_raises_nothing(ctx):
    with np.printoptions(formatter={"all": lambda item: 1 / 0}):
        assert "cannot be shown: ZeroDivisionError" in repr(eg.ones(2))


def test_the_status_is_a_table(gpu):
    eg.ones(2).gpu().wait()
    status = gpu.status()
    rows = [[words_of(cell) for cell in row] for row in page_of(status).iter("tr")]
    assert rows[0] == repr(status).splitlines()[0].split()
    assert [row[0] for row in rows[1:]][::2] == ["CPU:0", "GPU:1 simulated"]
    assert rows[2][2:5] == ["running", "unix", str(status[1].pid)]


def test_a_graph_is_a_drawing_and_a_table(ctx):
    def halves(x):
        left, right = eg.split(x, 2)
        with eg.device("CPU:1"):
            return left * right

    halves.__name__ = MARKUP
    with eg.collect_graphs() as graphs:
        eg.function(halves)(eg.ones(4))
    (graph,) = graphs
    page = page_of(graph)
    assert graph.name in words_of(page)
    assert [box.find("text").text for box in page.iter("g")] == ["input_0", *(node.op for node in graph.nodes)]
    assert [words_of(cell) for cell in list(page.iter("tr"))[-1]][3:] == ["(2,) float32", "CPU:1"]
    assert re.search(r"\n  multiply_\d+ = multiply\(.*\): \(2,\) float32 on CPU:1$", repr(graph))


def test_a_large_graph_is_not_drawn(ctx):
    def chain(x):
        for _ in range(1100):
            x = -x
        return x

    page = page_of(eg.function(chain).get_concrete_function(eg.TensorSpec((2,), eg.float32)).graph)
    assert (page.find(".//svg"), len(page.findall(".//tbody/tr"))) == (None, 1000)
    assert "1,100 ops" in words_of(page)


@given(st.lists(st.lists(st.integers(0, 99), max_size=3), min_size=1, max_size=20))
def test_boxes_stay_apart_inside_the_picture_and_below_their_sources(choices):
    sources = [tuple(choice % key for choice in chosen if key) for key, chosen in enumerate(choices)]
    boxes = {key: drawing.Box("x" * 3 * key, "", "", sources[key]) for key in range(len(choices))}
    picture = ElementTree.fromstring(html.tag("div", drawing.draw(boxes))).find("svg")
    places = [[int(rect.get(name)) for name in ("x", "y", "width", "height")] for rect in picture.iter("rect")]
    for key, (x, y, width, height) in enumerate(places):
        assert 0 <= x < x + width <= int(picture.get("width"))
        assert 0 <= y < y + height <= int(picture.get("height"))
        assert all(places[source][1] + height < y for source in sources[key])
    for left, right in itertools.combinations(sorted(places), 2):
        assert left[1] != right[1] or left[0] + left[2] < right[0]
