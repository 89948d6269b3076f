"""Semidefinite covariances: densities on the support, conditioning, sampling and validity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from tests import oracle
from tests.helpers import FORMS, assert_close, random_gaussian
from tests.operations import inner

KEY = jax.random.key(0)
ROOT = np.array([[1, 0], [2, 0], [0, 0], [1, 3], [-1, 1.5]])
MEAN = np.array([0.5, -1, 2, 0, 1])
ON_SUPPORT = MEAN + ROOT @ [0.5, -0.25]
SINGULAR_FORMS = ["covariance", "cholesky", "low_rank"]


def singular(form, root=ROOT):
    if form == "covariance":
        return gj.Gaussian(MEAN, jnp.dot(root, root.T, precision="highest"))
    if form == "cholesky":
        return gj.CholeskyGaussian(MEAN, jnp.pad(root, ((0, 0), (0, 3))))
    return gj.LowRankGaussian(MEAN, root, np.zeros(5))


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_density_follows_scipy(form):
    x = ON_SUPPORT + np.array([[0, 0, 0, 0, 0], [0, 0.1, 0, 0, 0], [0, 0, 0.01, 0, 0]])
    result, dense = gj.log_prob(singular(form), x, allow_singular=True), (MEAN, ROOT @ ROOT.T)
    assert_close(result[0], oracle.singular_log_prob(dense, ON_SUPPORT))
    assert result[1:].tolist() == [-np.inf, -np.inf]
    seen = np.array([True, True, True, False, False])
    masked = gj.log_prob(
        singular(form), np.where(seen, ON_SUPPORT, np.nan), seen, allow_singular=True
    )
    assert_close(masked, oracle.singular_log_prob(oracle.seen(dense, seen), ON_SUPPORT[seen]))


def test_diagonal_density_on_its_support():
    g = gj.DiagonalGaussian([0, 1], [1, 0])
    result = gj.log_prob(g, [[0, 1], [0, 2], [0, np.nan]], allow_singular=True)
    np.testing.assert_allclose(result, [-0.5 * np.log(2 * np.pi), -np.inf, np.nan], rtol=1e-6)


def test_rtol_decides_the_rank_and_an_indefinite_matrix_still_fails():
    g = gj.Gaussian([0, 0], [[1, 0.999], [0.999, 1]])
    assert_close(gj.log_prob(g, [1, 1], allow_singular=True), gj.log_prob(g, [1, 1]), 1e-4)
    rank_one = oracle.singular_log_prob((np.zeros(2), np.ones((2, 2))), np.ones(2))
    assert_close(gj.log_prob(g, [1, 1], allow_singular=True, rtol=0.01), rank_one, 1e-3)
    with pytest.raises(gj.NotPositiveDefiniteError):
        gj.log_prob(gj.Gaussian([0, 0], [[1, 2], [2, 1]]), [0, 0], allow_singular=True)


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_conditioning(form):
    g, dense = singular(form), (MEAN, ROOT @ ROOT.T)
    wanted = oracle.condition(dense, [0], ON_SUPPORT[:1])
    assert_close(gj.condition(g, [0], ON_SUPPORT[:1]), wanted)
    determined = gj.condition(g, [0, 3], ON_SUPPORT[[0, 3]])
    assert_close(determined, (ON_SUPPORT[[1, 2, 4]], np.zeros((3, 3))))
    with pytest.raises(gj.NotPositiveDefiniteError):
        gj.condition(g, [1, 0], ON_SUPPORT[[1, 0]])
    given, values = [1, 0, 2], ON_SUPPORT[[1, 0, 2]]
    posterior, log_prob = gj.condition(g, given, values, allow_singular=True, return_log_prob=True)
    assert type(posterior) is type(g)
    assert_close(posterior, oracle.marginal(wanted, [2, 3]))
    assert_close(log_prob, oracle.singular_log_prob(oracle.marginal(dense, given), values))


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_draws_lie_on_the_support(form):
    draws = np.asarray(gj.sample(KEY, singular(form), (20_000,)))
    assert (draws[:, 2] == 2).all()
    assert_close((draws - MEAN) @ ROOT @ np.linalg.pinv(ROOT), draws - MEAN)
    assert_close(np.cov(draws.T), ROOT @ ROOT.T, 0.03)


def test_one_singular_element_leaves_the_others_draws_alone():
    g = random_gaussian(np.random.default_rng(0), "covariance", (130,), 5)
    mixed = gj.Gaussian(g.mean, g.cov.at[129].set(ROOT @ ROOT.T))
    draws = gj.sample(KEY, mixed)
    np.testing.assert_array_equal(draws[:129], gj.sample(KEY, g)[:129])
    assert draws[129, 2] == g.mean[129, 2]


@pytest.mark.parametrize("form", SINGULAR_FORMS)
def test_derivatives_along_perturbations_that_keep_the_rank(form, x64):
    direction = np.array([[1, 0], [-1, 0], [0, 0], [2, 1], [0.5, -2]])

    @jax.jit
    @jax.value_and_grad
    def loss(root):
        g = singular(form, root)
        density = gj.log_prob(g, MEAN + root @ np.array([0.5, -0.25]), allow_singular=True)
        return density + jnp.sin(gj.sample(KEY, g, (3,))).sum()

    ahead, behind = (loss(ROOT + h * direction)[0] for h in (1e-6, -1e-6))
    assert_close(inner(loss(ROOT)[1], direction), (ahead - behind) / 2e-6, 1e-6)


def test_the_derivative_of_draws_when_a_repeated_coordinate_moves():
    def covariance(t):
        root = jnp.array([[1, 0], [2, t], [1, 3]])
        x = gj.sample(KEY, gj.Gaussian(np.zeros(3), root @ root.T), 100_000)
        return jnp.mean(x[:, 1] * x[:, 2])

    np.testing.assert_allclose(jax.grad(covariance)(0.0), 3, rtol=0.02)


def test_a_low_rank_form_without_factors():
    def density(diag):
        return gj.log_prob(gj.LowRankGaussian([0, 0], np.zeros((2, 0)), diag), [1, 2])

    assert_close(jax.grad(density)(jnp.ones(2)), np.array([0, 1.5]))


@pytest.mark.parametrize("form", FORMS)
def test_is_valid_in_every_form(form):
    g = random_gaussian(np.random.default_rng(0), form, (3,), 3)
    spoiled = jax.tree.map(lambda x: x.at[1, -1].set(np.nan) if x is not g.mean else x, g)
    assert (
        jax.jit(gj.is_valid)(spoiled).tolist()
        == gj.is_valid(spoiled).tolist()
        == [True, False, True]
    )


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_is_valid_checks_the_whole_matrix_in_any_units(unit):
    verdicts = [
        (True, np.zeros((3, 3))),
        (True, np.ones((3, 3))),
        (True, np.diag([1, 0, 1])),
        (False, np.diag([1, -1e-9, 1])),
        (False, [[0, 0.1, 0], [0.1, 1, 0], [0, 0, 1]]),
        (False, [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]),
        (False, [[1, 1.01, 0], [1.01, 1, 0], [0, 0, 1]]),
    ]
    units = np.array([unit, 1, 1 / unit])
    cov = np.array([cov for _, cov in verdicts]) * np.outer(units, units)
    assert gj.is_valid(gj.Gaussian(np.zeros(3), cov)).tolist() == [valid for valid, _ in verdicts]
