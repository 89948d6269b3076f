"""`jax.export` needs no setting, though it refuses any program that calls native kernels."""

import jax
import pytest

from tests.helpers import FORMS, assert_close, exhaustive, moments
from tests.operations import OPERATIONS, actual, everything_else, expected, random_inputs

NAMES = ["condition", "condition_masked", "kl", "update", "moments"]


def exported(function, *arguments, batch):
    (length,) = jax.export.symbolic_shape(batch)
    types = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((length if len(x) > 1 else 1, *x.shape[1:]), x.dtype),
        arguments,
    )
    return jax.export.export(jax.jit(function))(*types).call


@pytest.mark.parametrize("batch", ["5", "b"])
@pytest.mark.parametrize("form", [FORMS[0], *map(exhaustive, FORMS[1:])])
def test_operations(form, batch):
    names = list(OPERATIONS) if (form, batch) == ("covariance", "b") else NAMES
    arguments = random_inputs(form, 5)
    call = exported(lambda *xs: [actual(name)(*xs) for name in names], *arguments, batch=batch)
    for name, result in zip(names, call(*arguments), strict=True):
        assert_close(result, expected(name, *arguments))


def test_the_other_functions_and_a_shared_gradient_with_a_symbolic_batch():
    def function(inputs, observed, shared):
        slope = jax.grad(lambda x: actual("log_prob_masked")(x, observed).sum())(shared).g.cov
        return jax.tree.leaves((slope, moments(everything_else(inputs, observed))))

    def arguments(batch):
        return *random_inputs("covariance", batch), random_inputs("covariance", batch, shared=True)[
            0
        ]

    call = exported(function, *arguments(5), batch="b")
    assert_close(call(*arguments(7)), jax.jit(function)(*arguments(7)))
