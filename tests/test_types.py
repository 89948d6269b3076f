"""Constructors, indexing, Gamma, `expected_gram` and the functions on plain arrays."""

import pickle

import jax
import numpy as np
import pytest
from scipy import special

import gaussjax as gj
from tests import oracle
from tests.helpers import FORMS, assert_close, covariances, random_gaussian
from tests.operations import inner, random_like


def test_leaves_share_a_dtype_and_a_number_of_batch_axes(x64):
    g = gj.Gaussian(np.zeros((5, 2), "float32"), [[2, 0], [0, 1]])
    assert (g.cov.shape, g.dtype, g.batch_shape, g.dim) == ((1, 2, 2), np.float32, (5,), 2)
    assert gj.log_prob(g, [0.5, 1]).dtype == np.float32
    assert gj.log_prob(g, np.ones(2)).dtype == gj.Gaussian([0], [[1]]).dtype == np.float64
    model = gj.LinearGaussian(np.ones((3, 1, 2, 4)), g)
    assert (model.noise.cov.shape, model.batch_shape) == ((1, 1, 2, 2), (3, 5))
    assert model.broadcast().noise.cov.shape == (3, 5, 2, 2)
    assert_close(pickle.loads(pickle.dumps(model)), model)
    with pytest.raises(AttributeError, match="immutable"):
        g.mean = 0


@pytest.mark.parametrize(
    "index",
    [1, -1, np.s_[1:3], np.s_[:, 2], np.s_[..., 0], np.s_[None, 0], [3, 0], ([0, 1], [2, 2]),
     np.array([True, False, True, False])],
    ids=str,
)  # fmt: skip
def test_indexing_follows_numpy_and_keeps_sharing(index):
    rng = np.random.default_rng(0)
    g = gj.Gaussian(rng.standard_normal((4, 3, 2)), covariances(rng, (3,), 2))
    assert g[index].cov.size <= g.cov.size
    positions = np.arange(12).reshape(4, 3)[index]
    np.testing.assert_array_equal(g[index].mean, g.mean.reshape(12, 2)[positions])
    np.testing.assert_array_equal(g[index].broadcast().cov, g.cov[0, positions % 3])


def test_indexing_stops_at_the_batch():
    g = gj.DiagonalGaussian(np.zeros((3, 2)), [1, 1])
    assert len(list(g)) == 3
    assert jax.jit(lambda i: g[i])(2).batch_shape == ()
    for index in 3, (0, 0):
        with pytest.raises(IndexError):
            g[index]


def test_from_samples():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((50, 3)), rng.random((2, 50))
    g = gj.Gaussian.from_samples(x, weights)
    for i, w in enumerate(weights):
        assert_close(g[i], (np.average(x, 0, w), np.cov(x.T, aweights=w, bias=True)))


def test_from_natural():
    cov, shift = covariances(np.random.default_rng(0), (), 3), np.array([1, 2, 3])
    assert_close(gj.PrecisionGaussian.from_natural(shift, np.linalg.inv(cov)), (cov @ shift, cov))
    g, entropy = gj.Gaussian.from_natural(shift, np.linalg.inv(cov), return_entropy=True)
    assert_close(g, (cov @ shift, cov))
    assert_close(entropy, np.linalg.slogdet(2 * np.pi * np.e * cov)[1] / 2)
    with pytest.raises(gj.NotPositiveDefiniteError, match="precision"):
        gj.Gaussian.from_natural([1, 0], np.diag([1, 0]))


def test_from_unconstrained():
    def factor(raw):
        return gj.CholeskyGaussian.from_unconstrained(np.zeros(3), raw).scale_tril

    np.testing.assert_array_equal(factor(np.zeros(6)), np.eye(3))
    s = np.exp(np.arcsinh(np.array([1, -3, 6]) / 2))
    wanted = s[:, None] * np.array([[1, 0, 0], [2, 1, 0], [4 / 2**0.5, 5 / 2**0.5, 1]])
    assert_close(factor([1, 2, -3, 4, 5, 6]), wanted)
    for extreme in -1e6, 1e6:
        lower = factor(np.full(6, extreme))
        assert np.isfinite(lower).all()
        assert (np.diag(lower) > 0).all()


