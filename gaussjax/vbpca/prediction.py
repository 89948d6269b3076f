"""What a fitted model says about rows, old or new."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import gaussjax as gj
from gaussjax._arguments import ArrayLike, as_mask, is_traced
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._blocks import compiled, table_for
from gaussjax.vbpca._columns import column_names, narrowed, warn_of_empty_columns
from gaussjax.vbpca._host import compiled_unless_hosted, on_host
from gaussjax.vbpca._inputs import prepared, require_count, require_model
from gaussjax.vbpca._latents import Care, care_for, cell_moments, latents
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._units import standardised
from gaussjax.vbpca.model import Model


def transform(model: Model, x: ArrayLike, observed: ArrayLike | None = None) -> gj.Gaussian:
    """The posterior over each row's latents. Complete rows share one covariance."""
    return jax.device_put(_transform(*prepared(model, x, observed)))


@compiled_unless_hosted
def _transform(rows: Rows, model: Model) -> gj.Gaussian:
    if rows.observed is not None:
        return mapped(_latents, rows, model)
    standard, a_row = standardised(model), Rows(np.zeros((1, model.mu.dim), model.w.dtype))
    shared = compiled(_latents)(a_row, standard, care_for(standard))
    return gj.Gaussian._of(mapped(latent_means, rows, model), shared.cov)


def mapped(function: Any, rows: Rows, model: Model) -> Any:
    """`function(rows, model, care)` of each chunk, in standard units."""
    standard = standardised(model)
    return table_for(model, rows).map(function, standard, care_for(standard))


def _latents(rows: Rows, model: Model, care: Care | None) -> gj.Gaussian:
    return latents(rows, model, care).x


def latent_means(rows: Rows, model: Model, care: Care | None) -> Array:
    return latents(rows, model, care).x.mean


def impute(model: Model, x: ArrayLike, observed: ArrayLike) -> gj.DiagonalGaussian:
    """The mean and variance of every cell, given the observed cells of its row.

    Observed cells are unchanged, with zero variance. The variance of the others includes the noise
    and the uncertainty of the latents and parameters. A column that the fit never saw is NaN.
    """
    return jax.device_put(imputed(*_to_fill(model, x, observed)))


def _to_fill(model: Model, x: ArrayLike, observed: ArrayLike) -> tuple[Rows, Model]:
    rows, model = prepared(model, x, as_mask(observed))
    if not is_traced(model.counts):
        warn_of_empty_columns(column_names(x, model.mu.dim), model.counts)
    return rows, model


@compiled_unless_hosted
def imputed(rows: Rows, model: Model) -> gj.DiagonalGaussian:
    mean, variance = mapped(_predicted_cells, rows, model)
    variance = _where_unobserved(rows, model, 0, variance * model.prior.scale.reshape(1, -1) ** 2)
    return gj.DiagonalGaussian._of(_filled(rows, model, mean), variance)


def _predicted_cells(rows: Rows, model: Model, care: Care | None) -> tuple[Array, Array]:
    cells = cell_moments(latents(rows, model, care).x, model)
    return cells.mean, cells.variance + 1 / model.tau.mean.reshape(1, -1)


def _filled(rows: Rows, model: Model, standard: Array) -> Array:
    guess = model.prior.center[None] + standard * model.prior.scale.reshape(1, -1)
    return _where_unobserved(rows, model, rows.values, guess)


@on_host
def _where_unobserved(xp: Any, rows: Rows, model: Model, given: Array, guess: Array) -> Array:
    return xp.where(rows.observed, given, xp.where(model.counts > 0, guess, xp.nan))


def sample_imputations(
    key: Array, model: Model, x: ArrayLike, observed: ArrayLike, n: int
) -> Array:
    """`n` completed tables, of shape (n, rows, features), for multiple imputation.

    The parameters are drawn once for each table, and the missing cells of a row jointly.
    """
    return _sample_imputations(key, *_to_fill(model, x, observed), require_count("n", n))


@functools.partial(jax.jit, static_argnums=3)
def _sample_imputations(key: Array, rows: Rows, model: Model, n: int) -> Array:
    return lax.map(lambda key: completed(rows, model, key), jax.random.split(key, n))


def completed(rows: Rows, model: Model, key: Array, first_row: int = 0) -> Array:
    """One drawn table, or its rows from `first_row` on."""
    seeds = np.arange(first_row, first_row + len(rows.values)).astype(np.uint32)
    drawn, key = _drawn_parameters(key, standardised(model))
    table = table_for(model, rows._replace(seeds=seeds))
    return _filled(rows, model, table.map(_drawn_cells, drawn, care_for(drawn), key))


@jax.jit
def _drawn_parameters(key: Array, model: Model) -> tuple[Model, Array]:
    """A model that is certain of one draw of W, μ and τ, and a key for the cells."""
    w, mu, tau = model.w, model.mu, model.tau
    w_key, mu_key, tau_key, key = jax.random.split(key, 4)
    # An empty column's τ still has its prior, whose draws underflow.
    shape = jnp.maximum(tau.concentration, 0.5)
    drawn = model._replace(
        w=gj.Gaussian(gj.sample(w_key, w), jnp.zeros((w.dim, w.dim), w.dtype)),
        mu=gj.DiagonalGaussian(gj.sample(mu_key, mu), jnp.zeros_like(mu.variance)),
        tau=gj.Gamma(jax.random.gamma(tau_key, shape, dtype=w.dtype), tau.rate),
    )
    return drawn, key


def _drawn_cells(rows: Rows, model: Model, care: Care | None, key: Array) -> Array:
    """Matheron's rule: simulate rows, then correct them by how far off the observed cells are."""
    w, (d, q) = model.w.mean, model.w.mean.shape
    draws = jax.vmap(
        lambda seed: jax.random.normal(jax.random.fold_in(key, seed), (q + d,), w.dtype)
    )(rows.seeds)
    simulated = dot(draws[:, :q], w.T) + draws[:, q:] * model.tau.mean.reshape(1, -1) ** -0.5
    correction = latent_means(rows._replace(values=rows.values - simulated), model, care)
    return simulated + dot(correction, w.T) + model.mu.mean[None]


def predictive(model: Model) -> gj.LowRankGaussian:
    """The Gaussian with the mean and covariance of a new row, taking 1/⟨τ⟩ as the noise."""
    require_model("model", model)
    model = narrowed(model)
    uncertainty = diagonal(model.w.cov).sum(axis=1) + model.mu.variance
    return gj.LowRankGaussian(model.mu.mean, model.w.mean, uncertainty + 1 / model.tau.mean)
