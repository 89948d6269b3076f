"""Refuses columns that the float type cannot carry, and warns of empty ones."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike, as_array, is_traced
from gaussjax.vbpca._start import Moments

# Spreads whose variances and precisions fit the float type.
_SPREADS = {"float32": (1e-13, 1e15), "float64": (1e-130, 1e140)}


class EmptyColumnWarning(UserWarning):
    """A column had no observed cell."""


def review_columns(x: ArrayLike, observed: Any, moments: Moments, is_diagonal: bool) -> None:
    """`x` is the data as given, or rows that span their range; `moments` are what JAX sees."""
    if is_traced(moments):
        return
    count, mean, variance = map(np.asarray, moments)
    if not count.any():
        raise ValueError("x has no observed cell, so there is nothing to fit")
    names, spread = column_names(x, len(count)), np.sqrt(variance)
    lowest, highest = _SPREADS[mean.dtype.name]
    is_extreme = ~((lowest <= spread) & (spread <= highest))
    if not is_diagonal and lowest <= spread.max() <= highest:
        is_extreme[:] = False  # all columns then share the scale of the widest
    is_blurred = spread < 8 * np.spacing(np.abs(mean))
    suspects = np.flatnonzero((count > 1) & (is_blurred | is_extreme))
    if suspects.size and (not isinstance(x, Array) or x.is_fully_addressable):
        given = np.asarray(as_array("x", x))
        seen = np.broadcast_to(True if observed is None else observed, given.shape)
        for j in suspects:
            _require_representable(given[seen[:, j], j].astype(float), mean.dtype, names[j])
    warn_of_empty_columns(names, count)


def column_names(x: ArrayLike, n_features: int) -> list[Any]:
    return list(getattr(x, "columns", range(n_features)))


def warn_of_empty_columns(names: Sequence[Any], counts: ArrayLike) -> None:
    empty = [repr(names[j]) for j in np.flatnonzero(np.asarray(counts) == 0).tolist()]
    if empty:
        listing = ", ".join(empty[:10]) + (f" and {len(empty) - 10} more" if empty[10:] else "")
        message = f"column {listing} had no observed cell in the fit and is imputed as NaN"
        warnings.warn(message, EmptyColumnWarning, stacklevel=3)


def _require_representable(cells: np.ndarray, dtype: np.dtype, name: Any) -> None:
    extent, (lowest, highest) = np.ptp(cells), _SPREADS[dtype.name]
    if extent <= 64 * np.spacing(np.abs(cells).max()):
        return  # constant, but for rounding in how it was made
    if np.abs(cells.astype(dtype) - cells).max() > extent / 64:
        problem = f"lies near {cells[0]:.3g} and varies by {extent:.3g}, which {dtype} would erase"
    elif not 2 * lowest <= extent <= highest:
        problem = f"varies by {extent:.3g}, too far from 1 for {dtype} to hold its variances"
    else:
        return
    raise ValueError(
        f"column {name!r} of x {problem}. Centre and rescale it first, enable float64 in JAX, "
        "or use the estimators in gaussjax.sklearn."
    )
