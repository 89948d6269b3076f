"""Checks what callers pass, with errors that name the argument, the column or the cell."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._arguments import ArrayLike, as_array, as_floats, as_mask, is_traced, require_type
from gaussjax.gamma import Gamma
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca.model import Model, Prior


def as_rows(x: ArrayLike, observed: ArrayLike | None, dtype: Any = None) -> Rows:
    """A table and its mask. If they are concrete, every observed cell must be finite."""
    with np.errstate(over="ignore"):
        values = as_floats("x", x)
        values = values if dtype is None else values.astype(dtype, copy=False)
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"x has shape {values.shape}, expected (rows, features)")
    mask = None if observed is None else as_mask(observed)
    if isinstance(x, np.ma.MaskedArray) and mask is None and np.ma.is_masked(x):
        raise TypeError("x is a masked array; say which cells count with observed=~x.mask")
    if mask is not None and mask.shape != values.shape:
        raise ValueError(f"observed has shape {mask.shape}, expected that of x, {values.shape}")
    if not is_traced((values, mask)):
        _require_finite(values, mask)
    return Rows(values, mask)


def rows_for(model: Model, x: ArrayLike, observed: ArrayLike | None) -> Rows:
    """`as_rows` for data that must suit a model."""
    require_model("model", model)
    rows = as_rows(x, observed, model.w.dtype)
    require_width(rows, model)
    return rows


def require_model(name: str, model: Model) -> None:
    require_type(name, model, Model, "a vbpca.Model, such as fit(...).model")
    if model.w.mean.ndim != 2:
        raise ValueError(f"{name} is a batch of models; take one, or map over them with jax.vmap")


def require_width(rows: Rows, model: Model) -> None:
    if rows.values.shape[1] != model.mu.dim:
        raise ValueError(f"x has {rows.values.shape[1]} columns, expected {model.mu.dim}")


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


def is_diagonal(noise: str) -> bool:
    if noise not in ("isotropic", "diagonal"):
        raise ValueError(f"noise must be 'isotropic' or 'diagonal', got {noise!r}")
    return noise == "diagonal"


def as_prior(prior: Prior | None, n_features: int, noise: str) -> Prior:
    """With arrays of the right shapes and signs in the fields that were given."""
    prior = Prior() if prior is None else prior
    require_type("prior", prior, Prior, "a vbpca.Prior")
    per_feature = ("center", "scale") if is_diagonal(noise) else ("center",)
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


def _require_finite(values: Any, observed: Any) -> None:
    if isinstance(values, Array) or isinstance(observed, Array):
        row, column, is_bad = map(int, _first_bad_cell(values, observed))
    else:
        is_fine = np.isfinite(values) if observed is None else np.isfinite(values) | ~observed
        is_bad = not is_fine.all()
        row, column = divmod(int(is_fine.argmin()), values.shape[1]) if is_bad else (0, 0)
    if is_bad:
        raise ValueError(
            f"x[{row}, {column}] (row {row}, column {column}) is NaN or inf in {values.dtype}. "
            "If it is missing, pass observed= with False there."
        )


@jax.jit
def _first_bad_cell(values: Array, observed: Array | None) -> tuple[Array, Array, Array]:
    is_bad = ~jnp.isfinite(values) if observed is None else ~jnp.isfinite(values) & observed
    n, d = values.shape
    row = jnp.min(jnp.where(is_bad.any(axis=1), jnp.arange(n), n), initial=n)
    in_row = is_bad & (jnp.arange(n) == row)[:, None]
    return row, jnp.min(jnp.where(in_row.any(axis=0), jnp.arange(d), d)), row < n
