"""Derivatives of a converged fit, from the fixed point itself and not the way there."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

import gaussjax as gj
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._rows import InPlace
from gaussjax.vbpca._statistics import statistics
from gaussjax.vbpca._sweep import bound_and_next
from gaussjax.vbpca.model import Model, Prior, relevance

_REMEMBERED_DIRECTIONS = 40
_MOST_STEPS = 1000

Solution = tuple[Model, Array]


@jax.custom_jvp
def as_function_of(table: InPlace, prior: Prior, solution: Solution, converged: Array) -> Solution:
    """`solution`, a model and its bound, with the derivatives of the sweep's fixed point."""
    return solution


@as_function_of.defjvp
def _fixed_point_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    (table, prior, _, converged), (d_table, d_prior, _, _) = primals, tangents
    model, bound = as_function_of(*primals)
    is_live, no_probes = relevance(model) > 1, model.w.mean[:, :0]
    point, unravel = ravel_pytree(model._replace(prior=Prior()))
    unit = lax.stop_gradient(ravel_pytree(_units(model, is_live))[0])
    per_unit = jnp.where(unit > 0, 1 / unit, 0)

    def swept(point: Array, table: InPlace, prior: Prior) -> tuple[Array, Array]:
        at = unravel(point)._replace(prior=prior)
        bound, better = bound_and_next(at, statistics(table, at, no_probes), is_live)
        return per_unit * ravel_pytree(better._replace(prior=Prior()))[0], bound

    _, (push, d_bound) = jax.jvp(
        lambda *data: swept(point, *data), (table, prior), (d_table, d_prior)
    )
    _, respond = jax.linearize(lambda point: swept(point, table, prior), point)
    move = unit * lax.custom_linear_solve(lambda v: v - respond(unit * v)[0], push, _solve, _solve)
    # The bound is stationary in the posterior, so `d_bound` needs no term for the move.
    one_or_nan = jnp.where(converged, 1, bound.dtype.type(jnp.nan))
    d_model = unravel(move * one_or_nan)._replace(prior=d_prior)
    return (model, bound), (d_model, d_bound * one_or_nan)


def _units(model: Model, is_live: Array) -> tuple:
    """A natural size for a change in each number; zero for those that are held fixed."""
    w, mu, alpha, tau, _, counts = model
    noise, deviations = tau.mean**-0.5 * (counts > 0), jnp.sqrt(diagonal(w.cov))
    return (
        gj.Gaussian(noise[:, None] * is_live[None], deviations[:, None] * deviations[:, :, None]),
        gj.DiagonalGaussian(noise, mu.variance),
        gj.Gamma(alpha.concentration * is_live, alpha.rate * is_live),
        tau,
        counts,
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
