"""Lends a fitted model's spare components to the correlations that it left in its residual."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax._arguments import ArrayLike
from gaussjax.linalg._basic import dot, einsum
from gaussjax.vbpca._blocks import table_for
from gaussjax.vbpca._host import compiled_unless_hosted, on_host, select
from gaussjax.vbpca._inputs import prepared
from gaussjax.vbpca._latents import Care, care_for, latents
from gaussjax.vbpca._moves import is_retired, with_more
from gaussjax.vbpca._rows import Rows, Table
from gaussjax.vbpca._units import arranged, in_data_units, standardised
from gaussjax.vbpca.model import Model

_MOST_FEATURES = 1000  # as it forms d × d matrices
_LEAST_EIGENVALUE = 0.1  # correlations taken in pairs need not be definite


def refine(model: Model, x: ArrayLike, observed: ArrayLike | None = None) -> Model:
    """A model that predicts real tables better, given the rows that `model` was fitted to.

    The bound charges more for a weak component than its error warrants, so a fit drops many that
    would each help a little. This estimates the correlations of the noise, shrinks them by James
    and Stein's rule, and puts their leading directions into the dead components. The bound falls.
    If chance explains the correlations, or there are over 1,000 features, nothing changes.
    """
    return jax.device_put(_refine(*prepared(model, x, observed)))


@compiled_unless_hosted
def _refine(rows: Rows, model: Model) -> Model:
    return refined(table_for(model, rows), model)


def refined(table: Table, model: Model) -> Model:
    if model.mu.dim > _MOST_FEATURES:
        return model
    standard = standardised(model)
    sums = table.total(_sums_over_pairs, standard, care_for(standard))
    better, is_warranted = _with_correlations(standard, *sums)
    return select(is_warranted, in_data_units(arranged(better), model.prior), model)


def _sums_over_pairs(rows: Rows, model: Model, care: Care | None) -> tuple[Array, ...]:
    """For each pair of features, of 1, the product of their standardised noises, and its square."""
    x, _, trust, centred, _ = latents(rows, model, care)
    seen, w = jnp.broadcast_to(trust > 0, centred.shape), model.w.mean
    unit = seen * jnp.sqrt(model.tau.mean.reshape(1, -1))
    error = unit * (centred - dot(x.mean, w.T))
    blur = unit[:, None] * einsum("nkl,dk->nld", gj.linalg.cholesky(x.cov), w)

    def scatter(terms: Array) -> Array:
        weighted = jnp.expand_dims(rows.weights, range(1, terms.ndim)) * terms
        return dot(weighted.reshape(-1, len(w)).T, terms.reshape(-1, len(w)))

    return scatter(seen.astype(w.dtype)), scatter(error) + scatter(blur), scatter(error**2)


@on_host
def _with_correlations(
    xp: Any, model: Model, pairs: Array, products: Array, squares: Array
) -> tuple[Model, Array]:
    d, is_free = len(pairs), is_retired(model)
    is_pair = ~xp.eye(d, dtype=bool) & (pairs > 0)
    found, by_chance = (is_pair * products**2).sum(), (is_pair * squares).sum()
    # Chance varies with the number of pairs, and a fit to few rows adds to it.
    doubt = (
        4 / xp.sqrt(is_pair.sum(dtype=pairs.dtype))
        + (~is_free).sum(dtype=pairs.dtype) / model.counts.max()
    )
    is_warranted = is_free.any() & (found > (1 + doubt) * by_chance)
    trusted = xp.where(is_warranted, 1 - by_chance / found, 0)
    sizes, directions = xp.linalg.eigh(trusted * xp.where(is_pair, products / pairs, 0))
    sizes, directions = xp.maximum(1 + sizes[::-1], _LEAST_EIGENVALUE), directions[:, ::-1]
    is_left = xp.arange(d) >= xp.minimum(is_free.sum(), d - 1)
    noise, tau = xp.mean(sizes, where=is_left), model.tau
    signal = ~is_left * xp.maximum(sizes - noise, 0)
    loadings = directions * xp.sqrt(signal * (model.counts > 0)[:, None] / tau.mean.reshape(-1, 1))
    quieter = model._replace(tau=gj.Gamma._of(tau.concentration, tau.rate * noise))
    return with_more(quieter, loadings), is_warranted
