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

# Cutting and joining suits every back end, but past this many pieces a gather compiles faster.
_MOST_PIECES = 32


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
    return _traced(array.astype(int), dim)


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
        x = separate(x, chosen, axis)[0]
    return x


def separate(x: Array, chosen: Coordinates, axis: int = 0) -> tuple[Array, Array]:
    """The chosen part of one example along `axis`, and the rest."""
    dim = x.shape[axis]
    groups: tuple[Any, Any] = chosen, complement(chosen, dim)
    if isinstance(chosen, tuple):
        starts = [[i for j, i in enumerate(g) if j == 0 or i != g[j - 1] + 1] for g in groups]
        cuts = sorted(starts[0] + starts[1])
        if 0 < len(cuts) <= _MOST_PIECES:
            pieces = dict(zip(cuts, jnp.split(x, cuts[1:], axis), strict=True))
            empty = [lax.slice_in_dim(x, 0, 0, axis=axis)]
            first, second = (lax.concatenate([pieces[i] for i in s] or empty, axis) for s in starts)
            return first, second
    first, second = (jnp.take(x, jnp.asarray(g, int), axis, mode="clip") for g in groups)
    return first, second


def blocks(a: Array, chosen: Coordinates) -> tuple[Array, Array, Array]:
    """The blocks chosen-chosen, chosen-rest and rest-rest of one matrix; the middle symmetrised."""
    (block, above), (below, corner) = (separate(rows, chosen, 1) for rows in separate(a, chosen))
    return block, 0.5 * (above + below.T), corner
