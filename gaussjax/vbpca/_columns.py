"""Refuses columns that are not numbers, or that the float type cannot carry."""

import datetime
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._units import Moments, cast
from gaussjax.vbpca.model import Model

# Spreads whose variances and precisions fit the float type.
_SPREADS = {"float32": (1e-13, 1e15), "float64": (1e-130, 1e140)}
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


def column_names(x: ArrayLike, n_features: int) -> list[Any]:
    return list(getattr(x, "columns", range(n_features)))


def require_numbers(name: str, x: ArrayLike, error: type[Exception]) -> None:
    """NumPy would take a time for a number, and NaT for −9.2e18."""
    if is_frame := hasattr(x, "columns") and hasattr(x, "dtypes"):
        columns = x.items() if hasattr(x, "items") else zip(x.columns, x, strict=True)
    elif isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "OMm":
        columns = enumerate(x.T)
    else:
        return
    for label, column in columns:
        if getattr(column.dtype, "kind", "O") in "biuf":
            continue
        cells, place = np.asarray(column), f"column {label!r} of {name}"
        if any(issubclass(kind, _TIMES) for kind in set(map(type, cells))):
            raise error(f"{place} holds dates or durations. Drop it, or turn it into numbers.")
        try:
            cells.astype(float if is_frame else object)
        except (TypeError, ValueError) as cause:
            raise error(f"{place} must hold real numbers: {cause}. Drop or encode it.") from None


def require_representable(
    moments: Moments, names: Sequence[Any], noise: str, dtype: np.dtype, given: np.dtype
) -> None:
    """The data have these moments in the type `given`, and a model is to hold them in `dtype`."""
    if not moments.cells.any():
        raise ValueError("x has no observed cell, so there is nothing to fit")
    spread = np.where(moments.varies | ~np.isfinite(moments.variance), moments.variance**0.5, 0)
    is_erased = (spread > 0) & (spread < 4 * _spacing(moments.mean, dtype)) & (given != dtype)
    widest = spread if noise == "diagonal" else np.where(spread < spread.max(), 0, spread)
    _refuse(
        names, "x", dtype, moments.mean, spread, is_erased, _is_extreme(moments.mean, widest, dtype)
    )


def narrowed(model: Model) -> Model:
    """A float64 model in float32, if JAX allows no more and that loses nothing that matters."""
    dtype = jax.dtypes.canonicalize_dtype(model.w.dtype)
    if dtype == model.w.dtype:
        return model
    mean, scale = model.mu.mean, np.broadcast_to(model.prior.scale, model.mu.mean.shape)
    noise = np.broadcast_to(model.tau.mean**-0.5, mean.shape)
    varies = np.hypot(noise, np.linalg.norm(model.w.mean, axis=1)) > 1e-5 * scale
    spacing = _spacing(mean, dtype)
    is_erased = varies & (spacing > noise / 2) & (spacing > 16 * _spacing(scale, dtype))
    _refuse(
        range(len(mean)),
        "the model",
        dtype,
        mean,
        noise,
        is_erased,
        _is_extreme(mean, scale, dtype),
    )
    return cast(model, dtype=dtype)


def _spacing(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.abs(x) * np.finfo(dtype).eps * 0.75


def _is_extreme(mean: np.ndarray, spread: np.ndarray, dtype: np.dtype) -> np.ndarray:
    lowest, highest = _SPREADS[dtype.name]
    is_usual = (spread == 0) | ((lowest <= spread) & (spread <= highest))
    return ~is_usual | (np.abs(mean) > np.finfo(dtype).max)


def _refuse(
    names: Sequence[Any],
    owner: str,
    dtype: np.dtype,
    mean: Any,
    spread: Any,
    is_erased: Any,
    is_extreme: Any,
) -> None:
    for j in np.flatnonzero(is_erased | is_extreme):
        problem = f"which {dtype} would erase"
        problem = f"too far from 1 for {dtype} to hold its variances" if is_extreme[j] else problem
        raise ValueError(
            f"column {names[j]!r} of {owner} lies near {mean[j]:.3g} and varies by {spread[j]:.3g}, "
            f"{problem}. Centre and rescale the data first, enable float64 in JAX, or use the "
            "estimators in gaussjax.sklearn."
        )


def warn_of_empty_columns(names: Sequence[Any], counts: ArrayLike) -> None:
    empty = [repr(names[j]) for j in np.flatnonzero(np.asarray(counts) == 0).tolist()]
    if empty:
        listing = ", ".join(empty[:10]) + (f" and {len(empty) - 10} more" if empty[10:] else "")
        message = f"column {listing} had no observed cell in the fit and is imputed as NaN"
        warnings.warn(message, UserWarning, stacklevel=3)
