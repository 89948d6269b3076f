"""Checks what callers pass, with errors that name the argument, the column or the cell."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array

from gaussjax._arguments import (
    ArrayLike,
    as_array,
    as_floats,
    as_mask,
    float_dtype,
    is_plain_call,
    is_traced,
    require_type,
)
from gaussjax.gamma import Gamma
from gaussjax.vbpca._columns import narrowed, require_numbers
from gaussjax.vbpca._host import compiled_unless_hosted, on_host
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model, Prior


def as_rows(
    x: ArrayLike, observed: ArrayLike, weights: ArrayLike = None, dtype: Any = None
) -> Rows:
    """If they are concrete, every cell that counts must be finite.

    Without a `dtype`, values on the host keep their own.
    """
    require_numbers("x", x, TypeError)
    values = as_array("x", x)
    if dtype is not None or isinstance(values, Array):
        with np.errstate(over="ignore"):
            values = values.astype(dtype or float_dtype(values), copy=False)
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"x has shape {values.shape}, expected (rows, features)")
    mask = None if observed is None else as_mask(observed)
    if isinstance(x, np.ma.MaskedArray) and mask is None and np.ma.is_masked(x):
        raise TypeError("x is a masked array; say which cells count with observed=~x.mask")
    if mask is not None and mask.shape != values.shape:
        raise ValueError(f"observed has shape {mask.shape}, expected that of x, {values.shape}")
    rows = Rows(values, mask, None if weights is None else _as_weights(weights, values))
    if is_plain_call(rows):
        _require_finite(rows)
    return rows


def _as_weights(weights: ArrayLike, values: ArrayLike) -> Any:
    weights = as_floats("weights", weights).astype(float_dtype(values))
    if weights.shape != values.shape[:1]:
        raise ValueError(f"weights has shape {weights.shape}, expected one for each of x's rows")
    if not is_traced(weights) and not ((weights >= 0) & (weights < np.inf)).all():
        raise ValueError("weights must be finite, and none negative")
    return weights


def prepared(
    model: Model, x: ArrayLike, observed: ArrayLike, weights: ArrayLike = None
) -> tuple[Rows, Model]:
    """Rows and a model that suit each other, in a float type that JAX allows."""
    require_model("model", model)
    model = narrowed(model)
    rows = as_rows(x, observed, weights, model.w.dtype)
    if rows.values.shape[1] != model.mu.dim:
        raise ValueError(f"x has {rows.values.shape[1]} columns, expected {model.mu.dim}")
    return rows, model


def require_a_row(rows: Rows) -> None:
    if not len(rows.values):
        raise ValueError(f"x has shape {rows.values.shape}, expected at least one row")


def require_model(name: str, model: Model) -> None:
    require_type(name, model, Model, "a vbpca.Model, such as fit(...).model")
    if model.w.mean.ndim != 2:
        raise ValueError(f"{name} is a batch of models; take one, or map over them with jax.vmap")


def require_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or is_traced(value):
        raise TypeError(f"{name} must be an integer, and static under jit; got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return operator.index(value)


def require_within(name: str, value: Any, lowest: float, highest: float = np.inf) -> None:
    value = as_array(name, value)
    if value.ndim or not (is_traced(value) or lowest <= value <= highest):
        raise ValueError(f"{name} must be one number from {lowest} to {highest}, got {value}")


def as_prior(prior: Prior | None, n_features: int, noise: str) -> Prior:
    """With arrays of the right shapes and signs in the fields that were given."""
    if noise not in ("isotropic", "diagonal"):
        raise ValueError(f"noise must be 'isotropic' or 'diagonal', got {noise!r}")
    prior = Prior() if prior is None else prior
    require_type("prior", prior, Prior, "a vbpca.Prior")
    per_feature = ("center", "scale") if noise == "diagonal" else ("center",)
    fields = {name: value for name, value in prior._asdict().items() if value is not None}
    for name, value in fields.items():
        if name in ("alpha", "tau"):
            require_type(f"prior.{name}", value, Gamma, "a Gamma")
        else:
            fields[name] = as_floats(f"prior.{name}", value)
        shapes = [(), (n_features,)] if name in per_feature else [()]
        for leaf in jax.tree.leaves(fields[name]):
            if leaf.shape not in shapes:
                expected = " or ".join(map(str, shapes))
                raise ValueError(
                    f"prior.{name} has shape {leaf.shape}, expected {expected} for {noise} noise"
                )
            lowest, wanted = (-np.inf, "finite") if name == "center" else (0, "finite and positive")
            if not is_traced(leaf) and not np.all(
                (lowest < (x := np.asarray(leaf))) & (x < np.inf)
            ):
                raise ValueError(f"prior.{name} must be {wanted}, got {leaf}")
    return Prior(**fields)


def _require_finite(rows: Rows) -> None:
    if _is_finite(rows):
        return
    row, column = map(int, _first_bad_cell(rows))
    raise ValueError(
        f"x[{row}, {column}] (row {row}, column {column}) is NaN or inf in {rows.values.dtype}. "
        "If it is missing, pass observed= with False there."
    )


@on_host
def _are_fine(xp: Any, rows: Rows) -> Array:
    is_fine = xp.isfinite(rows.values)
    is_fine = is_fine if rows.observed is None else is_fine | ~rows.observed
    return is_fine if rows.weights is None else is_fine | (rows.weights == 0)[:, None]


@compiled_unless_hosted
def _is_finite(rows: Rows) -> Array:
    return _are_fine(rows).all()


@compiled_unless_hosted
def _first_bad_cell(rows: Rows) -> tuple[Array, Array]:
    is_fine = _are_fine(rows)
    row = is_fine.all(axis=1).argmin()
    return row, (is_fine | (np.arange(len(is_fine)) != row)[:, None]).all(axis=0).argmin()
