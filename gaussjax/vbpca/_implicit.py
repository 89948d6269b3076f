"""Derivatives of a converged fit, from the fixed point itself and not the way there."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._ascent import sweep
from gaussjax.vbpca._bound import standard_bound
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._statistics import statistics
from gaussjax.vbpca.model import Prior

_REMEMBERED_DIRECTIONS = 40
_MOST_STEPS = 1000

Solution = tuple[Posterior, Array]


@jax.custom_jvp
def as_function_of(rows: Rows, prior: Prior, solution: Solution, converged: Array) -> Solution:
    """`solution`, a posterior and its bound, with the derivatives of the sweep's fixed point."""
    return solution


@as_function_of.defjvp
def _fixed_point_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    (rows, prior, _, converged), (d_rows, d_prior, _, _) = primals, tangents
    posterior, bound = as_function_of(*primals)
    point, unravel = ravel_pytree(posterior)
    unit = lax.stop_gradient(ravel_pytree(_units(posterior))[0])
    per_unit = jnp.where(unit > 0, 1 / unit, 0)

    def swept(point: Array, rows: Rows, prior: Prior) -> tuple[Array, Array]:
        at = unravel(point)
        stats = statistics(rows, at, prior)
        return per_unit * ravel_pytree(sweep(at, stats, prior))[0], standard_bound(at, stats, prior)

    _, (push, d_bound) = jax.jvp(
        lambda *data: swept(point, *data), (rows, prior), (d_rows, d_prior)
    )
    _, respond = jax.linearize(lambda point: swept(point, rows, prior), point)
    move = unit * lax.custom_linear_solve(lambda v: v - respond(unit * v)[0], push, _solve, _solve)
    # The bound is stationary in the posterior, so `d_bound` needs no term for the move.
    one_or_nan = jnp.where(converged, 1, bound.dtype.type(jnp.nan))
    return (posterior, bound), (unravel(move * one_or_nan), d_bound * one_or_nan)


def _units(posterior: Posterior) -> Posterior:
    """A natural size for a change in each number; zero for those that are held fixed."""
    w, mu, alpha, tau, counts = posterior
    is_live, noise = posterior.is_live, tau.mean**-0.5 * posterior.has_data
    deviations = jnp.sqrt(diagonal(w.cov))
    return Posterior(
        Gaussian(noise[:, None] * is_live[None], deviations[:, None] * deviations[:, :, None]),
        DiagonalGaussian(noise, mu.variance),
        Gamma(alpha.concentration * is_live, alpha.rate * is_live),
        tau,
        jnp.zeros_like(counts),
    )


def _solve(apply: Callable[[Array], Array], target: Array) -> Array:
    """Solve apply(x) = target by generalised conjugate residuals; NaN if that fails."""
    size = jnp.max(jnp.abs(target))
    residual = target / jnp.where(size > 0, size, 1)
    epsilon, start = jnp.finfo(target.dtype).eps, jnp.sum(residual**2)

    def is_running(state: tuple[Array, ...]) -> Array:
        step, _, residual, _, _ = state
        return (step < _MOST_STEPS) & (jnp.sum(residual**2) > epsilon**1.5 * start)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, x, residual, directions, images = state
        direction, image = residual, apply(residual)
        overlaps = dot(images, image)
        direction, image = (
            direction - dot(overlaps, directions),
            image - dot(overlaps, images),
        )
        length = jnp.linalg.norm(image)
        direction, image = direction / length, image / length
        reach, slot = dot(image, residual), step % _REMEMBERED_DIRECTIONS
        memory = directions.at[slot].set(direction), images.at[slot].set(image)
        return step + 1, x + reach * direction, residual - reach * image, *memory

    empty = jnp.zeros((_REMEMBERED_DIRECTIONS, len(target)), target.dtype)
    state: tuple[Array, ...] = jnp.array(0), jnp.zeros_like(target), residual, empty, empty
    _, x, residual, _, _ = lax.while_loop(is_running, improve, state)
    return x * jnp.where(jnp.sum(residual**2) <= epsilon * start, size, jnp.nan)
