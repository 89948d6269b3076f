"""Filters and smoothers with singular noise and gaps, against statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import gaussjax as gj
from tests.test_kalman import run_filter, run_smoother

SARIMAX, STRUCTURAL = sm.tsa.SARIMAX, sm.tsa.UnobservedComponents
MODELS = {
    "ARIMA(0,1,1)": (SARIMAX, {"order": (0, 1, 1)}, [0.3, 1]),
    "ARIMA(2,1,2)": (SARIMAX, {"order": (2, 1, 2)}, [0.5, -0.3, -0.6, 0.2, 0.7]),
    "AR(3)": (SARIMAX, {"order": (3, 0, 0)}, [0.5, 0.2, -0.3, 2]),
    "airline": (SARIMAX, {"order": (0, 1, 1), "seasonal_order": (0, 1, 1, 4)}, [-0.4, -0.6, 1]),
    "smooth trend": (STRUCTURAL, {"level": "smooth trend"}, [1, 0.01]),
    "seasons": (STRUCTURAL, {"level": "local linear trend", "seasonal": 12}, [1, 0.1, 0, 0.01]),
}
LIMITS = {  # in units of the noise, of smoothed means and covariances
    ("cholesky", "float64"): (1e-6, 1e-6),
    ("cholesky", "float32"): (3e-3, 5e-3),
    ("covariance", "float64"): (1e-5, 3e-3),
    ("covariance", "float32"): (2e-2, 0.3),
}


def reference(name, seed, prior_variance):
    kind, options, parameters = MODELS[name]
    rng = np.random.default_rng(seed)
    y = np.cumsum(rng.standard_normal(120)) / 2 + np.sin(np.arange(120) * np.pi / 2)
    y[rng.random(120) < 0.1] = y[50:58] = np.nan
    model = kind(y, **options)
    model.ssm.initialize_known(np.zeros(model.k_states), prior_variance * np.eye(model.k_states))
    model.loglikelihood_burn, model.ssm.tolerance = 0, 0
    return y[:, None], model.smooth(parameters).smoother_results


def ours(form, dtype, y, wanted):
    def model(matrix, cov):
        noise = gj.Gaussian(np.zeros(len(cov), dtype), cov.astype(dtype))
        return gj.LinearGaussian(matrix[..., 0].astype(dtype), noise)

    selection, cov = wanted.selection[..., 0], wanted.initial_state_cov
    transition = model(wanted.transition, selection @ wanted.state_cov[..., 0] @ selection.T)
    emission = model(wanted.design, wanted.obs_cov[..., 0])
    kind, spread = (gj.Gaussian, cov) if form == "covariance" else (gj.CholeskyGaussian, cov**0.5)
    first = kind(np.zeros(len(cov), dtype), spread.astype(dtype))
    return smooth(first, transition, emission, y.astype(dtype), ~np.isnan(y))


@jax.jit
def smooth(first, transition, emission, y, observed):
    filtered, log_likelihood = run_filter(first, transition, emission, y, observed)
    return log_likelihood, run_smoother(filtered, transition)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", ["covariance", "cholesky"])
@pytest.mark.parametrize("name", MODELS)
def test_likelihood_and_smoothed_states(name, form, dtype, x64):
    """Without observation noise, the backward recursion itself loses over half of the digits."""
    for seed, prior_variance in enumerate([1, 100, 1e4, 1e6]):
        y, wanted = reference(name, seed, prior_variance)
        log_likelihood, states = ours(form, dtype, y, wanted)
        may_fail = (form, dtype) == ("covariance", "float32") and prior_variance > 100
        if may_fail and np.isnan(states.mean).any():
            continue
        assert_allclose(log_likelihood, wanted.llf, rtol=1e-5 if dtype == "float32" else 1e-11)
        for_means, for_covariances = LIMITS[form, dtype]
        assert_allclose(states.mean, wanted.smoothed_state.T[:-1], atol=for_means)
        if prior_variance < 1e6:  # where the first covariances of statsmodels have lost digits too
            assert_allclose(states.cov, wanted.smoothed_state_cov.T[:-1], atol=for_covariances)


def test_a_filter_without_observation_noise(x64):
    spread = np.outer([0, 1, 0.3], [0, 1, 0.3])
    transition = gj.LinearGaussian(
        [[1, 1, 0], [0, 0, 1], [0, 0, 0]], gj.Gaussian([0, 0, 0], spread)
    )
    emission = gj.LinearGaussian([[1, 1, 0]], gj.DiagonalGaussian([0], [0]))
    state, total = gj.Gaussian([0, 0, 0], spread + np.diag([100, 0.09, 0])), 0
    for y in np.sin(np.arange(30)):
        state, log_evidence = gj.update(state, emission, [y])
        state, total = gj.predict(state, transition), total + log_evidence
    assert_allclose(total, -34.82658, atol=1e-5)


def test_a_covariance_that_loses_its_noise_points_to_the_cholesky_form():
    moved = gj.Gaussian([0, 0], np.full((2, 2), 1e7) + np.diag([1, 0]))
    with pytest.raises(gj.NotPositiveDefiniteError, match="use CholeskyGaussian"):
        gj.update(moved, gj.LinearGaussian([[1, 0]], gj.Gaussian([0], [[1]])), [0])
