"""Each draw gives NumPy's numbers for the same seed, and leaves the stream where NumPy does."""

import numpy
import pytest
from array_oracle import Both, assert_same

import eagre as eg
import eagre.numpy as np
from eagre.engine.frontend.arrays import random

ARGUMENTS = {
    "": """exponential gumbel laplace logistic lognormal normal poisson random random_sample rayleigh standard_cauchy
        standard_exponential standard_normal tomaxint uniform""",
    "3,": "chisquare choice gamma integers pareto power randint standard_gamma standard_t weibull zipf",
    "0.3,": "geometric logseries",
    "2, 3,": "beta f noncentral_chisquare random_integers vonmises wald",
    "5, 0.3,": "binomial negative_binomial",
    "4, 5, 6,": "hypergeometric noncentral_f triangular",
    "[1, 2],": "dirichlet",
    "5, [0.25, 0.75],": "multinomial",
    "[4, 5], 3,": "multivariate_hypergeometric",
    "np.zeros(2), np.eye(2),": "multivariate_normal",
}
DRAWS = {name: f"({given} size=n)" for given, names in ARGUMENTS.items() for name in names.split()}
DRAWS |= {"rand": "(n, 2)", "randn": "(2, n)", "permutation": "(n)", "bytes": "(5)"}
DRAWS |= {"permuted": "(np.arange(n))", "shuffle": "(x[::2])"}
SOURCES = {
    "rng = np.random.default_rng(1)": numpy.random.Generator,
    "rng = np.random.Generator(np.random.Philox(2))": numpy.random.Generator,
    "rng = np.random.RandomState(3)": numpy.random.RandomState,
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_distribution(ctx, source, monkeypatch):
    monkeypatch.setattr(random, "_SMALL_IF_SHARED", 1000)
    both = Both(f"{source}; x = np.arange(3000.0)")
    names = {name for name in dir(SOURCES[source]) if name[0] != "_"}
    assert names - DRAWS.keys() <= {"bit_generator", "get_state", "seed", "set_state", "spawn"}
    for name in sorted(names & DRAWS.keys()):
        both.check(f"[rng.{name}{DRAWS[name]} for n in (3, 1500)], x, rng.random()")


def test_the_global_stream_is_shared_with_other_libraries(ctx):
    def program(xp):
        xp.random.seed(4)
        drawn = [xp.random.rand(20_000), numpy.random.rand(), xp.random.randint(9), xp.random.normal(xp.arange(3.0))]
        state = xp.random.get_state()
        drawn.append(xp.random.choice(xp.arange(9), 4, replace=False))
        xp.random.set_state(state)
        return [numpy.asarray(x).tolist() for x in (*drawn, xp.random.sample(2))]

    assert program(np) == program(numpy)


def test_a_generators_state_can_be_copied_and_spawned(ctx):
    both = Both("import copy, pickle; rng = np.random.default_rng(5); rng.random(2000)")
    both.check("[r.random(2000) for r in (copy.deepcopy(rng), pickle.loads(pickle.dumps(rng)), *rng.spawn(2), rng)]")
    both.check("rng.bit_generator.state")


@pytest.mark.parametrize("size", [5000, 100_000])
def test_a_middling_draw_from_a_shared_stream_does_not_wait_for_earlier_ops(ctx, size):
    rng, oracle = np.random.RandomState(3), numpy.random.RandomState(3)
    with eg.profile() as profile:
        drawn = rng.randn(size + 1)  # an odd number leaves one in the state
    assert not profile.summary().waits
    assert_same(
        [drawn, rng.randn(200_000), rng.randn()], [oracle.randn(size + 1), oracle.randn(200_000), oracle.randn()]
    )


def test_a_refused_draw_from_a_shared_stream_raises_at_once_and_leaves_the_stream_alone(ctx):
    rng, oracle = np.random.RandomState(3), numpy.random.RandomState(3)
    assert_same(rng.normal(0.0, 1.0, 20_000), oracle.normal(0.0, 1.0, 20_000))
    with pytest.raises(ValueError, match="scale < 0"):
        rng.normal(0.0, -1.0, 20_000)
    assert rng.rand() == oracle.rand()


def test_large_draws_are_made_on_the_device(ctx):
    assert np.random.default_rng(0).normal(size=2000).provenance.op == "numpy.random.Generator.normal"


@pytest.mark.filterwarnings("ignore:.*gather")
@pytest.mark.parametrize("make", ["RandomState", "default_rng"])
def test_a_draw_takes_sharded_parameters(sharded, make):
    chances = numpy.linspace(0, 1, 2400).reshape(6, 400)
    on_devices = np.array(chances)
    assert on_devices.sharding is not None
    ours, theirs = (getattr(library.random, make)(7) for library in (np, numpy))
    assert ours.binomial(np.full((6, 1), 50), on_devices).tolist() == theirs.binomial([[50]] * 6, chances).tolist()
    assert ours.normal(on_devices).tolist() == theirs.normal(chances).tolist()
    assert ours.random() == theirs.random()
