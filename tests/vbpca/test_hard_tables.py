import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gaussjax import Gamma, vbpca
from tests.vbpca.tables import line, low_rank, mask, rmse

T = line()
HOLES = mask(T, 0.1)
both_noises = pytest.mark.parametrize("noise", ["isotropic", "diagonal"])


def is_finite(model):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))


def test_new_incomplete_rows():
    filled = vbpca.impute(vbpca.fit(T, 3).model, [[18, 0, 0, 72]], [[True, False, False, True]])
    assert_allclose(filled.mean, [[18, 36, 54, 72]], atol=0.05)


def test_an_empty_row():
    x, observed = np.vstack([T, np.full(4, np.nan)]), np.vstack([HOLES, np.zeros(4, bool)])
    model, before = vbpca.fit(x, 3, observed=observed).model, vbpca.fit(T, 3, observed=HOLES).model
    latents, filled = vbpca.transform(model, x, observed)[-1], vbpca.impute(model, x, observed).mean
    assert_array_equal(latents.mean, 0)
    assert_allclose(latents.cov, np.eye(3))
    assert_allclose(filled[-1], model.mu.mean, rtol=1e-6)
    assert_allclose(filled[-1], T.mean(axis=0), rtol=0.01)
    assert_allclose(filled[:-1], vbpca.impute(before, T, HOLES).mean, atol=1e-3)


@both_noises
def test_an_empty_column(noise):
    x = pd.DataFrame(T, columns=list("abcd")).assign(unseen=np.nan)
    observed = np.column_stack([HOLES, np.zeros(20, bool)])
    with pytest.warns(UserWarning, match="column 'unseen'"):
        model = vbpca.fit(x, 3, observed=observed, noise=noise).model
    with pytest.warns(UserWarning, match="column 'unseen'"):
        filled = vbpca.impute(model, x, observed).mean
    expected = vbpca.impute(vbpca.fit(T, 3, observed=HOLES, noise=noise).model, T, HOLES).mean
    assert is_finite(model)
    assert np.isnan(filled[:, 4]).all()
    assert_allclose(filled[:, :4], expected, atol=1e-3)
    observed[:, 4] = True
    with pytest.warns(UserWarning, match="column 4"):
        filled = vbpca.impute(model, x.fillna(5.0).to_numpy(), observed).mean
    assert_allclose(filled, np.column_stack([expected, np.full(20, 5.0)]), atol=1e-3)


@pytest.mark.parametrize(
    ("observed", "noise"), [(None, "isotropic"), (HOLES, "isotropic"), (HOLES, "diagonal")]
)
def test_little_noise_and_none(observed, noise):
    model = vbpca.fit(line(0.001), 3, observed=observed, noise=noise).model
    assert model.rank == 1
    assert 0.6e-6 < np.mean(1 / model.tau.mean) < 1.4e-6
    fit = vbpca.fit(line(0), 3, observed=observed, noise=noise)
    assert is_finite(fit)
    assert fit.converged
    assert fit.model.rank == 1


@both_noises
def test_a_constant_column(noise):
    x = np.column_stack([T, np.full(20, 7.0)])
    observed = mask(x, 0.1)
    observed[3, 4] = False
    model = vbpca.fit(x, 3, observed=observed, noise=noise).model
    assert is_finite(model)
    assert model.rank == 1
    assert_allclose(vbpca.impute(model, x, observed).mean[:, 4], 7, atol=1e-4)


@both_noises
def test_a_constant_table(noise):
    x = np.full(T.shape, 0.1)
    model = vbpca.fit(x, 3, observed=HOLES, noise=noise).model
    assert model.rank == 0
    assert_allclose(vbpca.impute(model, x, HOLES).mean, 0.1, rtol=1e-6)


@pytest.mark.parametrize("n_components", [5, 20])
def test_more_components_than_the_data_hold(n_components):
    observed = np.ones((6, 12), bool)
    observed[0, 1] = observed[4, 7] = False
    for seed in range(5):
        x = np.random.default_rng(seed).normal(size=(6, 12))
        fit = vbpca.fit(x, n_components, observed=observed)
        assert is_finite(fit)
        assert 0.3 < 1 / fit.model.tau.mean < 2


