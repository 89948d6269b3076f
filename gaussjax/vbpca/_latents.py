"""The posterior of each row's latents, given that of the parameters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gaussjax import backends
from gaussjax._fusion import in_any_example
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._algebra import complete_square, pack, packed_outer, unpack
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Prior

# The largest relative rounding error tolerated in a row's covariance.
_LARGEST_ERROR = 0.01


class Latents(NamedTuple):
    """Complete rows share `cov`, `logdet_precision` and `weights`, which then have length one.

    `weights` is the share of its noise precision that each cell was given: 0 if unobserved, and
    otherwise 1 except where `_bearable_weights` had to step in.
    """

    mean: Array
    cov: Array
    logdet_precision: Array
    weights: Array


def latents_of(rows: Rows, posterior: Posterior, prior: Prior) -> Latents:
    return infer(posterior, centred_rows(rows, posterior, prior)[0], rows.observed)


def centred_rows(rows: Rows, posterior: Posterior, prior: Prior) -> tuple[Array, Array]:
    """Like `Rows.measured`, in the prior's units and less ⟨μ⟩."""
    values, ones = rows.measured(prior.center, prior.scale)
    return values - ones[:, None] * posterior.mu.mean[None], ones


def infer(posterior: Posterior, centred: Array, observed: Array | None) -> Latents:
    """The latents of rows in the prior's units, from which μ has been subtracted."""
    w, tau = posterior.w, (posterior.noise_precision * posterior.has_data)[:, None]
    moments = tau * (packed_outer(w.mean) + pack(w.cov))
    identity = jnp.eye(w.dim, dtype=w.dtype)[None]

    def solve(weights: Array) -> tuple[Latents, Array]:
        by_feature = jnp.broadcast_to(weights, (len(weights), len(tau)))
        precision = identity + unpack(dot(by_feature, moments))
        mean, cov, logdet = complete_square(precision, dot(weights * centred, tau * w.mean))
        cancellation = jnp.max(diagonal(precision) * diagonal(cov), axis=1)
        return Latents(mean, cov, logdet, weights), cancellation

    if observed is None and posterior.tau.batch_shape == ():
        return solve(jnp.ones((1, 1), w.dtype))[0]  # orthogonal columns of W cancel nothing
    weights = (jnp.ones((1, len(tau))) if observed is None else observed).astype(w.dtype)
    latents, cancellation = solve(weights)
    is_sound = cancellation * jnp.finfo(w.dtype).eps < _LARGEST_ERROR

    def repaired() -> Latents:
        bearable = weights * _bearable_weights(posterior)[None]
        with backends.use("library"):  # too rare to be worth compiling a kernel
            return solve(jnp.where(is_sound[:, None], weights, bearable))[0]

    return lax.cond(in_any_example(~is_sound.all()), repaired, lambda: latents)


def _bearable_weights(posterior: Posterior) -> Array:
    """Discounts that keep any row's precision matrix within reach of the float type.

    An almost noiseless cell pins one mixture of latents. If the row's other cells leave the rest
    loose, elimination cancels by τ times the squares of all the cell's loadings but the largest.
    Such a row is read as if its sharpest cells were a little noisier.
    """
    squares = lax.stop_gradient(posterior.w.mean**2 * posterior.noise_precision[:, None])
    lesser = jnp.sum(jnp.sort(squares, axis=1)[:, :-1], axis=1)
    return jnp.minimum(_LARGEST_ERROR / (jnp.finfo(squares.dtype).eps * lesser), 1)
