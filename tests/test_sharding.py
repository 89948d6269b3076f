"""Batches sharded over four devices give the same results, sharded alike, without communication."""

import contextlib
import re

import chex
import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import gaussjax as gj
from tests.helpers import FORMS, assert_close, covariances, random_gaussian
from tests.operations import OPERATIONS, Inputs, actual, expected, random_inputs

COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


@pytest.fixture(params=["make_mesh", "make_mesh, set", "Mesh", "Mesh, set"])
def mesh(request):
    devices = jax.devices("cpu")[:4]
    if request.param.startswith("Mesh"):
        mesh = Mesh(np.array(devices), ("x",))
    else:
        mesh = jax.make_mesh((4,), ("x",), (AxisType.Explicit,), devices=devices)
    with jax.set_mesh(mesh) if request.param.endswith("set") else contextlib.nullcontext():
        yield mesh


one_mesh_of_each_kind = pytest.mark.parametrize("mesh", ["make_mesh, set", "Mesh"], indirect=True)


def shard(tree, mesh):
    def place(x):
        return jax.device_put(x, NamedSharding(mesh, P("x") if len(x) > 1 else P()))

    return jax.tree.map(place, tree)


def run_locally(function, mesh, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert not re.search(COLLECTIVES, compiled.as_text())
    result = compiled(*arguments)
    for leaf in jax.tree.leaves(result):
        if len(leaf) > 1:
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), leaf.ndim)
    return result


@pytest.mark.parametrize(
    ("form", "names"),
    [("covariance", list(OPERATIONS)), *((form, ["condition_masked"]) for form in FORMS[1:])],
)
@one_mesh_of_each_kind
def test_every_operation(mesh, form, names):
    inputs, observed = random_inputs(form, 8, d=5)

    def everything(*arguments):
        return [actual(name)(*arguments) for name in names]

    with gj.backends.use("library"):
        results = run_locally(everything, mesh, *shard((inputs, observed), mesh))
    for name, result in zip(names, results, strict=True):
        assert_close(result, expected(name, inputs, observed))


def loss(g, x):
    posterior, log_prob = gj.condition(g, [2, 0], x[..., :2], return_log_prob=True)
    return log_prob.sum() + gj.log_prob(posterior, x[..., 2:]).sum()


@pytest.mark.parametrize("mapped", [False, True])
@one_mesh_of_each_kind
def test_tiled_gradients(mesh, mapped):
    inputs, _ = random_inputs("covariance", 4 * 131, d=3)
    arguments = jax.tree.map(np.asarray, (inputs.g, inputs.x))
    gradient = jax.vmap(jax.grad(loss)) if mapped else jax.grad(loss)
    result = run_locally(gradient, mesh, *shard(arguments, mesh))
    assert_close(jax.tree.leaves(result), jax.tree.leaves(gradient(*arguments)))


def test_shared_covariance_plain_calls_and_sums(mesh):
    inputs, observed = random_inputs("covariance", 8, shared=True)
    local, sharded = jax.tree.map(np.asarray, inputs), shard(inputs, mesh)
    result = run_locally(actual("condition"), mesh, sharded, shard(observed, mesh))
    assert_close(result, expected("condition", inputs, observed))

    def summed(i: Inputs):
        sums = gj.expected_gram(i.g), gj.expected_gram(i.g, i.x.T), gj.Gaussian.from_samples(i.x)
        return jax.jit(jax.grad(loss))(i.g, i.x), sums, gj.log_prob(i.g, i.x)

    assert_close(jax.tree.leaves(summed(sharded)), jax.tree.leaves(summed(local)))


@one_mesh_of_each_kind
def test_sampling(mesh):
    g = jax.tree.map(np.asarray, random_gaussian(np.random.default_rng(0), "covariance", (8,), 3))
    draws = run_locally(lambda g: gj.sample(jax.random.key(0), g), mesh, shard(g, mesh))
    assert_close(draws, gj.sample(jax.random.key(0), g))


def test_replicated_arguments(mesh):
    a = covariances(np.random.default_rng(0), (3,), 5).astype("float32")
    assert_close(gj.linalg.inverse(jax.device_put(a, NamedSharding(mesh, P()))), np.linalg.inv(a))


def test_a_bad_element_is_named(mesh):
    a = np.where(np.arange(8) == 5, -1, 1)[:, None, None] * np.eye(2, dtype="float32")
    with pytest.raises(gj.NotPositiveDefiniteError, match="batch index 5"):
        gj.linalg.inverse(shard(a, mesh))


@pytest.mark.parametrize("shared", [False, True])
@one_mesh_of_each_kind
def test_inside_shard_map(mesh, shared):
    inputs, _ = random_inputs("covariance", 8, d=3, shared=shared)
    arguments = jax.tree.map(np.asarray, (inputs.g, inputs.x))
    specs = jax.tree.map(lambda x: P("x") if len(x) > 1 else P(), arguments)

    def local(g, x):
        return jax.lax.psum(loss(g, x), "x"), gj.condition(g, [0], x[:, :1])

    mapped = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=(P(), specs[0]))
    (value, posterior), gradient = jax.jit(jax.value_and_grad(mapped, has_aux=True))(
        *shard(arguments, mesh)
    )
    chex.assert_trees_all_close(
        jax.device_get((value, gradient)),
        jax.device_get(jax.value_and_grad(loss)(*arguments)),
        rtol=1e-4,
    )
    assert_close(posterior, gj.condition(arguments[0], [0], arguments[1][:, :1]))


@pytest.mark.parametrize(
    "spec", [P("a"), P("b", "a"), P(None, ("a", "b")), P(None, None, "a"), P()]
)
def test_any_placement_on_a_mesh_of_two_axes(spec):
    mesh = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b"))
    a = covariances(np.random.default_rng(0), (2, 4), 2).astype("float32")
    sharding = NamedSharding(mesh, spec)
    assert_close(jax.jit(gj.linalg.inverse, in_shardings=sharding)(a), np.linalg.inv(a))
    assert_close(gj.linalg.inverse(jax.device_put(a, sharding)), np.linalg.inv(a))
