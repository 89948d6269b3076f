"""The Gamma distribution, which is the conjugate prior of a precision."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._arguments import ArrayLike
from gaussjax._pytree import Batched

# From here up, three terms of Stirling's series are exact to float32, and the direct form is not.
_SERIES_FROM = {"float32": 8.0, "float64": 100.0}


class Gamma(Batched):
    """The density proportional to x^(`concentration` − 1) exp(−`rate` x); every axis is batch."""

    _fields = {"concentration": 0, "rate": 0}
    concentration: Array
    rate: Array

    def __init__(self, concentration: ArrayLike, rate: ArrayLike) -> None:
        self._set_fields(concentration, rate)

    @property
    def mean(self) -> Array:
        """⟨x⟩."""
        return self.concentration / self.rate

    @property
    def mean_log(self) -> Array:
        """⟨log x⟩."""
        return lax.digamma(self.concentration) - jnp.log(self.rate)


@jax.jit
def gamma_kl(p: Gamma, q: Gamma) -> Array:
    """KL(p ‖ q), arranged so that nothing of the size of a large concentration cancels."""
    with jax.numpy_rank_promotion("allow"):
        a, b = p.concentration, q.concentration
        ratio = p.mean / q.mean
        (remainder_a, gap_a), (remainder_b, _) = _beyond_stirling(a), _beyond_stirling(b)
        shape_term = (a - b) * gap_a - remainder_a + remainder_b + 0.5 * jnp.log(a / b)
        return shape_term + b * (ratio - 1 - jnp.log(ratio))


def _beyond_stirling(a: Array) -> tuple[Array, Array]:
    """log Γ(a) less Stirling's approximation, and ψ(a) − log a."""
    is_large = a > _SERIES_FROM[a.dtype.name]
    small, t = jnp.where(is_large, 1, a), 1 / jnp.where(is_large, a, 1)
    stirling = (small - 0.5) * jnp.log(small) - small + 0.5 * math.log(2 * math.pi)
    return (
        jnp.where(is_large, t / 12 - t**3 / 360 + t**5 / 1260, lax.lgamma(small) - stirling),
        jnp.where(
            is_large,
            -t / 2 - t**2 / 12 + t**4 / 120 - t**6 / 252,
            lax.digamma(small) - jnp.log(small),
        ),
    )
