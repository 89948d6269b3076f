"""Sets of coordinates, known at trace time or traced."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._arguments import as_array, is_traced
from gaussjax._fusion import is_being_compiled

IndexLike: TypeAlias = Any  # a list, tuple, range, slice or integer array
Coordinates: TypeAlias = tuple[int, ...] | Array

# Cutting and joining suits every back end, but past this many pieces a gather compiles faster.
_MOST_PIECES = 32
# Up to here, comparing every coordinate with every index is quick, and stays inside a kernel.
_MOST_COMPARED = 128


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Known:
    chosen: tuple[int, ...]
    rest: tuple[int, ...]
    is_valid: bool = True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Listed:
    """Indices that a kernel reads when it runs. Its properties are for one example."""

    indices: Array
    dim: int = dataclasses.field(metadata={"static": True})

    @property
    def chosen(self) -> Array:
        return jnp.where(self.indices < 0, self.indices + self.dim, self.indices)

    @property
    def rest(self) -> Array:
        count, dtype = self.dim - len(self.indices), self.indices.dtype
        if self.dim > _MOST_COMPARED:
            return jnp.flatnonzero(self._is_free, size=count).astype(dtype)
        return jnp.sum(jnp.cumsum(self._is_free)[:, None] <= jnp.arange(count)[None], 0, dtype)

    @property
    def is_valid(self) -> Array:
        """An index that repeats, or is out of range, leaves a coordinate too many."""
        return jnp.sum(self._is_free) == self.dim - len(self.indices)

    @property
    def _is_free(self) -> Array:
        if self.dim > _MOST_COMPARED:
            free = jnp.ones(self.dim, bool).at[self.chosen]
            return free.set(False, mode="drop", wrap_negative_indices=False)
        places = jnp.arange(self.dim, dtype=self.indices.dtype)
        return jnp.all(self.chosen[:, None] != places[None], axis=0)


Split: TypeAlias = _Known | _Listed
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
    if not is_traced(array):
        known = _known(name, tuple(array.tolist()), dim)
        # Compiled into the kernel, each set that a loop of plain calls meets would need its own.
        is_one_of_few = known.chosen in ((*range(len(array)),), (*range(dim - len(array), dim),))
        return (
            known if is_one_of_few or is_being_compiled() else _Listed(array.astype(np.int32), dim)
        )
    if len(array) > dim:
        raise ValueError(f"{name} has {len(array)} entries, but there are only {dim} coordinates")
    return _Listed(array.astype(int), dim)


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
    return _Known(chosen, _complement(chosen, dim))


def _complement(chosen: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return tuple(sorted(set(range(dim)).difference(chosen)))


def chosen_then_rest(by: Split) -> Coordinates:
    return by.chosen + by.rest if isinstance(by, _Known) else jnp.concatenate([by.chosen, by.rest])


def take(x: Array, *coordinates: Coordinates) -> Array:
    """Select along the leading axes of one example: rows, then columns."""
    for axis, chosen in enumerate(coordinates):
        rest = _complement(chosen, x.shape[axis]) if isinstance(chosen, tuple) else chosen[:0]
        x = separate(x, chosen, rest, axis)[0]
    return x


def separate(
    x: Array, chosen: Coordinates, rest: Coordinates, axis: int = 0
) -> tuple[Array, Array]:
    """The chosen part of one example along `axis`, and the rest."""
    groups: tuple[Any, Any] = chosen, rest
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


def blocks(a: Array, chosen: Coordinates, rest: Coordinates) -> tuple[Array, Array, Array]:
    """The blocks chosen-chosen, chosen-rest and rest-rest of one matrix; the middle symmetrised."""
    (block, above), (below, corner) = (
        separate(x, chosen, rest, 1) for x in separate(a, chosen, rest)
    )
    return block, 0.5 * (above + below.T), corner
