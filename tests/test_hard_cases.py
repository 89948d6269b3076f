"""Inputs that have hurt users of other libraries, in every form that can hold them."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj
from tests import oracle
from tests.helpers import DENSE_FORMS, FORMS, assert_close, each, in_form, random_gaussian
from tests.operations import inner, random_like

S2 = np.array([[2, 1], [1, 2]])
S3 = np.array([[4, 2, 1], [2, 3, 1], [1, 1, 2]])
KEY = jax.random.key(0)


def centred(form, cov):
    cov, mean = np.asarray(cov, float), np.zeros(len(cov))
    if form == "diagonal":
        return gj.DiagonalGaussian(mean, np.diag(cov))
    if form == "low_rank":
        diag = np.diag(cov) / 4
        return gj.LowRankGaussian(mean, np.linalg.cholesky(cov - np.diag(diag)), diag)
    return in_form(form, mean, cov)


@pytest.mark.parametrize("form", FORMS[:4])
def test_values_pair_with_their_indices(form):
    posterior = gj.condition(centred(form, S3), [2, 0], [1, 3])
    assert_allclose([posterior.mean, posterior.variance], [[11 / 7], [13 / 7]], rtol=1e-5)


@pytest.mark.parametrize("form", FORMS[:4])
def test_a_pattern_per_row(form):
    x = np.array([[1, np.nan], [1, 1], [np.nan, np.nan]])
    posterior, log_prob = gj.condition_masked(
        centred(form, S2), x, ~np.isnan(x), return_log_prob=True
    )
    assert_allclose(log_prob, [-1.515512, -2.720517, 0], atol=2e-6)
    assert_allclose([posterior.mean[0], posterior.variance[0]], [[1, 0.5], [0, 1.5]], rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_nan_does_not_leak_through_a_mask(form):
    g, x, observed = centred(form, np.eye(2)), jnp.array([1, np.nan]), [True, False]
    assert_allclose(jax.grad(gj.log_prob)(g, x, observed).mean, [1, 0], atol=1e-6)

    def loss(g, x):
        posterior, evidence = gj.update(g, gj.LinearGaussian(np.eye(2), g), x, observed)
        return evidence + posterior.mean.sum() + gj.condition_masked(g, x, observed).mean.sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(g, x)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients[1][1] == 0


@pytest.mark.parametrize("backend", [None, "library"])
def test_a_factor_is_never_multiplied_out(backend):
    g = gj.CholeskyGaussian([0, 0], [[1, 0], [1, 1e-4]])
    with gj.backends.use(backend):
        results = gj.condition(g, [0], [2]), gj.condition_masked(g, [2, 0], [True, False])
        for posterior in (*results, gj.condition(g, [1], [2])):
            assert_allclose([posterior.mean[-1], posterior.variance[-1]], [2, 1e-8], rtol=1e-3)


@pytest.mark.parametrize("backend", [None, "library"])
@pytest.mark.parametrize("form", FORMS)
def test_updates_neither_cancel_nor_add_jitter(form, backend):
    for prior_variance, noise_variance, y, mean, variance in [
        (7, 1e-7, 1, 1, 1e-7),
        (1e8, 1, 1, 1, 1),
        (1e-10, 1e-10, 1e-5, 5e-6, 5e-11),
    ]:
        prior, noise = centred(form, [[prior_variance]]), centred(form, [[noise_variance]])
        model = gj.LinearGaussian([[1]], noise)
        with gj.backends.use(backend):
            updated, backward = gj.update(prior, model, [y])[0], gj.reverse(prior, model)[1]
            multiplied = gj.product(prior, model([y]))[0]
        for posterior in updated, backward([y]), multiplied:
            assert_allclose([posterior.mean, posterior.variance], [[mean], [variance]], rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_many_sensors_and_a_diffuse_prior(form):
    model = gj.LinearGaussian(
        np.ones((5000, 1)), gj.DiagonalGaussian(np.zeros(5000), np.ones(5000))
    )
    y = np.random.default_rng(0).normal(3, 1, 5000)
    posterior, evidence = gj.update(centred(form, [[1e8]]), model, y)
    assert_allclose([posterior.mean, posterior.variance], [[y.mean()], [1 / 5000]], rtol=1e-4)
    assert_allclose(
        evidence, -0.5 * (5000 * (y.var() + np.log(2 * np.pi)) + np.log(5e11)), rtol=1e-5
    )


@pytest.mark.parametrize("backend", [None, "library"])
def test_woodbury_does_not_cancel(backend):
    g = gj.LowRankGaussian([0, 0], [[1], [1]], [1e-8, 1e-8])
    with gj.backends.use(backend):
        assert_allclose(gj.log_prob(g, [3, 3]), 2.52589, atol=1e-4)
        posterior = gj.condition(g, [0], [3])
    assert_allclose([posterior.mean, posterior.variance], [[3], [2e-8]], rtol=1e-4)


@pytest.mark.parametrize("backend", [None, "library"])
def test_fewer_given_coordinates_than_factors_and_next_to_no_noise(backend):
    factor = np.random.default_rng(0).standard_normal((5, 3))
    g = gj.LowRankGaussian(np.zeros(5), factor, np.outer([1e-6, 1e-10, 1e-20, 0], np.ones(5)))
    with gj.backends.use(backend):
        result = gj.condition(g, [0, 1], [1, -1], return_log_prob=True)

    def textbook(g):
        return oracle.condition(g, [0, 1], [1, -1]), oracle.log_prob(
            oracle.marginal(g, [0, 1]), [1, -1]
        )

    assert_close(result, each(textbook, oracle.dense(g)))


def test_the_precision_of_a_noiseless_coordinate():
    factor = np.random.default_rng(0).standard_normal((5, 2))
    q = gj.LowRankGaussian(np.zeros(5), factor, [1, 0, 1, 1e-9, 1])
    p = gj.DiagonalGaussian(np.ones(5), np.ones(5))
    assert_close(q.precision, np.linalg.inv(oracle.dense(q)[1]))
    assert_close(gj.kl(p, q), oracle.kl(oracle.dense(p), oracle.dense(q)))


@pytest.mark.parametrize("allow_singular", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_mixed_units_are_not_singular(form, allow_singular):
    g = centred(form, np.diag([1e-6, 1e6]))
    assert_allclose(gj.log_prob(g, [0, 0], allow_singular=allow_singular), -1.837877, atol=1e-5)


def test_sample_moments_do_not_cancel():
    steps = np.arange(3)[:, None]
    for x in [[10000], [10001], [10002]], jnp.asarray(1e4 + steps), 1.7e9 + steps, 10**12 + steps:
        assert_allclose(gj.Gaussian.from_samples(x).cov, [[2 / 3]], rtol=1e-6)
    assert gj.Gaussian.from_samples(jnp.full((3, 1), 1.7e9)).cov == 0
    assert np.isnan(gj.Gaussian.from_samples([[1, np.nan], [2, 3]]).cov[1, 1])


@pytest.mark.accelerator
@pytest.mark.parametrize("form", DENSE_FORMS)
@pytest.mark.parametrize("d", [8, 128])
def test_products_keep_float32_precision(form, d):
    cov = np.kron(np.eye(d // 2), [[1, 0.9999], [0.9999, 1]])
    g = in_form(form, np.zeros(d), cov).broadcast((2,))
    posterior = gj.condition(g, slice(0, d, 2), np.zeros(d // 2))
    assert_allclose(posterior.variance, 1.9999e-4, rtol=1e-3)


def test_a_gaussian_built_inside_vmap_samples_outside():
    g = jax.vmap(lambda mean: gj.Gaussian(mean, jnp.eye(2)))(jnp.zeros((3, 2)))
    draws = gj.sample(KEY, g, (2000,))
    assert draws.shape == (2000, 3, 2)
    assert_close(np.corrcoef(draws.reshape(2000, 6).T), np.eye(6), 0.1)


@pytest.mark.parametrize("form", FORMS)
def test_sizes_that_happen_to_match(form):
    g = random_gaussian(np.random.default_rng(0), form, (3,), 3, shared=True)

    def step(_, scale):
        return None, gj.affine(g, scale * jnp.eye(3))

    stacked = jax.lax.scan(step, None, jnp.array([1.0, 2.0, 3.0]))[1].broadcast()
    assert_close(stacked.variance, np.array([1, 4, 9])[:, None, None] * g.broadcast().variance)


def test_an_invalid_joint_fails():
    g = gj.Gaussian([0, 0], [[1, 2], [2, 1]])
    for call in gj.conditional, lambda g, given: gj.linalg.schur_complement(g.cov, given):
        with pytest.raises(gj.NotPositiveDefiniteError):
            call(g, [0])
    with pytest.raises(gj.NotPositiveDefiniteError):
        gj.affine(g, [[1, -1]])


@pytest.mark.parametrize(("points", "given"), [(20, 3), (50, 3), (50, 8)])
def test_a_textbook_gaussian_process(points, given):
    t = np.linspace(0, 1, points)
    cov = np.exp(-0.5 * (t[:, None] - t) ** 2 / 0.2**2)
    indices = np.linspace(0, points - 1, given).astype(int)
    posterior = gj.condition(gj.Gaussian(np.zeros(points), cov), indices, np.ones(given))
    wanted = oracle.condition((np.zeros(points), cov), indices, np.ones(given))[1]
    noise = jax.random.normal(KEY, (200, posterior.dim))
    root = np.linalg.lstsq(noise, gj.sample(KEY, posterior, (200,)) - posterior.mean)[0].T
    for factor in root, posterior.scale_tril:  # rounding has the size of the prior
        assert_allclose(factor @ factor.T, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_square_root_at_zero(form, x64):
    g = random_gaussian(np.random.default_rng(0), form, (), 3, "float64")
    observed, u = np.array([False, True, False]), random_like(0, g)

    @jax.jit
    @jax.value_and_grad
    def loss(g):
        return jnp.sin(gj.sample(KEY, gj.condition_masked(g, [0, 2, 0], observed), (4,))).sum()

    ahead, behind = (
        loss(jax.tree.map(lambda x, v, h=h: x + h * v, g, u))[0] for h in (1e-6, -1e-6)
    )
    assert_close(inner(loss(g)[1], u), (ahead - behind) / 2e-6, 1e-6)


@pytest.mark.parametrize("backend", [None, "library"])
def test_triangularising_at_rank_deficiency(backend):
    lower = jnp.array([[1.0, 0], [1, 0]])

    def total_variance(lower):
        return gj.marginal(gj.CholeskyGaussian([0, 0], lower), [1, 0]).variance.sum()

    with gj.backends.use(backend):
        assert_close(jax.grad(total_variance)(lower), 2 * lower)


HANG = """
import jax, numpy as np, gaussjax as gj
shared = [gj.Gaussian(np.zeros(64), (i + 1) * np.eye(64)) for i in range(4)]
batches = [g.broadcast((8000,)) for g in shared]

@jax.jit
def function(batches):
    return [gj.condition(g, range(k), np.ones(k)) for k, g in enumerate(batches, 32)]

for _ in range(3):
    assert [float(g.cov[-1, 0, 0]) for g in function(batches)] == [1, 2, 3, 4]
"""


def test_side_by_side_factorisations_return():
    subprocess.run([sys.executable, "-c", HANG], check=True, timeout=300)
