"""Turns what callers pass into arrays, with errors that name the argument."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._fusion import is_being_compiled
from gaussjax._fusion._jax import is_tracer

ArrayLike: TypeAlias = Any  # an array, a nested list, a DataFrame: whatever NumPy can convert


def is_traced(tree: Any) -> bool:
    return any(map(is_tracer, jax.tree_util.tree_leaves(tree)))


def is_plain_call(arguments: Any) -> bool:
    """Whether results will be concrete: under `jit`, even those of constants are not."""
    return not is_traced(arguments) and not is_being_compiled()


def as_array(name: str, value: ArrayLike) -> Any:
    """A JAX or NumPy array of real numbers or booleans; host data stays on the host."""
    if not isinstance(value, Array):
        try:
            value = jnp.asarray(value) if is_traced(value) else _on_host(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    return value


def _on_host(value: ArrayLike) -> np.ndarray:
    if np.ma.is_masked(value):
        return value.astype(float).filled(np.nan)
    array = np.asarray(value)
    return np.array(array.tolist()) if array.dtype == object else array  # nullable DataFrames


def float_dtype(*values: ArrayLike, default: Any = float) -> np.dtype:
    """The widest float among `values`, float32 at least. Lists and integers have no say."""
    widths = [
        value.dtype.itemsize
        for value in values
        if hasattr(value, "dtype")
        and not getattr(value, "weak_type", False)
        and (value.dtype == np.float32 or jnp.issubdtype(value.dtype, jnp.floating))
    ]
    widest = default if not widths else np.float64 if max(widths) > 4 else np.float32
    return jax.dtypes.canonicalize_dtype(widest)


def as_floats(name: str, value: ArrayLike, default: Any = float) -> Any:
    """`value` as floats: its own width if it has one, else `default`."""
    if isinstance(value, Array) and value.dtype == np.float32 and not value.weak_type:
        return value  # the usual case, which plain calls need to be quick
    array = as_array(name, value)
    dtype = float_dtype(array if hasattr(value, "dtype") else None, default=default)
    return array if array.dtype == dtype else array.astype(dtype)


def as_mask(observed: ArrayLike) -> Any:
    mask = as_array("observed", observed)
    if mask.dtype != bool:
        raise TypeError(f"observed must be boolean, True where observed, got dtype {mask.dtype}")
    return mask


def require_shape(name: str, array: Any, *event: int | str, why: str = "") -> None:
    """Require these trailing axes. A string is any length, the same wherever it is repeated."""
    trailing = array.shape[array.ndim - len(event) :]
    if trailing == event:
        return
    named: dict[str, int] = {}
    if array.ndim < len(event) or any(
        length != (named.setdefault(wanted, length) if isinstance(wanted, str) else wanted)
        for length, wanted in zip(trailing, event, strict=True)
    ):
        expected = ", ".join(["...", *map(str, event)])
        raise ValueError(f"{name} has shape {array.shape}, expected ({expected}) {why}".strip())


def require_type(name: str, value: Any, kind: type, description: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {description}, got {type(value).__name__}")


def broadcast_batches(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listing = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"batch shapes do not broadcast: {listing}") from None
