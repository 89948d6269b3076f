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
    may_underflow = (spread == 0) & (abs(moments.mean) < _SPREADS[moments.mean.dtype.name][0])
    spread = np.where(may_underflow, abs(moments.mean), spread)
    unit = spread if noise == "diagonal" else np.where(spread < spread.max(), 0, spread)
    _require_held("x", names, dtype, moments.mean, unit, spread * (given != dtype) / 3)


def narrowed(model: Model) -> Model:
    """A float64 model in float32, if JAX allows no more and that loses nothing that matters."""
    dtype = jax.dtypes.canonicalize_dtype(model.w.dtype)
    if dtype == model.w.dtype:
        return model
    mean, scale, noise = np.broadcast_arrays(model.mu.mean, model.prior.scale, model.tau.mean**-0.5)
    varies = np.hypot(noise, np.linalg.norm(model.w.mean, axis=1)) > 1e-5 * scale
    detail = varies * np.maximum(noise, 16 * np.finfo(dtype).eps * scale)
    _require_held("the model", range(len(mean)), dtype, mean, scale, detail)
    return cast(model, dtype=dtype)


def _require_held(
    owner: str, names: Sequence[Any], dtype: Any, mean: Any, unit: Any, detail: Any
) -> None:
    """`detail` is the least difference that matters in a column. Zeros are not checked."""
    (lowest, highest), limits = _SPREADS[dtype.name], np.finfo(dtype)
    is_usual = ((unit == 0) | ((lowest <= unit) & (unit <= highest))) & (abs(mean) < limits.max)
    is_erased = (detail > 0) & (detail < limits.eps * abs(mean))
    for j in np.flatnonzero(is_erased | ~is_usual).tolist():
        if is_usual[j]:
            problem = f"lies near {mean[j]:.3g}, where {dtype} would erase its variation"
        else:
            problem = f"is of size {np.fmax(unit[j], abs(mean[j])):.3g}, too far from 1 for {dtype}"
        raise ValueError(
            f"column {names[j]!r} of {owner} {problem}. Centre and rescale the data first, enable "
            "float64 in JAX, or use the estimators in gaussjax.sklearn."
        )


def warn_of_empty_columns(names: Sequence[Any], counts: ArrayLike) -> None:
    empty = [repr(names[j]) for j in np.flatnonzero(np.asarray(counts) == 0).tolist()]
    if empty:
        listing = ", ".join(empty[:10]) + (f" and {len(empty) - 10} more" if empty[10:] else "")
        message = f"column {listing} had no observed cell in the fit and is imputed as NaN"
        warnings.warn(message, UserWarning, stacklevel=3)
