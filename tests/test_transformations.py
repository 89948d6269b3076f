"""Nestings of jit, vmap, scan and derivatives, and what stays shared under them."""

import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from tests import oracle
from tests.helpers import FORMS, assert_close, each, random_gaussian, temporary_bytes
from tests.operations import Differences, actual, random_inputs


@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.parametrize("inner", ["forward", "reverse"])
@pytest.mark.parametrize("shared", [False, True])
def test_second_order_in_every_mode(outer, inner, shared, x64):
    inputs, observed = random_inputs("covariance", 3, d=3, dtype="float64", shared=shared)
    d = Differences("condition", inputs, observed)
    first = jax.jit(getattr(d, inner)(d.loss, d.u))
    assert_close(jax.jit(getattr(d, outer)(first, d.v))(inputs), d.second, 2e-4)


def test_vmap_and_grad_commute():
    inputs, observed = random_inputs("covariance", 3, d=3)

    def loss(inputs, observed):
        return sum(x.sum() for x in jax.tree.leaves(actual("condition_masked")(inputs, observed)))

    batched = jax.grad(loss)(inputs, observed)
    inside = jax.vmap(jax.jit(jax.grad(loss)))(inputs, observed)
    outside = jax.grad(lambda x: jax.vmap(loss)(x, observed).sum())(inputs)
    chex.assert_trees_all_close(batched, inside, outside, atol=1e-5)
    np.testing.assert_array_equal(batched.g.cov, batched.g.cov.mT)


def test_hessian_and_checkpoint():
    g = random_gaussian(np.random.default_rng(0), "covariance", (), 3)
    hessian = jax.hessian(jax.checkpoint(lambda x: gj.log_prob(g, x)))(jnp.ones(3))
    assert_close(hessian, -np.linalg.inv(g.cov))


def test_vmap_reaches_the_same_kernel_as_a_batch():
    g = random_gaussian(np.random.default_rng(0), "covariance", (500,), 6)
    functions = gj.log_prob, jax.vmap(gj.log_prob)
    batched, mapped = (gj.backends.explain(f, g, g.mean, platform="cpu") for f in functions)
    assert repr(batched) == repr(mapped)
    assert [plan.backends for plan in mapped] == [["tiled"]]


@pytest.mark.parametrize("form", FORMS)
def test_batch_axes_broadcast(form):
    rng = np.random.default_rng(0)
    g, values = random_gaussian(rng, form, (3,), 4), rng.standard_normal((5, 1, 2))
    result = gj.condition(g, [3, 0], values)
    assert result.batch_shape == (5, 3)
    assert result.cov.shape == (1, 3, 2, 2)
    for i in range(5):
        wanted = each(lambda g, v: oracle.condition(g, [3, 0], v), oracle.dense(g), values[i])
        assert_close(result[i], wanted)


