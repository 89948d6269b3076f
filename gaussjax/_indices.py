"""Sets of coordinates, known at trace time or traced."""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._arguments import as_array

IndexLike: TypeAlias = Any  # a list, tuple, range, slice or integer array
Coordinates: TypeAlias = tuple[int, ...] | Array

# Slices suit every back end, but past this many a gather compiles faster.
_MOST_SLICES = 24


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Known:
    chosen: tuple[int, ...]
    rest: tuple[int, ...]
    is_valid: bool = True


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Traced:
    chosen: Array
    rest: Array
    is_valid: Array


Split: TypeAlias = _Known | _Traced
"""The chosen coordinates in the caller's order, and the rest in ascending order."""


def split(name: str, indices: IndexLike, dim: int) -> Split:
    """Check `indices` against `dim` coordinates."""
    if isinstance(indices, slice):
        indices = range(dim)[indices]
    array = as_array(name, indices)
    listed = indices if isinstance(indices, list | tuple) else ()
    if array.dtype == bool or any(isinstance(i, bool | np.bool_) for i in listed):
        raise TypeError(f"{name} must be integers, got booleans; masks go to `observed=`")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers, got dtype {array.dtype}")
    if array.ndim != 1:
        raise ValueError(
            f"{name} has shape {array.shape}, expected one axis; for a set per example use jax.vmap"
        )
    if not isinstance(array, jax.core.Tracer):
        return _known(name, tuple(array.tolist()), dim)
    if len(array) > dim:
        raise ValueError(f"{name} has {len(array)} entries, but there are only {dim} coordinates")
    return _traced(array.astype(int), dim)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _known(name: str, indices: tuple[int, ...], dim: int) -> _Known:
    seen: set[int] = set()
    for index in indices:
        if not -dim <= index < dim:
            raise ValueError(f"{name} holds {index}, which is out of range for {dim} coordinates")
        if index % dim in seen:
            raise ValueError(f"{name} repeats coordinate {index % dim}")
        seen.add(index % dim)
    chosen = tuple(i % dim for i in indices)
    return _Known(chosen, complement(chosen, dim))


def _traced(indices: Array, dim: int) -> _Traced:
    chosen = indices % dim
    is_distinct = jnp.all(jnp.diff(jnp.sort(chosen)) != 0)
    is_valid = jnp.all((-dim <= indices) & (indices < dim)) & is_distinct
    return _Traced(chosen, complement(chosen, dim), is_valid)


def complement(chosen: Any, dim: int) -> Any:
    """The other coordinates in ascending order, known if `chosen` are."""
    if isinstance(chosen, tuple):
        return tuple(sorted(set(range(dim)).difference(chosen)))
    return jnp.flatnonzero(jnp.ones(dim, bool).at[chosen].set(False), size=dim - len(chosen))


def chosen_then_rest(by: Split) -> Coordinates:
    return by.chosen + by.rest if isinstance(by, _Known) else jnp.concatenate([by.chosen, by.rest])


def take(x: Array, *coordinates: Coordinates) -> Array:
    """Select along the leading axes of one example: rows, then columns."""
    for axis, chosen in enumerate(coordinates):
        runs = _runs(chosen) if isinstance(chosen, tuple) else None
        if runs is not None and len(runs) <= _MOST_SLICES:
            slices = [lax.slice_in_dim(x, run.start, run.stop, run.step, axis) for run in runs]
            x = lax.concatenate(slices, axis)
        else:
            x = jnp.take(x, jnp.asarray(chosen), axis, mode="clip")
    return x


def _runs(indices: tuple[int, ...]) -> list[range]:
    """Cut `indices` into ascending, evenly spaced runs."""
    runs: list[range] = []
    for index in indices:
        last = runs[-1] if runs else None
        if last and index > last[-1] and (len(last) == 1 or index - last[-1] == last.step):
            runs[-1] = range(last.start, index + 1, index - last[-1])
        else:
            runs.append(range(index, index + 1))
    return runs or [range(0)]
