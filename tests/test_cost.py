"""Memory, compilations and arithmetic grow no faster than the job needs. Nothing is timed."""

import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax._fusion.ir.program import is_factorisation, longest_axis
from tests import oracle
from tests.helpers import DENSE_FORMS, FORMS, assert_close, random_gaussian, temporary_bytes

ROWS = 100_000
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts a CPU's memory")


@pytest.mark.parametrize(("components", "d"), [((20, 1), 16), ((), 64)])
@pytest.mark.parametrize("form", FORMS[:4])
def test_masked_densities_store_no_matrix_for_each_row(form, components, d):
    g = random_gaussian(np.random.default_rng(0), form, components, d)
    x, observed = (jax.ShapeDtypeStruct((ROWS, d), dtype) for dtype in ("float32", bool))
    moved = 5 * x.size + 4 * ROWS * int(np.prod(components))

    def loss(*arguments):
        return jax.nn.logsumexp(gj.log_prob(*arguments).reshape(-1, ROWS), axis=0).sum()

    for function in gj.log_prob, jax.grad(loss):
        assert temporary_bytes(function, g, x, observed) <= 4 * moved


@pytest.mark.parametrize("form", FORMS)
def test_plain_calls_with_new_indices_compile_nothing_more(form):
    rng = np.random.default_rng(0)
    g, values = random_gaussian(rng, form, (), 12), rng.standard_normal(4).astype("float32")
    compilations = []

    def count(event, seconds, **_):
        compilations.extend([event] * ("backend_compile" in event))

    dense = oracle.dense(g)
    jax.monitoring.register_event_duration_secs_listener(count)
    for number in range(100):
        given = rng.permutation(12)[:4].tolist()
        assert_close(gj.condition(g, given, values), oracle.condition(dense, given, values))
        assert_close(gj.marginal(g, given), oracle.marginal(dense, given))
        if number == 0:
            assert compilations
            compilations.clear()
    jax.monitoring.unregister_event_duration_listener(count)
    assert compilations == []


@pytest.mark.parametrize(("d", "outputs"), [(300, 1), (170, 10)])
@pytest.mark.parametrize("form", DENSE_FORMS[:2])
def test_an_update_by_few_outputs_is_quadratic(form, d, outputs):
    rng = np.random.default_rng(0)
    prior, noise = (random_gaussian(rng, form, (), size) for size in (d, outputs))
    matrix, y = rng.standard_normal((outputs, d)) / d**0.5, rng.standard_normal(outputs)
    model = gj.LinearGaussian(matrix, noise)
    (plan,) = gj.backends.explain(gj.update, prior, model, y)
    for step in plan.program.steps:
        if is_factorisation(step):
            assert longest_axis(step.invars[:1]) <= outputs
        if step.primitive.name == "dot_general":
            assert min(v.aval.size for v in (*step.invars, *step.outvars)) <= d * outputs
    wanted = oracle.update(oracle.dense(prior), matrix, oracle.dense(noise), y)
    assert_close(gj.update(prior, model, y), wanted)


def test_a_draw_at_rank_one_short_stays_on_its_support():
    d = 400
    root = np.random.default_rng(0).standard_normal((d, 2 * d))
    root -= root.mean(axis=0)
    draws = gj.sample(jax.random.key(0), gj.Gaussian(np.zeros(d), root @ root.T / (2 * d)), 500)
    assert abs(draws.var() - 1) < 0.02
    assert np.abs(draws.mean(axis=1)).max() < 1e-3