@pytest.mark.parametrize("mapped", [False, True])
def test_a_shared_covariance_is_factorised_once_and_never_copied(mapped):
    d, rows = 40, 10**6
    g = random_gaussian(np.random.default_rng(0), "covariance", (), d)
    values = jax.ShapeDtypeStruct((rows, d // 2), "float32")

    def one(g, values):
        posterior, log_prob = gj.condition(g, range(d // 2), values, return_log_prob=True)
        return posterior.mean, log_prob

    function = jax.vmap(one, (None, 0)) if mapped else one
    (plan,) = gj.backends.explain(function, g, values, platform="cpu")
    assert {
        stage.batch_shape
        for stage, *_ in plan.routes
        for step in stage.program.steps
        if step.primitive.name == "cholesky"
    } == {(1,)}
    assert temporary_bytes(function, g, values) <= 4 * values.size * 4

    def loss(g, values):
        return sum(jnp.square(x).sum() for x in function(g, values))

    assert temporary_bytes(jax.grad(loss), g, values) <= 10 * values.size * 4
    assert jax.eval_shape(lambda v: gj.condition(g, range(20), v), values).cov.shape == (1, 20, 20)


def test_mixture_regression_copies_no_factor_per_query():
    components = random_gaussian(np.random.default_rng(0), "covariance", (64,), 8)
    queries = jax.ShapeDtypeStruct((10**6, 1, 4), "float32")

    def regress(g, x):
        return gj.condition(g, range(4), x, return_log_prob=True)

    one_factor_per_query = 10**6 * 64 * 16 * 4
    assert temporary_bytes(regress, components, queries) < one_factor_per_query
    assert jax.eval_shape(regress, components, queries)[0].cov.shape == (1, 64, 4, 4)


def test_a_large_low_rank_gaussian_needs_little_memory():
    d, rng = 100_000, np.random.default_rng(0)
    g = gj.LowRankGaussian(np.zeros(d), rng.standard_normal((d, 32)), np.ones(d))
    given, x = rng.permutation(d)[: d // 2], gj.sample(jax.random.key(0), g)

    def loss(g, x):
        posterior, log_prob = gj.condition(g, given, x[given], return_log_prob=True)
        draw = gj.sample(jax.random.key(1), gj.marginal(posterior, slice(0, None, 2)))
        return log_prob + gj.log_prob(posterior, x[np.setdiff1d(np.arange(d), given)]), draw.mean()

    step = jax.jit(jax.value_and_grad(lambda *xs: sum(loss(*xs)))).lower(g, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < 5e8
    value, gradient = step(g, x)
    factor, x = np.asarray(g.factor, float), np.asarray(x, float)
    capacitance = np.eye(32) + factor.T @ factor
    quadratic = x @ x - (x @ factor) @ np.linalg.solve(capacitance, x @ factor)
    wanted = -0.5 * (quadratic + np.linalg.slogdet(capacitance)[1] + d * np.log(2 * np.pi))
    assert_close(value, wanted, 1e-4)
    chex.assert_tree_all_finite(gradient)


@pytest.mark.parametrize("form", FORMS)
def test_traced_indices_one_set_per_example(form):
    rng = np.random.default_rng(0)
    g, values = random_gaussian(rng, form, (4,), 5), rng.standard_normal((4, 2))
    indices = np.array([[4, 0], [-2, 1], [1, 1], [0, 5]])
    result = jax.vmap(gj.condition)(g, indices, values)
    assert_close(result[:2], each(oracle.condition, oracle.dense(g[:2]), indices[:2], values[:2]))
    kept = jax.vmap(gj.marginal)(g, indices)
    assert_close(kept[:2], each(oracle.marginal, oracle.dense(g[:2]), indices[:2]))
    assert all(np.isnan(leaf[2:]).all() for leaf in jax.tree.leaves((result, kept)))


def test_one_compilation_serves_every_mask():
    g = random_gaussian(np.random.default_rng(0), "covariance", (), 3)
    function = jax.jit(chex.assert_max_traces(gj.log_prob, 1))
    values = {float(function(g, jnp.ones(3), jnp.array(mask))) for mask in np.eye(3, dtype=bool)}
    assert len(values) == 3


def test_cond_tells_forms_apart():
    cov, precision = gj.Gaussian([0], [[2]]), gj.PrecisionGaussian([0], [[2]])
    assert gj.entropy(jax.lax.cond(True, lambda g: g, lambda g: g, cov)) == gj.entropy(cov)
    assert type(jax.lax.cond(True, lambda g: g, lambda g: g, precision)) is gj.PrecisionGaussian


def test_without_jit():
    with jax.disable_jit():
        assert_close(gj.linalg.inverse([[2, 0], [0, 4]]), np.diag([0.5, 0.25]))


def test_importing_changes_no_setting_and_starts_no_backend():
    program = (
        "import sys, jax; before = dict(jax.config.values); import gaussjax;"
        "assert dict(jax.config.values) == before;"
        "assert not {'scipy', 'optax', 'sklearn', 'matplotlib', 'llvmlite'} & set(sys.modules);"
        "jax.config.update('jax_num_cpu_devices', 3)"  # raises once a backend has started
    )
    subprocess.run([sys.executable, "-c", program], check=True)