def test_little_noise_with_rows_too_short_to_fix_their_latents():
    x = low_rank(300, 10, 3, noise=2e-4)
    observed = mask(x)
    observed[:10, 2:] = False
    model = vbpca.fit(x, 5, observed=observed).model
    filled = vbpca.impute(model, x, observed)
    assert model.rank == 3
    assert_allclose(1 / model.tau.mean, 4e-8, rtol=0.2)
    assert rmse(filled.mean[10:], x[10:], observed[10:]) < 1e-3
    scores = (filled.mean - x)[:10, 2:] / np.sqrt(filled.variance[:10, 2:])
    assert 0.5 < np.std(scores) < 2


def test_repeated_columns_under_diagonal_noise():
    x = low_rank(300, 10, 3)
    x[:, 8:] = x[:, :2]
    observed = mask(x)
    fit = vbpca.fit(x, 5, observed=observed, noise="diagonal")
    filled = np.asarray(vbpca.impute(fit.model, x, observed).mean)
    assert fit.converged
    assert_allclose(filled[observed[:, 8], 0], x[observed[:, 8], 0], atol=0.01)
    assert rmse(filled[:, 2:8], x[:, 2:8], observed[:, 2:8]) < 0.8


@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_bad_cell_is_named(convert, value):
    x = T.copy()
    x[7, 2] = value
    with pytest.raises(ValueError, match=r"x\[7, 2\]"):
        vbpca.fit(convert(x), 3)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (T + np.array([0, 0, 1.7e9, 0]), "column 2 .* erase"),
        (T.astype(int) + np.array([0, 1_700_000_000, 0, 0]), "column 1 .* erase"),
        (T * 1e-25, "too far from 1"),
        (T * 1e25, "too far from 1"),
    ],
)
def test_what_float32_cannot_carry_is_refused(x, message):
    with pytest.raises(ValueError, match=message):
        vbpca.fit(x, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": T[0]}, ValueError, r"expected \(rows, features\)"),
        ({"x": T[:0]}, ValueError, "at least one row"),
        ({"x": T.astype(str)}, TypeError, "real numbers"),
        ({"x": np.ma.array(T, mask=~HOLES)}, TypeError, "masked array"),
        ({"n_components": 0}, ValueError, "n_components"),
        ({"n_components": 2.5}, TypeError, "n_components"),
        ({"observed": HOLES.T}, ValueError, "observed has shape"),
        ({"observed": HOLES.astype(int)}, TypeError, "boolean"),
        ({"observed": HOLES & False}, ValueError, "no observed cell"),
        ({"weights": np.ones(3)}, ValueError, "weights has shape"),
        ({"weights": -np.ones(20)}, ValueError, "weights must be"),
        ({"noise": "full"}, ValueError, "noise"),
        ({"tol": -1}, ValueError, "tol"),
        ({"max_iter": 0}, ValueError, "max_iter"),
        ({"prior": vbpca.Prior(scale=[1, 2, 3, 4])}, ValueError, "prior.scale .* isotropic"),
        ({"prior": vbpca.Prior(tau=1.0)}, TypeError, "prior.tau"),
        ({"prior": vbpca.Prior(alpha=Gamma(1, 0))}, ValueError, "prior.alpha .* positive"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        vbpca.fit(**{"x": T, "n_components": 3} | changes)


def test_a_model_is_checked_against_its_data():
    fit = vbpca.fit(T, 3)
    with pytest.raises(TypeError, match=r"\.model"):
        vbpca.transform(fit, T)
    with pytest.raises(ValueError, match="3 columns, expected 4"):
        vbpca.elbo(fit.model, T[:, :3])
    with pytest.raises(ValueError, match="start has"):
        vbpca.fit(T, 2, start=fit.model)
    with pytest.raises(ValueError, match="step_size"):
        vbpca.stochastic_step(fit.model, T, n_total=100, step_size=2)
