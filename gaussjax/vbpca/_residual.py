"""The strongest directions in what a model leaves unexplained.

Each sweep multiplies a few probes by the residual's scatter matrix, so that a power iteration
rides along with the fit and costs no pass over the data.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._host import on_host
from gaussjax.vbpca._statistics import Statistics
from gaussjax.vbpca.model import Model

_FEWEST_PROBES = 8


class Residual(NamedTuple):
    """Its scatter matrix S, in units in which noise alone gives the identity."""

    probes: Array  # (d, k)
    sketch: Array  # S times them
    unit: Array  # (d, 1) the length that noise alone gives each column; zero if it is empty
    counts: Array  # (d,) its cells


def first_probes(model: Model) -> ArrayLike:
    """They are fixed, so that a fit is repeatable."""
    shape = model.mu.dim, min(max(model.w.dim, _FEWEST_PROBES), model.mu.dim)
    return np.linalg.qr(np.random.default_rng(0).standard_normal(shape))[0].astype(model.w.dtype)


@on_host
def residual_of(xp: Any, model: Model, stats: Statistics, probes: Array) -> Residual:
    # Latents take up some noise, and with holes not only along the loadings.
    missing = 1 - stats.counts / stats.overall.n
    squares = stats.counts / model.tau.mean
    return scaled(
        probes, stats.sketch, xp.maximum(squares - missing * stats.blur, squares / 4), stats.counts
    )


@on_host
def scaled(xp: Any, probes: Array, sketch: Array, squares: Array, counts: Array) -> Residual:
    unit = xp.sqrt(squares)[:, None]
    return Residual(probes * unit, sketch / (unit + (unit == 0)), unit, counts)


@on_host
def next_probes(xp: Any, residual: Residual) -> Array:
    unit = residual.unit
    return xp.linalg.qr(xp.nan_to_num(residual.sketch))[0] / xp.where(unit > 0, unit, xp.inf)


@on_host
def spectrum(xp: Any, residual: Residual) -> tuple[Array, Array]:
    """Eigenvectors and eigenvalues of S, largest first, by Nyström's approximation from below."""
    probes, sketch = xp.nan_to_num(residual.probes), xp.nan_to_num(residual.sketch)
    values, vectors = xp.linalg.eigh(probes.T @ sketch)
    rounding = 16 * xp.finfo(values.dtype).eps * values[-1] + xp.finfo(values.dtype).tiny
    root = sketch @ vectors / xp.sqrt(xp.maximum(values, 0) + rounding)
    directions, sizes, _ = xp.linalg.svd(root, full_matrices=False)
    return directions, sizes**2
