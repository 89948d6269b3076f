"""Leaves retired components out of a pass over a large table, whose cost is quadratic in them."""

import math

import numpy as np
from jax import Array

import gaussjax as gj
from gaussjax._arguments import ArrayLike, is_traced
from gaussjax.vbpca._host import to_host
from gaussjax.vbpca._moves import is_retired
from gaussjax.vbpca._rows import Table
from gaussjax.vbpca._statistics import LatentSums, Statistics, statistics
from gaussjax.vbpca.model import Model, signal_and_blur

# Each width is compiled, so there are few of them, and none for a pass under some milliseconds.
_RATIO, _NARROWEST, _LEAST_WORK = 0.6, 4, 10**8
# A retired latent then keeps its prior, which costs the bound the square of this for each row.
_NEGLIGIBLE_BLUR = 1e-3


def narrow_statistics(table: Table, model: Model, probes: Array) -> Statistics:
    """`statistics`, from fewer components where that saves time. Under `jit` it cannot."""
    if is_traced(model) or table.is_complete:
        return statistics(table, model, probes)
    kept = components_to_visit(model)
    if len(kept) == model.w.dim:
        return statistics(table, model, probes)
    w = gj.Gaussian._of(model.w.mean[:, kept], model.w.cov[:, kept[:, None], kept])
    return _widened(to_host(statistics(table, model._replace(w=w), probes)), kept, model.w.dim)


def components_to_visit(model: Model) -> np.ndarray:
    """All that matter, and others to make up one of the widths."""
    matters = ~is_retired(model) | (signal_and_blur(model)[1] > _NEGLIGIBLE_BLUR)
    width = model.w.dim
    while model.counts.max() * model.mu.dim * model.w.dim**2 > _LEAST_WORK:
        if (narrower := math.ceil(_RATIO * width)) < max(int(matters.sum()), _NARROWEST):
            break
        width = narrower
    return np.sort(np.argsort(~matters, kind="stable")[:width])


def _widened(stats: Statistics, kept: np.ndarray, n_components: int) -> Statistics:
    """The other latents are standard normal, and independent of everything."""

    def spread(columns: ArrayLike) -> ArrayLike:
        wide = np.zeros((len(columns), n_components), columns.dtype)
        wide[:, kept] = columns
        return wide

    def wide(sums: LatentSums) -> LatentSums:
        gram = sums.n[:, None, None] * np.eye(n_components, dtype=sums.n.dtype)
        gram[:, kept[:, None], kept] = sums.gram
        return LatentSums(sums.n, spread(sums.x), gram)

    return stats._replace(
        overall=wide(stats.overall), by_feature=wide(stats.by_feature), ex=spread(stats.ex)
    )
