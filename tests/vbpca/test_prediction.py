import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gaussjax as gj
from gaussjax import vbpca
from tests.vbpca import oracle
from tests.vbpca.tables import low_rank, mask

UNITS = np.array([1, 10, 0.1, 1, 100, 1])
X = (low_rank(60, 6, 2) * UNITS).astype("float32")
OBSERVED = mask(X)
OBSERVED[0] = [True, True, False, False, False, False]


@pytest.fixture(scope="module")
def model():
    return vbpca.fit(X, 4, observed=OBSERVED, noise="diagonal").model


@pytest.mark.parametrize("observed", [OBSERVED, None], ids=["holes", "complete"])
def test_transform(model, observed):
    seen = np.ones(X.shape, bool) if observed is None else observed
    mean, cov = oracle.latents(oracle.parameters(model), X, seen)
    found = vbpca.transform(model, np.where(seen, X, np.inf), observed)
    assert_allclose(found.mean, mean, atol=1e-5)
    assert_allclose(found.broadcast().cov, cov, atol=1e-5)
    assert len(found.cov) == (1 if observed is None else len(X))


def test_impute(model):
    p = oracle.parameters(model)
    mean, variance = oracle.cell_moments(p, *oracle.latents(p, X, OBSERVED))
    found = vbpca.impute(model, np.where(OBSERVED, X, np.nan), OBSERVED)
    assert_array_equal(found.mean[OBSERVED], X[OBSERVED])
    assert_allclose(found.mean / UNITS, np.where(OBSERVED, X, mean) / UNITS, atol=1e-5)
    assert_allclose(found.variance, np.where(OBSERVED, 0, variance + p.tau_b / p.tau_a), rtol=1e-4)


def test_drawn_tables_agree_with_conditioning_and_share_their_parameters(model):
    draws = np.asarray(vbpca.sample_imputations(jax.random.key(0), model, X, OBSERVED, 3000))
    assert np.all(draws[:, OBSERVED] == X[OBSERVED])
    expected = vbpca.impute(model, X, OBSERVED)
    deviation = np.sqrt(expected.variance)[~OBSERVED]
    assert_allclose((draws.mean(axis=0) - expected.mean)[~OBSERVED] / deviation, 0, atol=0.2)
    assert_allclose(draws.std(axis=0)[~OBSERVED] / deviation, 1, atol=0.15)

    row = gj.condition(vbpca.predictive(model), [0, 1], X[0, :2])
    correlation = row.cov / np.sqrt(np.outer(row.variance, row.variance))
    assert np.abs(correlation - np.eye(4)).max() > 0.4
    assert_allclose(np.corrcoef(draws[:, 0, 2:].T), correlation, atol=0.1)

    unsure = model._replace(mu=gj.DiagonalGaussian(model.mu.mean, 1e4 * UNITS.astype("f") ** 2))
    nothing = np.zeros(X.shape, bool)
    draws = vbpca.sample_imputations(jax.random.key(0), unsure, X, nothing, 3000)
    assert np.corrcoef(draws[:, :, 0].T).min() > 0.99


def test_predictive_has_the_moments_of_a_new_row(model):
    p, rng, n = oracle.parameters(model), np.random.default_rng(0), 200_000
    w = np.stack([rng.multivariate_normal(*row, n) for row in zip(p.w, p.w_cov, strict=True)], 1)
    rows = np.einsum("ndq,nq->nd", w, rng.normal(size=(n, 4)))
    rows += rng.normal(p.mu, np.sqrt(p.mu_var + p.tau_b / p.tau_a), (n, 6))
    found, deviation = vbpca.predictive(model), rows.std(axis=0)
    assert_allclose((found.mean - rows.mean(axis=0)) / deviation, 0, atol=0.01)
    assert_allclose((found.cov - np.cov(rows.T)) / np.outer(deviation, deviation), 0, atol=0.01)


def test_each_column_may_have_its_own_units(model):
    plain = vbpca.fit(X / UNITS, 4, observed=OBSERVED, noise="diagonal").model
    found, expected = vbpca.impute(model, X, OBSERVED), vbpca.impute(plain, X / UNITS, OBSERVED)
    assert_allclose(found.mean / UNITS, expected.mean, atol=5e-3)
