"""Errors name their cause, and one bad batch element spoils no other."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import gaussjax as gj
from tests.helpers import FORMS, assert_close, covariances, random_gaussian

G = gj.Gaussian([0, 0, 0], [[4, 2, 1], [2, 3, 1], [1, 1, 2]])
MODEL = gj.LinearGaussian(np.ones((2, 3)), gj.DiagonalGaussian([0, 0], [1, 1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gj.Gaussian(0.0, 1.0), r"mean has shape \(\), expected \(\.\.\., d\)"),
        (lambda: gj.Gaussian([0, 0], [1, 1]), r"cov has shape \(2,\), expected \(\.\.\., 2, 2\)"),
        (lambda: gj.Gaussian([0, 0], [[1]]), r"cov has shape \(1, 1\)"),
        (lambda: gj.Gaussian([0, 0], [[1, 0], [1]]), "cov must be a rectangular array"),
        (
            lambda: gj.Gaussian(np.ones((2, 1)), np.ones((3, 1, 1))),
            r"mean has \(2,\), cov has \(3,\)",
        ),
        (lambda: gj.LowRankGaussian([0, 0], np.ones((3, 1)), [1, 1]), "factor has shape"),
        (lambda: gj.DiagonalGaussian([0, 0], [1]), "variance has shape"),
        (lambda: gj.CholeskyGaussian.from_unconstrained([0, 0], [0, 0]), r"raw .* \(\.\.\., 3\)"),
        (lambda: gj.Gaussian.from_samples([[1], [2]], [1, -1]), "no weight may be negative"),
        (lambda: gj.Gaussian.from_samples(np.ones((0, 2))), "needs a row"),
        (lambda: gj.LinearGaussian(np.ones((2, 3)), G), "matrix has shape"),
        (lambda: gj.condition(G, [0, 1], [1]), r"values has shape \(1,\), expected \(\.\.\., 2\)"),
        (lambda: gj.condition(G, [0, 0], [1, 1]), "indices repeats coordinate 0"),
        (lambda: gj.condition(G, [2, -1], [1, 1]), "indices repeats coordinate 2"),
        (lambda: gj.condition(G, [3], [1]), "indices holds 3, which is out of range"),
        (lambda: gj.marginal(G, np.array([-4])), "keep holds -4"),
        (lambda: gj.marginal(G, [[0]]), "expected one axis"),
        (lambda: gj.log_prob(G, [1]), "x has shape"),
        (lambda: gj.log_prob(G, [1, 1, 1], [True]), "observed has shape"),
        (lambda: gj.log_prob(G.broadcast((2,)), np.ones((4, 3))), r"g has \(2,\), x has \(4,\)"),
        (lambda: gj.kl(G, MODEL.noise), "p has 3 coordinates and q has 2"),
        (lambda: gj.predict(MODEL.noise, MODEL), "model.matrix has shape"),
        (lambda: gj.update(G, MODEL, [1, 2, 3]), "y has shape"),
        (lambda: gj.expected_gram(G), "the sum runs over its last axis"),
        (lambda: gj.expected_gram(G.broadcast((2,)), [1, 2, 3]), "weights has shape"),
        (lambda: gj.linalg.inverse(np.ones((2, 3))), r"a has shape \(2, 3\)"),
        (lambda: gj.linalg.solve(G.cov, [1, 2, 3]), "a vector is b"),
    ],
)
def test_wrong_shapes_and_indices(call, message):
    for wrapped in call, jax.jit(call):
        with pytest.raises(ValueError, match=message):
            wrapped()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gj.condition(G, [True, False, True], [1, 1]), "got booleans"),
        (lambda: gj.condition(G, [0, True], [1, 1]), "got booleans"),
        (lambda: gj.marginal(G, [0.0]), "keep must be integers"),
        (lambda: gj.log_prob(G, [1, 1, 1], [1, 0, 1]), "observed must be boolean"),
        (lambda: gj.condition_masked(G, [1, 1, 1], None), "observed must"),
        (lambda: gj.log_prob(G, [1j, 1, 1]), "x must hold real numbers"),
        (lambda: gj.Gaussian(["a"], [[1]]), "mean must hold real numbers"),
        (lambda: gj.entropy((G.mean, G.cov)), "g must be a Gaussian of any form, got tuple"),
        (lambda: gj.kl(gj.Gamma(1, 1), G), "q must be a Gamma"),
        (lambda: gj.predict(G, G), "model must be a LinearGaussian"),
    ],
)
def test_wrong_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()


CALLS = {
    "condition": lambda g: gj.condition(g, [0], [1.0], return_log_prob=True),
    "condition_masked": lambda g: gj.condition_masked(g, [1.0, 2.0], [True, False]),
    "log_prob": lambda g: gj.log_prob(g, [1.0, 2.0]),
    "sample": lambda g: gj.sample(jax.random.key(0), g),
    "inverse": lambda g: gj.linalg.inverse(g.cov),
    "cholesky": lambda g: gj.linalg.cholesky(g.cov),
}
BAD = {
    "not positive definite": [[1, 2], [2, 1]],
    "not finite": [[np.inf, 0], [0, 1]],
    "holds NaN": [[1, np.nan], [np.nan, 1]],
    "not symmetric": [[1, 0.5], [0, 1]],
}


def batch_with(bad):
    cov = covariances(np.random.default_rng(0), (5,), 2)
    cov[[2, 4]] = bad
    return gj.Gaussian(np.zeros((5, 2)), cov)


@pytest.mark.parametrize("cause", BAD)
@pytest.mark.parametrize("name", CALLS)
def test_a_plain_call_names_the_first_bad_element(name, cause):
    with pytest.raises(gj.NotPositiveDefiniteError, match=rf"batch index 2 .*{cause}.*jax\.jit"):
        CALLS[name](batch_with(BAD[cause]))


@pytest.mark.parametrize("backend", [None, "library", "portable"])
@pytest.mark.parametrize("name", CALLS)
def test_under_transformations_only_the_bad_elements_are_nan(name, backend):
    def total(g):
        result = CALLS[name](g)
        return sum(leaf.sum() for leaf in jax.tree.leaves(result)), result

    with gj.backends.use(backend):
        function = jax.jit(jax.grad(total, has_aux=True))
        clean = function(batch_with(np.eye(2)))
        for bad in list(BAD.values())[:3]:
            gradient, result = function(batch_with(bad))
            assert all(np.isnan(leaf[2::2]).all() for leaf in jax.tree.leaves(result))
            assert np.isnan(gradient.cov[2::2]).any(axis=(1, 2)).all()
            good = jax.tree.map(lambda x: x[np.array([0, 1, 3])], ((gradient, result), clean))
            assert_close(*map(jax.tree.leaves, good))


@pytest.mark.parametrize(
    "g",
    [
        gj.Gaussian([0, 0], [[2, 2], [2, 2]]),
        gj.CholeskyGaussian([0, 0], [[1, 0], [3, 0]]),
        gj.PrecisionGaussian([0, 0], [[1, 2], [2, 1]]),
        gj.LowRankGaussian([0, 0], [[1], [2]], [0, 0]),
        gj.LowRankGaussian([0, 0], [[1], [2]], [-0.1, 1]),
        gj.DiagonalGaussian([0, 0], [1, 0]),
    ],
    ids=lambda g: type(g).__name__,
)
def test_every_form_refuses_what_it_cannot_factorise(g):
    with pytest.raises(gj.NotPositiveDefiniteError, match=r"^g has ") as error:
        gj.log_prob(g, [0, 0])
    assert ("allow_singular" in str(error.value)) == gj.is_valid(g)
    with pytest.raises(gj.NotPositiveDefiniteError):
        gj.condition_masked(g, [0, 0], [True, True], return_log_prob=True)


@pytest.mark.parametrize("form", FORMS)
def test_nan_in_the_data_shows_and_is_no_matrix_error(form):
    g = random_gaussian(np.random.default_rng(0), form, (), 3)
    posterior, log_prob = gj.condition(g, [0], [[np.nan], [1]], return_log_prob=True)
    assert (
        np.isnan(log_prob).tolist()
        == np.isnan(posterior.mean).all(axis=1).tolist()
        == [True, False]
    )


def test_an_upper_triangular_factor_is_refused():
    with pytest.raises(gj.NotPositiveDefiniteError, match="lower=True"):
        gj.CholeskyGaussian(G.mean, np.linalg.cholesky(G.cov).T)


def test_data_as_users_bring_it():
    wanted = gj.condition(G, [2, 0], jnp.array([1.0, 3.0]))
    cov = np.asarray(G.cov)
    assert np.isnan(gj.log_prob(G, np.ma.array([1, 2, 3], mask=[0, 1, 0])))

    def nullable(x):
        return pd.DataFrame(x).convert_dtypes()

    for convert in pd.DataFrame, nullable, np.ndarray.tolist, np.int64, jnp.bfloat16, np.float16:
        g = gj.Gaussian(pd.Series([0, 0, 0]), convert(cov))
        for indices in (2, 0), slice(None, None, -2), np.array([2, 0], "uint8"), jnp.array([-1, 0]):
            result = gj.condition(g, indices, pd.Series([1, 3]))
            assert result.dtype == np.float32
            assert_close(result, wanted)


@pytest.mark.parametrize("form", FORMS)
def test_nothing_everything_and_no_rows(form):
    g = random_gaussian(np.random.default_rng(0), form, (2,), 3)
    same, zero = gj.condition(g, [], [], return_log_prob=True)
    assert_close((same, zero), (g, np.zeros(2)))
    empty, log_prob = gj.condition(g, [0, 1, 2], [1, 2, 3], return_log_prob=True)
    assert (empty.dim, empty.batch_shape) == (0, (2,))
    assert_close(log_prob, gj.log_prob(g, [1, 2, 3]))
    assert gj.condition(g[:0], [1], [1]).mean.shape == (0, 2)
    assert gj.log_prob(g[0], np.ones((0, 3))).shape == (0,)
