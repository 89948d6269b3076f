"""Rows of data, and a table that stays on its devices and is visited a chunk at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from gaussjax._arguments import ArrayLike

# Entries in a chunk's largest array: a CPU wants them in its cache, an accelerator wants work.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**20, 2**25
# Lengths are few because each is compiled, and limited because the last block is padded.
_SHORTEST_CHUNK, _LONGEST_ON_A_CPU, _MOST_IN_SHORT_CHUNKS = 256, 4096, 1400


class Rows(NamedTuple):
    """A row counts `weights` times. Without `observed` all are complete."""

    values: ArrayLike
    observed: ArrayLike = None
    weights: ArrayLike = None
    seeds: ArrayLike = None  # for draws that do not depend on how rows are cut into chunks

    def measured(self, center: ArrayLike, scale: ArrayLike) -> "Rows":
        """As (values − center) / scale, in the precision of `center`."""
        values = self.values.astype(center.dtype, copy=False) - center[None]
        return self._replace(values=values / scale.reshape(1, -1))

    def part(self, index: Any) -> "Rows":
        return jax.tree.map(lambda x: x[index], self)


class Table(Protocol):
    """All that the model asks of its data. Functions get `Rows` with weights, in standard units."""

    @property
    def is_complete(self) -> bool: ...

    def total(self, summand: Callable[..., Any], *arguments: Any) -> Any:
        """Sum `summand(rows, *arguments)`, to which a row of weight zero must add nothing."""

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Concatenate `function(rows, *arguments)`, whose leaves have an entry for each row."""


def chunk_length(shape: tuple[int, ...], n_components: int, is_complete: bool) -> int:
    """On a CPU there is one for short tables and one for all others."""
    n_rows, n_features = shape
    if n_rows <= _MOST_IN_SHORT_CHUNKS:
        return _SHORTEST_CHUNK
    row_size = max(n_features, n_components ** (1 if is_complete else 2))
    if jax.default_backend() == "cpu":
        return max(min(_LONGEST_ON_A_CPU, _CPU_ENTRIES // row_size), _SHORTEST_CHUNK)
    return max(
        min(1 << (n_rows - 1).bit_length(), _ACCELERATOR_ENTRIES // row_size), _SHORTEST_CHUNK
    )


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["rows", "center", "scale"],
    meta_fields=["length"],
)
class InPlace:
    """A `Table` of traced or sharded rows, which it never copies. Devices exchange only sums."""

    def __init__(self, rows: Rows, center: Array, scale: Array, length: int) -> None:
        self.rows, self.center, self.scale, self.length = rows, center, scale, length

    @property
    def is_complete(self) -> bool:
        return self.rows.observed is None

    @functools.partial(jax.jit, static_argnums=1)
    def total(self, summand: Callable[..., Any], *arguments: Any) -> Any:
        def local(table: InPlace, *arguments: Any) -> Any:
            term = jax.jit(lambda index: summand(table.chunk(index), *arguments))
            return _compensated_sum(term, table.chunk_indices())

        return self.on_each_device(local, *arguments, summed=True)

    @functools.partial(jax.jit, static_argnums=1)
    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def local(table: InPlace, *arguments: Any) -> Any:
            part = jax.jit(lambda index: function(table.chunk(index), *arguments))
            n, parts = len(table.rows.values), _stacked(part, table.chunk_indices())
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n], parts)

        return self.on_each_device(local, *arguments, summed=False)

    def on_each_device(self, function: Callable[..., Any], *arguments: Any, summed: bool) -> Any:
        """Run `function(local table, *arguments)`, then sum or concatenate over devices."""
        rows, axes = self.rows, _row_axes(self.rows.values)
        if not axes:
            return function(self, *arguments)

        def local(rows: Rows, center: Array, scale: Array, arguments: tuple[Any, ...]) -> Any:
            result = function(InPlace(rows, center, scale, self.length), *arguments)
            return lax.psum(result, axes) if summed else result

        mesh = jax.typeof(rows.values).sharding.mesh
        if mesh.explicit_axes:
            rows = jax.reshard(rows, jax.NamedSharding(mesh, P(axes)))
        specs = {"in_specs": (P(axes), P(), P(), P()), "out_specs": P() if summed else P(axes)}
        mapped = jax.shard_map(local, mesh=mesh, check_vma=False, **specs)  # type: ignore[call-overload]
        return mapped(rows, self.center, self.scale, arguments)

    def chunk_indices(self) -> Array:
        return jnp.arange(max(math.ceil(len(self.rows.values) / self.length), 1))

    def chunk(self, index: Array) -> Rows:
        """Rows past the end have weight zero."""
        n = len(self.rows.values)
        length = math.ceil(n / len(self.chunk_indices()))
        positions = index * length + jnp.arange(length)
        rows = jax.tree.map(lambda x: jnp.take(x, positions, axis=0, mode="clip"), self.rows)
        weights = jnp.where(positions < n, 1 if rows.weights is None else rows.weights, 0)
        is_read = (weights != 0)[:, None] & (True if rows.observed is None else rows.observed)
        # Before any arithmetic, or NaN in other cells would reach the derivative of the scale.
        values = jnp.where(is_read, rows.values, self.center[None])
        rows = rows._replace(values=values, weights=weights.astype(self.center.dtype))
        return rows.measured(self.center, self.scale)


def _row_axes(values: Array) -> tuple[str, ...]:
    """The mesh axes that split the rows; where the compiler is to choose, all that can."""
    sharding = jax.typeof(values).sharding
    axes = tuple(jax.tree.leaves(sharding.spec[0]))
    for axis in sharding.mesh.auto_axes:
        if len(values) % math.prod(sharding.mesh.shape[name] for name in (*axes, axis)) == 0:
            axes += (axis,)
    return axes


def _unstored(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """A backward pass computes each chunk again."""
    return jax.checkpoint(function, prevent_cse=False)


def _stacked(part: Any, indices: Array) -> Any:
    """`lax.map`, which JAX 0.10 cannot differentiate if one of its results goes unused."""

    def fill(parts: Any, index: Array) -> tuple[Any, None]:
        return jax.tree.map(
            lambda x, new: x.at[index].set(new), parts, _unstored(part)(index)
        ), None

    shapes = part.eval_shape(indices[0])
    empty = jax.tree.map(lambda x: jnp.zeros((len(indices), *x.shape), x.dtype), shapes)
    return lax.scan(fill, empty, indices)[0]


def _compensated_sum(term: Any, indices: Array) -> Any:
    """Kahan's, so that float32 does not drift over thousands of chunks."""
    if len(indices) == 1:
        return term(indices[0])

    def add(state: tuple[Any, Any], index: Array) -> tuple[Any, None]:
        total, excess = state
        step = jax.tree.map(jnp.subtract, _unstored(term)(index), excess)
        new = jax.tree.map(jnp.add, total, step)
        return (new, jax.tree.map(lambda a, b, c: (a - b) - c, new, total, step)), None

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), term.eval_shape(indices[0]))
    return lax.scan(add, (zeros, zeros), indices)[0][0]
