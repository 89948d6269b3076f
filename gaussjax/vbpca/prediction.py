"""What a fitted model says about rows, old or new."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._arguments import ArrayLike, as_mask, is_traced
from gaussjax.forms import DiagonalGaussian, Gaussian, LowRankGaussian
from gaussjax.linalg._basic import diagonal, dot
from gaussjax.vbpca._algebra import pack, packed_outer
from gaussjax.vbpca._columns import column_names, warn_of_empty_columns
from gaussjax.vbpca._draws import completed_table, drawn_parameters, filled
from gaussjax.vbpca._inputs import require_count, require_model, rows_for
from gaussjax.vbpca._latents import latents_of
from gaussjax.vbpca._posterior import Posterior, standardised
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model, Prior


def transform(model: Model, x: ArrayLike, observed: ArrayLike | None = None) -> Gaussian:
    """The posterior over each row's latents. Complete rows share one covariance."""
    return _transform(model, rows_for(model, x, observed))


@jax.jit
def _transform(model: Model, rows: Rows) -> Gaussian:
    arguments = standardised(model), model.prior
    if rows.is_complete:
        return Gaussian(*latents_of(rows, *arguments)[:2])
    return Gaussian(*rows.map(latents_of, *arguments, row_size=model.w.dim**2)[:2])


def impute(model: Model, x: ArrayLike, observed: ArrayLike) -> DiagonalGaussian:
    """The mean and variance of every cell, given the observed cells of its row.

    Observed cells are unchanged, with zero variance. The variance of the others includes the noise
    and the uncertainty of the latents and parameters. A column that the fit never saw is NaN.
    """
    return _impute(model, _rows_to_fill(model, x, observed))


def _rows_to_fill(model: Model, x: ArrayLike, observed: ArrayLike) -> Rows:
    rows = rows_for(model, x, as_mask(observed))
    if not is_traced(model.counts):
        warn_of_empty_columns(column_names(x, model.mu.dim), model.counts)
    return rows


@jax.jit
def _impute(model: Model, rows: Rows) -> DiagonalGaussian:
    return rows.map(_imputed_chunk, standardised(model), model.prior, row_size=model.w.dim**2)


def _imputed_chunk(rows: Rows, posterior: Posterior, prior: Prior) -> DiagonalGaussian:
    w, mu = posterior.w, posterior.mu
    m, cov, _, _ = latents_of(rows, posterior, prior)
    # The trace of a product of symmetric matrices, from their triangles.
    twice_off_diagonal = pack(2 - jnp.eye(w.dim, dtype=w.dtype)[None])
    spread = dot(pack(cov), (twice_off_diagonal * (packed_outer(w.mean) + pack(w.cov))).T)
    spread += dot(packed_outer(m), (twice_off_diagonal * pack(w.cov)).T)
    variance = jnp.maximum(spread, 0) + (mu.variance + 1 / posterior.noise_precision)[None]
    mean = filled(rows, dot(m, w.mean.T) + mu.mean[None], posterior, prior)
    variance = jnp.where(posterior.counts[None] > 0, variance, jnp.nan)
    variance = jnp.where(rows.observed, 0, variance * prior.scale.reshape(1, -1) ** 2)
    return DiagonalGaussian(mean, variance)


def sample_imputations(
    key: Array, model: Model, x: ArrayLike, observed: ArrayLike, n: int
) -> Array:
    """`n` completed tables, of shape (n, rows, features), for multiple imputation.

    The parameters are drawn once for each table, and the missing cells of a row jointly.
    """
    rows = _rows_to_fill(model, x, observed)
    return _sample_imputations(key, model, rows, require_count("n", n))


@functools.partial(jax.jit, static_argnums=3)
def _sample_imputations(key: Array, model: Model, rows: Rows, n: int) -> Array:
    def table(key: Array) -> Array:
        parameter_key, cell_key = jax.random.split(key)
        parameters = drawn_parameters(parameter_key, model)
        return completed_table(cell_key, parameters, model.prior, rows.values, rows.observed)

    return lax.map(table, jax.random.split(key, n))


def predictive(model: Model) -> LowRankGaussian:
    """The Gaussian with the mean and covariance of a new row, taking 1/⟨τ⟩ as the noise."""
    require_model("model", model)
    uncertainty = diagonal(model.w.cov).sum(axis=1) + model.mu.variance
    return LowRankGaussian(model.mu.mean, model.w.mean, uncertainty + 1 / model.tau.mean)