def test_a_factor_may_have_either_sign_and_anything_above():
    clean = gj.CholeskyGaussian([0, 0], [[2, 0], [1, 3]])
    messy = gj.CholeskyGaussian([0, 0], [[-2, np.nan], [-1, -3]])
    for function in gj.entropy, lambda g: gj.condition(g, [0], [1], return_log_prob=True):
        assert_close(function(messy), function(clean))


@pytest.mark.parametrize(("a", "b"), [(3, 2), (1e-3, 1e-3), (9, 0.5), (1e7, 3e6)])
def test_gamma(a, b):
    p, (c, d) = gj.Gamma(a, b), (1e-3, 1e-8)
    assert_close((p.mean, p.mean_log), (a / b, special.digamma(a) - np.log(b)))
    wanted = (a - c) * special.digamma(a) - special.gammaln(a) + special.gammaln(c)
    assert_close(gj.kl(p, gj.Gamma(c, d)), wanted + c * np.log(b / d) + a * (d - b) / b)
    assert gj.kl(p, p) == 0


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_expected_gram(form, shared, monkeypatch):
    monkeypatch.setattr(gj.linalg._sums, "_CHUNK_ENTRIES", 27)
    rng = np.random.default_rng(0)
    g, weights = random_gaussian(rng, form, (2, 7), 3, shared=shared), rng.random((4, 1, 7))
    mean, cov = oracle.dense(g)
    each_moment = mean[..., None] * mean[..., None, :] + cov
    assert_close(gj.expected_gram(g), each_moment.sum(axis=1))
    assert_close(
        gj.expected_gram(g, weights), np.einsum("wn,bnij->wbij", weights[:, 0], each_moment)
    )
    slope = jax.grad(lambda w: gj.expected_gram(g, w).sum())(weights)
    assert_close(slope, each_moment.sum(axis=(0, 2, 3))[None, None])


@pytest.mark.parametrize("weights", [None, (10**6,), (40, 10**6)], ids=str)
def test_expected_gram_builds_no_moment_per_row(weights):
    n, q = 10**6, 32
    arguments = [shape and jax.ShapeDtypeStruct(shape, "float32") for shape in ((n, q), weights)]
    function = jax.jit(lambda mean, w: gj.expected_gram(gj.Gaussian(mean, np.eye(q)), w))
    assert (
        function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes <= 3 * n * q * 4
    )


@pytest.mark.accelerator
@pytest.mark.parametrize(("batch", "d"), [((), 1), ((2, 65), 5), ((3,), 40)])
def test_linalg_values_and_derivatives(batch, d, x64):
    rng = np.random.default_rng(0)
    arguments = covariances(rng, batch, d), rng.standard_normal((d, 2))

    def ours(a, b):
        return (
            gj.linalg.cholesky(a),
            gj.linalg.solve(a, b),
            gj.linalg.inverse(a),
            gj.linalg.logdet(a),
        )

    def numpys(a, b):
        a = (a + a.mT) / 2
        return (
            np.linalg.cholesky(a),
            np.linalg.solve(a, b),
            np.linalg.inv(a),
            np.linalg.slogdet(a)[1],
        )

    u, weights = random_like(1, arguments), random_like(2, numpys(*arguments))
    values, pull_back = jax.vjp(ours, *arguments)
    assert_close(values, numpys(*arguments), 1e-12)
    ahead, behind = (
        numpys(*jax.tree.map(lambda x, v, h=h: x + h * v, arguments, u)) for h in (1e-6, -1e-6)
    )
    assert_close(
        inner(pull_back(weights), u), (inner(ahead, weights) - inner(behind, weights)) / 2e-6, 1e-6
    )
