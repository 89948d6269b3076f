"""One example's model from y back to x, where y may be singular or nearly so.

A smoother multiplies its gains, and so magnifies the rounding of what it reads from a direction
in which y hardly varies. There the gain is that of a slightly noisier y. The powers of ε
in that noise balance what is magnified against what is lost.
"""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._correction import LARGEST_ERROR, LEAST_NOISELESS_POWER, inverted
from gaussjax._fusion import rarely
from gaussjax._operation import nan_unless
from gaussjax.forms import AnyGaussian, CholeskyGaussian, Gaussian
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import diagonal_matrix, epsilon, gram, identity_like
from gaussjax.linalg._rounding import jitter, shares_of
from gaussjax.linalg._triangular import triangularise
from gaussjax.linear import output_rows, output_scale, predicted, with_zero_noise_moving
from gaussjax.linear_gaussian import LinearGaussian

_CLEAR = 0.01  # the most that added noise may account for in each pivot, for none to be needed


def backward_model(prior: AnyGaussian, model: LinearGaussian) -> LinearGaussian:
    is_factor = isinstance(prior, CholeskyGaussian)
    lift_for, added = (
        (_lift_for_factor, _added_to_factor)
        if is_factor
        else (_lift_for_covariance, _added_to_covariance)
    )
    lift = lift_for(*lax.stop_gradient((prior, model)))
    noisier = model._replace(noise=added(model.noise, identity_like(lift), lift))
    at_zero, _, gain = inverted(prior, noisier, -model._mean_at(prior.mean), may_drown=True)
    # The true y varies less, so this much more is needed to lead from p(y) back to the prior.
    return LinearGaussian._of(gain, added(at_zero, gain, lift))


def _sizes(prior: AnyGaussian, model: LinearGaussian) -> tuple[Array, Array, Array]:
    """Each output's noise and scale, and a variance of one if it is constant and has no gain."""
    scale = output_scale(prior, model.matrix, model.noise)
    return model.noise._variance(), scale, (scale == 0).astype(scale.dtype)


def _lift_for_covariance(prior: AnyGaussian, model: LinearGaussian) -> Array:
    """The variance to add to each output."""
    cov, (noise, scale, constant) = predicted(prior, model).cov, _sizes(prior, model)
    eps = epsilon(cov)
    rounding = jnp.where(noise == 0, eps**0.75, 8 * eps) * scale
    floor = eps ** (2 / 3) * noise + rounding

    def lift() -> Array:
        is_drowned = jnp.any((noise > 0) & (rounding > LARGEST_ERROR * noise))
        return nan_unless(~is_drowned, floor + constant + jitter(cov))

    shares = shares_of(floor, _definite.factor(cov + diagonal_matrix(constant)))
    return rarely(~jnp.all(shares < _CLEAR), lift, constant)


def _lift_for_factor(prior: AnyGaussian, model: LinearGaussian) -> Array:
    lower, (noise, scale, constant) = predicted(prior, model).scale_tril, _sizes(prior, model)
    eps = epsilon(lower)
    rounding = jnp.where(noise == 0, eps**LEAST_NOISELESS_POWER * scale, 0)
    floor = eps**0.85 * noise + rounding

    def lift() -> Array:
        """Noise as small as a factor's rounding would leave a gain of 1/ε on that rounding."""
        rows = output_rows(prior, model), diagonal_matrix(jnp.sqrt(floor + constant))
        is_determined = shares_of(rounding, triangularise(jnp.concatenate(rows, 1))) > 0.25
        return floor + constant + jnp.where(is_determined & (noise == 0), scale, 0)

    return rarely(~jnp.all(shares_of(floor, lower) < _CLEAR), lift, constant)


def _added_to_covariance(g: AnyGaussian, columns: Array, variances: Array) -> Gaussian:
    cov, root = g._covariance(), columns * jnp.sqrt(variances)[None]
    return Gaussian._of(g.mean, rarely(jnp.any(variances != 0), lambda: cov + gram(root), cov))


def _added_to_factor(g: AnyGaussian, columns: Array, variances: Array) -> CholeskyGaussian:
    def lower() -> Array:
        return triangularise(jnp.concatenate([g._root(), columns * jnp.sqrt(variances)[None]], 1))

    if isinstance(g, CholeskyGaussian):
        return g._replace(scale_tril=rarely(jnp.any(variances != 0), lower, g._root()))
    return CholeskyGaussian._of(g.mean, with_zero_noise_moving(lower(), g))
