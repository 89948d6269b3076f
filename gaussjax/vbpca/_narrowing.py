"""Leaves retired components out of a pass over a large table, whose cost is quadratic in them."""

import math

import numpy as np

import gaussjax as gj
from gaussjax.vbpca._moves import is_retired
from gaussjax.vbpca._statistics import LatentSums, Statistics
from gaussjax.vbpca.model import Model, signal_and_blur

# Each width is compiled, so there are few of them, and none for a pass under some milliseconds.
_RATIO, _NARROWEST, _LEAST_WORK = 0.6, 4, 10**8
# A retired latent then keeps its prior, which costs the bound the square of this for each row.
_NEGLIGIBLE_BLUR = 1e-3


def components_to_visit(model: Model) -> np.ndarray:
    """For a model on the host: all that matter, and others to make up one of the widths."""
    matters = ~is_retired(model) | (signal_and_blur(model)[1] > _NEGLIGIBLE_BLUR)
    width = model.w.dim
    while model.counts.max() * model.mu.dim * model.w.dim**2 > _LEAST_WORK:
        if (narrower := math.ceil(_RATIO * width)) < max(matters.sum(), _NARROWEST):
            break
        width = narrower
    return np.sort(np.argsort(~matters, kind="stable")[:width])


def with_only(model: Model, kept: np.ndarray) -> Model:
    w = gj.Gaussian._of(model.w.mean[:, kept], model.w.cov[:, kept[:, None], kept])
    return model._replace(w=w, alpha=None)  # type: ignore[arg-type]


def widened(stats: Statistics, kept: np.ndarray, n_components: int) -> Statistics:
    """The other latents are standard normal, and independent of everything."""

    def spread(columns: np.ndarray) -> np.ndarray:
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
