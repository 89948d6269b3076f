"""Every operation, in every form and dtype, against the oracle and under every transformation."""

import itertools

import chex
import jax
import numpy as np
import pytest

import gaussjax as gj
from tests.helpers import FORMS, TOLERANCE, assert_close, exhaustive
from tests.operations import OPERATIONS, Differences, actual, expected, random_inputs

every_operation = pytest.mark.parametrize("name", OPERATIONS)
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True)
def _strict(x64):
    """With float64 enabled, a stray constant would widen float32 results."""


@pytest.mark.parametrize("dtype", ["float32", exhaustive("float64")])
@every_form
@every_operation
def test_values_plain_and_under_jit_of_vmap(name, form, dtype):
    inputs, observed = random_inputs(form, 3, dtype=dtype)
    wanted = expected(name, inputs, observed)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        for function in actual(name), jax.jit(jax.vmap(actual(name))):
            result = function(inputs, observed)
            assert_close(result, wanted, TOLERANCE[dtype])
            chex.assert_type(jax.tree.leaves(result), np.dtype(dtype))


@pytest.mark.parametrize("form", [FORMS[0], *map(exhaustive, FORMS[1:])])
@every_operation
def test_derivatives_to_second_order(name, form):
    inputs, observed = random_inputs(form, 3, dtype="float64")
    d = Differences(name, inputs, observed)
    first, second = jax.jit(lambda x: jax.jvp(d.reverse(d.loss, d.u), (x,), (d.v,)))(inputs)
    assert_close(first, d.first, 1e-6)
    # Where it is zero, differences leave rounding in proportion to the function's size.
    assert_close(np.array([second, first]), np.array([d.second, d.first]), 2e-4)


@every_form
@every_operation
def test_float32_gradient_with_shared_matrices(name, form):
    inputs, observed = random_inputs(form, 3, shared=True)
    d = Differences(name, inputs, observed)
    assert_close(jax.jit(d.reverse(d.loss, d.u))(inputs), d.first, 2e-4)


@pytest.mark.parametrize(
    ("batch", "d", "dtype", "shared"),
    [
        (37, 19, "float32", False),
        (2, 35, "float64", False),
        exhaustive(70, 26, "float32", True),
    ],
)
@pytest.mark.parametrize("form", [FORMS[0], *map(exhaustive, FORMS[1:4])])
@pytest.mark.parametrize("name", ["condition", "condition_masked", "kl", "update", "product"])
def test_values_and_gradients_of_larger_matrices(name, form, batch, d, dtype, shared):
    inputs, observed = random_inputs(form, batch, d, dtype, shared)
    differences = Differences(name, inputs, observed)
    slope = differences.reverse(differences.loss, differences.u)
    both = jax.jit(lambda x: (actual(name)(x, observed), slope(x)))(inputs)
    assert_close(both[0], expected(name, inputs, observed), TOLERANCE[dtype])
    assert_close(both[1], differences.first, 2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("form", "other_form"), list(itertools.permutations(FORMS, 2)))
def test_every_pair_of_forms(form, other_form):
    names = ["kl", "predict", "joint", "update", "reverse", "product"]
    inputs, observed = random_inputs(form, 3, dtype="float64", other_form=other_form)
    results = jax.jit(lambda *xs: [actual(name)(*xs) for name in names])(inputs, observed)
    for name, result in zip(names, results, strict=True):
        assert_close(result, expected(name, inputs, observed), TOLERANCE["float64"])


@every_form
def test_result_types(form):
    inputs, observed = random_inputs(form, 3)
    own = type(inputs.g)
    propagated = own if form == "cholesky" else gj.Gaussian
    updated = own if form in ("cholesky", "precision") else gj.Gaussian

    def result(name):
        return jax.eval_shape(OPERATIONS[name][0], inputs, observed)

    assert type(result("condition")[0]) is type(result("marginal")) is own
    assert type(result("conditional").noise) is type(result("call")) is own
    assert type(result("condition_masked")[0]) is (gj.Gaussian if form == "precision" else own)
    assert {type(result(name)) for name in ("affine", "predict", "joint")} == {propagated}
    assert type(result("reverse")[0]) is type(result("reverse")[1].noise) is propagated
    assert type(result("update")[0]) is updated
    assert type(result("product")[0]) is (own if form == "diagonal" else updated)
