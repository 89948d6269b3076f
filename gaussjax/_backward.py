"""One example's model from y back to x, where y may be singular or nearly so.

A smoother multiplies its gains, and so magnifies the rounding of what it reads from a direction
in which y hardly varies. There the gain is that of a slightly noisier y.
"""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._correction import LARGEST_ERROR, LEAST_NOISELESS_POWER, inverted
from gaussjax._fusion import rarely
from gaussjax._operation import nan_unless
from gaussjax.forms import AnyGaussian, CholeskyGaussian, Gaussian
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import diagonal_matrix, epsilon, gram
from gaussjax.linalg._rounding import jitter, shares_of
from gaussjax.linalg._triangular import triangularise
from gaussjax.linear import output_rows, output_scale, predicted, with_zero_noise_moving
from gaussjax.linear_gaussian import LinearGaussian

# Powers of ε, for the noise and for an output's scale, that balance what is magnified against
# what is lost. A factor's rounding is that of a deviation, so it needs less.
_FOR_A_COVARIANCE, _FOR_A_FACTOR = (2 / 3, 3 / 4), (0.85, LEAST_NOISELESS_POWER)
_CLEAR = 0.01  # the most that they may account for in a pivot that is left alone


def backward_model(prior: AnyGaussian, model: LinearGaussian) -> LinearGaussian:
    lift = _lift(*lax.stop_gradient((prior, model)))
    is_factor = isinstance(prior, CholeskyGaussian)
    added = _added_to_factor if is_factor else _added_to_covariance
    noisier = model._replace(noise=added(model.noise, jnp.eye(len(lift), dtype=lift.dtype), lift))
    at_zero, _, gain = inverted(prior, noisier, -model._mean_at(prior.mean), may_drown=True)
    # The true y varies less, so this much more is needed to lead from p(y) back to the prior.
    return LinearGaussian._of(gain, added(at_zero, gain, lift))


def _lift(prior: AnyGaussian, model: LinearGaussian) -> Array:
    """The variance to add to each output, which is zero while rounding decides no pivot."""
    evidence, eps, noise = predicted(prior, model), epsilon(prior.mean), model.noise._variance()
    scale, is_factor = (
        output_scale(prior, model.matrix, model.noise),
        isinstance(prior, CholeskyGaussian),
    )
    for_noise, for_scale = _FOR_A_FACTOR if is_factor else _FOR_A_COVARIANCE
    rounding = jnp.where(noise == 0, eps**for_scale, 0 if is_factor else 8 * eps) * scale
    floor = eps**for_noise * noise + rounding
    constant = (scale == 0).astype(scale.dtype)  # it has no gain, whatever its noise

    def for_a_factor() -> Array:
        """Noise as small as a factor's rounding would leave a gain of 1/ε on that rounding."""
        rows = output_rows(prior, model), diagonal_matrix(jnp.sqrt(floor + constant))
        is_determined = shares_of(rounding, triangularise(jnp.concatenate(rows, 1))) > 0.25
        return floor + constant + jnp.where(is_determined & (noise == 0), scale, 0)

    def for_a_covariance() -> Array:
        is_drowned = jnp.any((noise > 0) & (rounding > LARGEST_ERROR * noise))
        return nan_unless(~is_drowned, floor + constant + jitter(evidence.cov))

    lower = (
        evidence.scale_tril
        if is_factor
        else _definite.factor(evidence.cov + diagonal_matrix(constant))
    )
    is_clear = jnp.all(shares_of(floor, lower) < _CLEAR)
    return rarely(~is_clear, for_a_factor if is_factor else for_a_covariance, constant)


def _added_to_covariance(g: AnyGaussian, columns: Array, variances: Array) -> Gaussian:
    cov = g._covariance()
    return Gaussian._of(
        g.mean,
        rarely(
            jnp.any(variances != 0), lambda: cov + gram(columns * jnp.sqrt(variances)[None]), cov
        ),
    )


def _added_to_factor(g: AnyGaussian, columns: Array, variances: Array) -> CholeskyGaussian:
    def lower() -> Array:
        return triangularise(jnp.concatenate([g._root(), columns * jnp.sqrt(variances)[None]], 1))

    if isinstance(g, CholeskyGaussian):
        return g._replace(scale_tril=rarely(jnp.any(variances != 0), lower, g._root()))
    return CholeskyGaussian._of(g.mean, with_zero_noise_moving(lower(), g))
