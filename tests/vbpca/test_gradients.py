import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from gaussjax import Gamma, vbpca
from tests.vbpca.tables import low_rank, mask

X = low_rank(40, 8, 2)
OBSERVED = mask(X)
DIRECTION, WEIGHTS = np.random.default_rng(1).normal(size=(2, *X.shape))


def outputs(x, log_shape, observed, noise):
    prior = vbpca.Prior(tau=Gamma(jnp.exp(log_shape), 0.1))
    fit = vbpca.fit(x, 4, observed=observed, noise=noise, prior=prior, tol=1e-15)
    filled = vbpca.impute(fit.model, x, OBSERVED)
    summary = jnp.sum(WEIGHTS * filled.mean), jnp.sum(filled.variance), fit.model.w.mean[0, 0]
    return jnp.stack([*summary, fit.elbo]), fit.model.rank


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("observed", "noise"), [(None, "isotropic"), (OBSERVED, "diagonal")])
def test_derivatives_match_finite_differences_with_dead_components(observed, noise):
    x = X if observed is None else np.where(observed, X, np.nan)

    def function(steps):
        return outputs(x + steps[0] * DIRECTION, steps[1], observed, noise)

    value, h = jax.jit(function), 1e-3
    assert value(np.zeros(2))[1] == 2
    expected = np.stack([(value(h * e)[0] - value(-h * e)[0]) / (2 * h) for e in np.eye(2)], 1)
    mode = jax.jacfwd if observed is None else jax.jacrev
    found, _ = jax.jit(mode(function, has_aux=True))(np.zeros(2))
    assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_optax_learns_a_transformation_through_the_fit():
    """A column arrives in the wrong units, and the bound finds the right ones."""
    x = low_rank(200, 8, 2, noise=0.3) * np.where(np.arange(8) == 0, 5, 1)
    optimiser = optax.adam(0.1)

    def loss(log_factor):
        fit = vbpca.fit(jnp.asarray(x).at[:, 0].multiply(jnp.exp(log_factor)), 4)
        return -(fit.elbo + len(x) * log_factor)

    slope = jax.jit(jax.grad(loss))
    log_factor = jnp.zeros(())
    state = optimiser.init(log_factor)
    for _ in range(150):
        change, state = optimiser.update(slope(log_factor), state)
        log_factor += change
    assert_allclose(np.exp(log_factor), 1 / 5, rtol=0.15)


def test_an_unconverged_fit_has_nan_derivatives_and_memory_ignores_max_iter():
    def slope(max_iter):
        def loss(x):
            return vbpca.fit(x, 4, max_iter=max_iter).model.w.mean.sum()

        return jax.jit(jax.grad(loss)).lower(X.astype("float32")).compile()

    short, long = slope(2), slope(5000)
    assert np.isnan(short(X.astype("float32"))).all()
    assert np.isfinite(long(X.astype("float32"))).all()
    sizes = [program.memory_analysis().temp_size_in_bytes for program in (short, long)]
    assert sizes[1] - sizes[0] < 5000 * 4 * 4


@pytest.mark.usefixtures("x64")
def test_a_scan_over_steps_is_differentiable():
    start = vbpca.init(X, 4, observed=OBSERVED)

    @jax.jit
    @jax.value_and_grad
    def bound(x):
        model, _ = jax.lax.scan(lambda m, _: (vbpca.step(m, x, OBSERVED), None), start, length=12)
        model = vbpca.stochastic_step(model, x, OBSERVED, n_total=40, step_size=0.5)
        return vbpca.elbo(model, x, OBSERVED)

    gradient, h = bound(np.where(OBSERVED, X, np.nan))[1], 1e-6
    expected = (bound(X + h * DIRECTION)[0] - bound(X - h * DIRECTION)[0]) / (2 * h)
    assert_allclose(np.sum(gradient * DIRECTION), expected, rtol=1e-6)
    assert not gradient[~OBSERVED].any()
