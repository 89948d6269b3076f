"""Singular, diffuse, noiseless and mixed-unit Gaussians, each with its right answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj
from tests import oracle
from tests.helpers import (
    DENSE_FORMS,
    FORMS,
    assert_close,
    covariances,
    in_form,
    kernel,
    random_gaussian,
)

KEY = jax.random.key(0)


def centred(cov):
    return gj.Gaussian(np.zeros(np.shape(cov)[-1]), cov)


def noiseless(matrix):
    zeros = np.zeros(len(matrix))
    return gj.LinearGaussian(matrix, gj.DiagonalGaussian(zeros, zeros))


def assert_fails(function, *arguments, match=None):
    """A plain call raises, and under `jit` every result is NaN."""
    with pytest.raises(gj.NotPositiveDefiniteError, match=match):
        function(*arguments)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(jax.jit(function)(*arguments)))


def test_near_ties_among_pivots():
    g = centred([[1, 0.03, 0], [0.03, 1, 0], [0, 0, 1]])
    assert_allclose(gj.log_prob(g, np.zeros(3), allow_singular=True), -2.756365, atol=1e-5)
    g = random_gaussian(np.random.default_rng(0), "covariance", (200,), 30)
    x = np.ones(30)
    assert_close(gj.log_prob(g, x, allow_singular=True), gj.log_prob(g, x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_from_a_gaussian_process_prior(dtype, x64):
    cov = np.stack([kernel(200, length) for length in np.geomspace(0.003, 30, 9)]).astype(dtype)
    g = gj.Gaussian(np.zeros(200, dtype), cov)
    noise, draws = jax.random.normal(KEY, (400, 9, 200), dtype), gj.sample(KEY, g, 400)
    roots = np.linalg.pinv(np.asarray(noise, float).swapaxes(0, 1)) @ draws.swapaxes(0, 1)
    for root in roots.mT, g.scale_tril:
        assert_close(root @ root.mT, cov, 1e4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("points", "start"), [(25, 0.25), (25, 0.07), (8, 0.5), (60, 1)])
def test_a_factor_never_jumps(points, start, dtype, x64):
    lengths = start + 1e-5 * np.arange(400)
    cov = np.stack([kernel(points, length) for length in lengths]).astype(dtype)
    g = gj.Gaussian(np.zeros(points, dtype), cov).broadcast()
    z = np.random.default_rng(0).standard_normal(points)
    for path in g.scale_tril @ z, jax.vmap(gj.sample, (None, 0))(KEY, g):
        assert np.abs(np.diff(path, axis=0)).max() < 0.02


@pytest.mark.parametrize(("d", "rank"), [(2, 1), (6, 3), (30, 15), (30, 29)])
def test_singular_draws_stay_on_their_support(d, rank):
    root = np.random.default_rng(d).standard_normal((20, d, rank))
    draws = np.asarray(gj.sample(KEY, centred(root @ root.mT), 50), float)[..., None]
    assert_close(root @ np.linalg.pinv(root) @ draws, draws, 1e-4)


def test_a_small_variance_beside_a_large_process():
    cov = np.pad(1e4 * kernel(30, 0.3), (0, 1))
    cov[-1, -1], given = 1e-4, [0, 7, 15, 22, 29]
    posterior = gj.condition(centred(cov), given, np.zeros(5))
    assert gj.is_valid(posterior)
    assert_close(posterior.cov, oracle.condition((np.zeros(31), cov), given, np.zeros(5))[1], 3e-3)
    assert_allclose(gj.sample(KEY, posterior, 20_000)[:, -1].var(), 1e-4, rtol=0.03)


@pytest.mark.parametrize("cov", [[[1e4, 0, 0], [0, 1, 5], [0, 5, 1]], np.diag([1e6, -1, 1])])
def test_a_large_variance_excuses_nothing(cov):
    model = gj.LinearGaussian([[1, 0, 0]], centred([[1]]))
    assert_fails(lambda g: gj.sample(KEY, g), centred(cov), match="^g has .*semidefinite")
    assert_fails(lambda g: gj.update(g, model, [0]), centred(cov), match="^prior has")
    assert_fails(lambda g: gj.affine(g, np.eye(3)), centred(cov))


@pytest.mark.parametrize("d", [3, 40])
def test_an_impossible_result(d):
    cov = np.eye(d)
    cov[:3, :3] = [[1, 0.9, -0.9], [0.9, 1, 0.9], [-0.9, 0.9, 1]]
    assert_fails(lambda g: gj.condition(g, [0], [0]), centred(cov))
    assert_fails(lambda g: gj.condition_masked(g, np.zeros(d), np.arange(d) == 0), centred(cov))


def test_an_impossible_result_whose_correlations_are_possible():
    cov = np.pad(1.6 * np.eye(3) - 0.6, (1, 0)) + np.diag([1, 0, 0, 0])
    assert_fails(lambda g: gj.condition(g, [0], [0]), centred(cov))


@pytest.mark.parametrize("form", DENSE_FORMS[:2])
@pytest.mark.parametrize("matrix", [np.eye(2), np.array([[0.3, 0.9], [1.1, -0.2]])])
def test_observing_everything_without_noise_gives_a_point(form, matrix, x64):
    prior, point = in_form(form, [0, 0], [[5, 1], [1, 3]], "float64"), np.array([1.0, 2])
    posterior = gj.update(prior, noiseless(matrix), matrix @ point)[0]
    assert_allclose(gj.sample(KEY, posterior), point, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", DENSE_FORMS[:2])
@pytest.mark.parametrize("d", [2, 17])
def test_an_exact_observation_twice_changes_nothing_or_fails(form, d, dtype, x64):
    rng = np.random.default_rng(0)
    cov, rows = covariances(rng, (300,), d), rng.standard_normal((300, 1, d))
    rows[:100] *= np.arange(d) == rng.integers(d, size=(100, 1, 1))
    cov[-1, :2, :2], rows[-1, 0, :2] = [[1.3, 0.3], [0.3, 0.7]], [0.3, 0.9]
    cov[-1, :2, 2:] = cov[-1, 2:, :2] = 0
    model = gj.LinearGaussian(rows.astype(dtype), gj.DiagonalGaussian(*np.zeros((2, 1), dtype)))
    once = gj.update(in_form(form, np.zeros(d), cov, dtype), model, [0.4])[0]
    twice = jax.jit(gj.update)(once, model, np.array([0.4], dtype))[0]
    assert not (np.abs(twice.mean - once.mean) > 1e-3).any()


@pytest.mark.parametrize("backend", [None, "library"])
@pytest.mark.parametrize(("d", "slope"), [(1, 1), (1, 0.3), (3, 1.7), (16, 1)])
@pytest.mark.parametrize("form", DENSE_FORMS)
def test_a_vague_prior_keeps_listening(form, d, slope, backend):
    g = in_form(form, np.zeros(d), 1e8 * np.eye(d))
    model = gj.LinearGaussian(slope * np.eye(d)[-1:], gj.DiagonalGaussian([0], [1e-6]))
    with gj.backends.use(backend):
        for y in 3, -1, -1, -1:
            g = gj.update(g, model, [1e-3 * y])[0]
    assert_allclose(g.mean / np.sqrt(g.variance), 0, atol=2e-5)
    assert_allclose(g.variance[-1], 2.5e-7 / slope**2, rtol=1e-4)


def test_two_sensors_of_one_vague_state():
    model = gj.LinearGaussian([[1], [1]], gj.DiagonalGaussian([0, 0], [1e-6, 1e-6]))
    posterior = gj.update(gj.CholeskyGaussian([0], [[1e4]]), model, [3e-3, -1e-3])[0]
    assert_allclose([posterior.mean, posterior.variance], [[1e-3], [5e-7]], rtol=1e-3)


@pytest.mark.parametrize("kind", [gj.Gaussian, gj.CholeskyGaussian])
def test_a_singular_backward_step(kind):
    model = gj.LinearGaussian([[1, 1], [0, 1]], gj.DiagonalGaussian([0, 0], [1, 0]))
    evidence, backward = gj.reverse(kind([0, 0], np.diag([1, 0])), model)
    assert_close(evidence, (np.zeros(2), np.diag([2, 0])))
    assert_close(backward([1, 0]), (np.array([0.5, 0]), np.diag([0.5, 0])))


@pytest.mark.parametrize("steps", [[slice(3)], [slice(i, i + 1) for i in (2, 0, 1)]])
def test_a_flat_prior(steps):
    rows, y = np.array([[1, 0], [1, 1], [1, 3]]), np.array([1, 2, 5])
    g, evidence = gj.PrecisionGaussian([0, 0], np.zeros((2, 2))), 0
    for seen in steps:
        assert gj.is_valid(g)
        model = gj.LinearGaussian(rows[seen], centred(np.eye(len(y[seen]))))
        g, term = gj.update(g, model, y[seen])
        evidence += term
    assert_close(g, (np.array([6 / 7, 19 / 14]), np.linalg.inv(rows.T @ rows)))
    vague = oracle.predict((np.zeros(2), 1e8 * np.eye(2)), rows, (np.zeros(3), np.eye(3)))
    assert_close(evidence, oracle.log_prob(vague, y) + np.log(1e8))


@pytest.mark.parametrize("form", DENSE_FORMS)
@pytest.mark.parametrize("angle", [0, 0.7])
def test_a_factor_of_low_rank(form, angle):
    along = np.array([np.cos(angle), np.sin(angle)])
    factor = gj.PrecisionGaussian(2 * along, np.outer(along, along))
    unit = in_form(form, [0, 0], np.eye(2))
    wanted = (along, np.eye(2) - np.outer(along, along) / 2), -1 - 0.5 * np.log(8 * np.pi**2)
    assert_close(gj.product(unit, factor), wanted)
    assert_close(gj.product(factor, unit), wanted)
    natural = gj.PrecisionGaussian.from_natural(2 * along, factor.precision)
    assert_close(gj.product(unit, natural), wanted)


def test_flat_directions_through_the_other_functions():
    g = gj.PrecisionGaussian([1, 2, 3], [[1, -1, 0], [-1, 1, 0], [0, 0, 0]])
    assert_allclose(gj.condition(g, [0], [5]).mean[0], 6, rtol=1e-6)
    assert_allclose(gj.marginal(g, [0, 1]).precision, g.precision[:2, :2], atol=1e-6)
    assert_fails(lambda g: gj.sample(KEY, g), g)
    assert_fails(
        lambda b: gj.PrecisionGaussian.from_natural(b, np.diag([1, 0])).mean,
        np.ones(2),
        match="shift",
    )


@pytest.mark.parametrize("small", [0, 1e-20, 1e-12, 1e-8, 1e-4])
def test_low_rank_derivatives_at_a_vanishing_diagonal(small):
    factor, x = (
        np.array([[1, 0.3], [0.5, 1], [0.2, -0.7], [0.9, 0.1]]),
        np.array([0.3, -1, 0.5, 0.2]),
    )
    other = gj.DiagonalGaussian(x, np.ones(4))

    def summary(g):
        posterior = gj.condition(g, [0, 1], x[:2])
        return gj.log_prob(g, x), posterior.mean, posterior.cov, gj.kl(other, g), g.precision

    leaves = factor, np.array([small, 0.5, 0.4, 0.6])
    ours = jax.jacrev(lambda f, d: summary(gj.LowRankGaussian(np.zeros(4), f, d)), (0, 1))(*leaves)
    with jax.enable_x64():
        dense = jax.jacrev(lambda f, d: summary(centred(f @ f.T + jnp.diag(d))), (0, 1))(*leaves)
    assert_allclose(ours[0][1][0], -0.506, atol=1e-3)
    assert_close(ours[:3], jax.device_get(dense[:3]), 1e-4)
    assert_close(ours[3:], jax.device_get(dense[3:]), 3e-3)


@pytest.mark.parametrize("noise", [gj.DiagonalGaussian, lambda m, v: gj.Gaussian(m, v[None])])
@pytest.mark.parametrize("variance", [0, 0.5])
def test_derivatives_in_a_noise_variance_of_zero(noise, variance):
    def summary(variance):
        prior, model = (
            gj.CholeskyGaussian([0], [[1]]),
            gj.LinearGaussian([[1]], noise([0], variance[None])),
        )
        return gj.predict(prior, model).variance[0], gj.update(prior, model, [2])[0].mean[0]

    total = 1 + variance
    assert_allclose(jax.jacrev(summary)(jnp.float32(variance)), [1, -2 / total**2], rtol=1e-5)
    assert_allclose(jax.hessian(summary)(jnp.float32(variance)), [0, 4 / total**3], atol=1e-4)


@pytest.mark.parametrize("small", [1e-6, 1e-10, 1e-13])
@pytest.mark.parametrize("given", [3, 4])
def test_no_floor_lies_under_a_small_variance(small, given):
    factor = np.random.default_rng(0).standard_normal((40, 5, 3)).astype("float32")
    g = gj.LowRankGaussian(np.zeros(5), factor, np.full(5, small))
    seen, rest = np.split(factor.astype(float), [given], axis=1)
    wanted = rest @ np.linalg.inv(np.eye(3) + seen.mT @ seen / small) @ rest.mT
    variance = gj.condition(g, range(given), np.zeros(given)).variance
    assert_allclose(variance, wanted.diagonal(0, 1, 2) + small, rtol=0.01)


def test_what_a_plain_call_refuses_is_nan_under_jit():
    cov = np.array([[2, 0.3], [0.3, 3]])
    upper = np.linalg.cholesky(cov).T
    for function in gj.entropy, lambda g: g.cov, lambda g: gj.sample(KEY, g):
        assert np.isnan(
            jax.jit(lambda u, f=function: f(gj.CholeskyGaussian([0, 0], u)))(upper)
        ).all()
    for function in gj.entropy, gj.second_moment, lambda g: gj.linalg.inverse(g.cov):
        assert_fails(function, centred(np.tril(cov)), match="not symmetric")


@pytest.mark.parametrize("junk", [1e9, 1e30, np.nan, np.inf])
@pytest.mark.parametrize("sets", [(), (2,)])
def test_rows_of_weight_zero_may_hold_anything(junk, sets):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((9, 2)), rng.random((*sets, 9)) * (np.arange(9) > 2)
    cov = covariances(rng, (9,), 2)
    x[:3], cov[:3] = junk, -junk

    def summary(x, cov, weights):
        return gj.Gaussian.from_samples(x, weights).cov, gj.expected_gram(
            gj.Gaussian(x, cov), weights
        )

    assert_close(summary(x, cov, weights), summary(x[3:], cov[3:], weights[..., 3:]))
    slopes = jax.grad(lambda *xs: sum(map(jnp.sum, summary(*xs))), (0, 1, 2))(x, cov, weights)
    assert all(np.isfinite(slope).all() for slope in slopes)
    assert not slopes[0][:3].any()


@pytest.mark.parametrize("form", FORMS)
def test_edges(form):
    g = random_gaussian(np.random.default_rng(0), form, (50,), 3)
    for allow_singular in False, True:
        far = gj.log_prob(g, [np.inf, -np.inf, 0], allow_singular=allow_singular)
        assert (far == -np.inf).all()
    assert (gj.kl(g, g) >= 0).all()
    assert_close(gj.condition(g, [], [], allow_singular=True), g)
    empty = gj.marginal(g, [])
    assert (gj.log_prob(empty, np.zeros(0), allow_singular=True) == 0).all()
    traced = jax.jit(lambda rtol: gj.log_prob(g, np.ones(3), allow_singular=True, rtol=rtol))
    assert_close(traced(1e-5), gj.log_prob(g, np.ones(3)))


def test_edges_of_validity_and_range():
    assert not gj.is_valid(centred([[2, 0.3], [0.1, 3]]))
    assert_fails(gj.expected_gram, gj.DiagonalGaussian([[0], [0]], [[3], [-1]]), match="index 1")
    lower = np.array([[2, 0], [1, 3]])
    for unit in 1e-20, 1e-30, 1e25:
        swapped = gj.marginal(gj.CholeskyGaussian([0, 0], unit * lower), [1, 0]).scale_tril
        assert_close(swapped / unit, np.linalg.cholesky((lower @ lower.T)[::-1, ::-1]))


@pytest.mark.parametrize("form", ["covariance", "cholesky", "low_rank"])
def test_a_conditional_on_repeated_coordinates(form):
    root = np.array([[1.0, 0, 0], [2, 0, 0], [1, 3, 0]])
    g = {
        "covariance": gj.Gaussian([1, 2, 0], root @ root.T),
        "cholesky": gj.CholeskyGaussian([1, 2, 0], root),
        "low_rank": gj.LowRankGaussian([1, 2, 0], root, np.zeros(3)),
    }[form]
    assert_fails(lambda g: gj.conditional(g, [0, 1]), g, match="allow_singular")
    model = gj.conditional(g, [0, 1], allow_singular=True)
    assert_close(model([3, 6]), (np.array([2]), np.array([[9]])))


def test_an_error_offers_only_what_the_call_has():
    g = centred(np.ones((2, 2)))
    for call in gj.entropy, lambda g: gj.linalg.inverse(g.cov):
        with pytest.raises(gj.NotPositiveDefiniteError, match=r"float64") as error:
            call(g)
        assert "allow_singular" not in str(error.value)
    assert "Cholesky" not in str(error.value)


def test_jaxs_switches():
    with jax.debug_nans(True):
        assert np.isfinite(gj.sample(KEY, centred(np.ones((2, 2))))).all()
        for call in gj.entropy, jax.jit(gj.entropy):
            with pytest.raises(FloatingPointError):
                call(centred([[1, 2], [2, 1]]))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for g in centred([[1, 0], [0, 1]]), gj.DiagonalGaussian([0, 0], [1, 1]):
            for options in {}, {"allow_singular": True}, {"observed": [True, True]}:
                assert_allclose(gj.log_prob(g, [0, 0], **options), -np.log(2 * np.pi), rtol=1e-6)
