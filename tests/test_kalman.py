"""A Kalman filter and smoother written with `predict`, `update` and `reverse`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm

import gaussjax as gj
from tests.helpers import assert_close, in_form


def run_filter(first, transition, emission, ys, observed):
    """The filtered states and the log-likelihood; `first` is the first state's prior."""

    def step(prior, data):
        posterior, log_evidence = gj.update(prior, emission, *data)
        return gj.predict(posterior, transition), (posterior, log_evidence)

    filtered, log_evidences = jax.lax.scan(step, first, (ys, observed))[1]
    return filtered, log_evidences.sum()


def run_smoother(filtered, transition):
    def step(later, state):
        smoothed = gj.predict(later, gj.reverse(state, transition)[1])
        return smoothed, smoothed

    return jax.lax.scan(step, filtered[-1], filtered[:-1], reverse=True)[1]


def local_level(level_variance, noise_variance):
    return [
        gj.LinearGaussian([[1]], gj.DiagonalGaussian([0], [variance]))
        for variance in (level_variance, noise_variance)
    ]


@pytest.mark.parametrize("form", ["covariance", "cholesky"])
def test_the_nile_with_gaps_matches_statsmodels(form):
    flow = sm.datasets.nile.load().data["volume"].to_numpy(float, copy=True)
    flow[20:40] = flow[60:80] = np.nan
    reference = sm.tsa.UnobservedComponents(flow, "local level")
    reference.initialize_known(np.zeros(1), np.full((1, 1), 1e7))
    reference.loglikelihood_burn = 0
    wanted = reference.smooth([15099, 1469.1])

    transition, emission = local_level(1469.1, 15099)
    first, ys = in_form(form, [0], [[1e7]]), flow[:, None]
    filtered, log_likelihood = run_filter(first, transition, emission, ys, ~np.isnan(ys))
    assert_close(log_likelihood, wanted.llf, 1e-6)
    states = wanted.smoothed_state.T[:-1], wanted.smoothed_state_cov.T[:-1]
    assert_close(run_smoother(filtered, transition), states)


def test_a_square_root_filter_stays_positive_over_100000_steps():
    dynamics = np.kron(np.eye(2), [[1, 1], [0, 1]])
    transition = gj.LinearGaussian(dynamics, gj.DiagonalGaussian(np.zeros(4), [0, 1e-8, 0, 1e-8]))
    emission = gj.LinearGaussian(np.eye(4)[::2], gj.DiagonalGaussian([0, 0], [1e-6, 1e-6]))
    rng = np.random.default_rng(0)
    ys, observed = 1e-3 * rng.standard_normal((100_000, 2)), rng.random((100_000, 2)) < 0.9
    first = gj.CholeskyGaussian(np.zeros(4), 100 * np.eye(4))
    filtered, log_likelihood = run_filter(first, transition, emission, ys, observed)
    assert filtered.dtype == np.float32
    chex.assert_tree_all_finite((filtered, log_likelihood))
    assert (np.diagonal(filtered.scale_tril, axis1=1, axis2=2) > 0).all()


def test_optax_recovers_the_noise_variances_and_traces_once():
    rng = np.random.default_rng(0)
    ys = np.cumsum(rng.normal(0, 0.5, (3000, 1)), axis=0) + rng.normal(0, 2, (3000, 1))
    optimiser = optax.adam(0.1)

    def loss(log_variances):
        models = local_level(*jnp.exp(log_variances))
        return -run_filter(gj.Gaussian([0], [[10]]), *models, ys, np.ones(ys.shape, bool))[1]

    @jax.jit
    @chex.assert_max_traces(1)
    def train(parameters, state):
        updates, state = optimiser.update(jax.grad(loss)(parameters), state)
        return optax.apply_updates(parameters, updates), state

    parameters = jnp.zeros(2)
    state = optimiser.init(parameters)
    for _ in range(120):
        parameters, state = train(parameters, state)
    np.testing.assert_allclose(np.exp(parameters), [0.25, 4], rtol=0.15)
