"""A table on one device or several, visited a chunk of rows at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._running_sum import RunningSum

# Entries in a chunk's largest array: a CPU wants them in its cache, an accelerator wants work.
_CHUNK_ENTRIES = {"cpu": 2**19}
_ACCELERATOR_CHUNK_ENTRIES = 2**25
_SMALLEST_CHUNK = 256


class Table(Protocol):
    """All that a fit asks of its data, wherever they are."""

    @property
    def is_complete(self) -> bool: ...

    def total(self, summand: Callable[..., Any], *arguments: Any, row_size: int = 1) -> Any:
        """Sum `summand(chunk, *arguments)`, which holds `row_size` numbers for each row."""


class Rows(NamedTuple):
    """Rows of data, each standing for `values` + `ones` × `origin`.

    `ones` is the column that multiplies μ: None or 1 for an ordinary row and 0 for padding. With
    it, any orthogonal mixture of complete rows has the same statistics as the rows themselves.
    """

    values: ArrayLike
    observed: ArrayLike = None
    ones: ArrayLike = None
    origin: ArrayLike = None

    @property
    def is_complete(self) -> bool:
        return self.observed is None

    def measured(self, center: Array, scale: Array | None = None) -> tuple[Array, Array]:
        """(x − center) / scale with zeros where unobserved, and `ones` with zeros if all is."""
        ones = jnp.ones_like(self.values[:, 0]) if self.ones is None else self.ones
        offset = center if self.origin is None else center - self.origin
        values = self.values - ones[:, None] * offset[None]
        if self.observed is not None:
            values = jnp.where(self.observed, values, 0)
            ones = jnp.where(self.observed.any(axis=1), ones, 0)
        return values if scale is None else values / scale.reshape(1, -1), ones

    def total(self, summand: Callable[..., Any], *arguments: Any, row_size: int = 1) -> Any:
        """As in `Table`. Devices exchange their sums and nothing else."""

        def local(rows: Rows, *arguments: Any) -> Any:
            return _sum_over_chunks(summand, rows, arguments, row_size)

        return self.on_each_device(local, *arguments, summed=True)

    def map(self, function: Callable[..., Any], *arguments: Any, row_size: int = 1) -> Any:
        """Concatenate `function(chunk, *arguments)`, whose leaves have an entry for each row."""

        def local(rows: Rows, *arguments: Any) -> Any:
            return _map_over_chunks(function, rows, arguments, row_size)

        return self.on_each_device(local, *arguments, summed=False)

    def on_each_device(self, function: Callable[..., Any], *arguments: Any, summed: bool) -> Any:
        """Run `function(local rows, *arguments)`, then sum or concatenate over devices."""
        mesh, axes = jax.typeof(self.values).sharding.mesh, _row_axes(self.values)
        if not axes:
            return function(self, *arguments)

        def local(by_row: tuple[Any, ...], origin: Array | None, *arguments: Any) -> Any:
            result = function(Rows(*by_row, origin), *arguments)  # type: ignore[call-arg]
            return lax.psum(result, axes) if summed else result

        by_row = self[:3]
        if mesh.explicit_axes:
            by_row = jax.reshard(by_row, jax.NamedSharding(mesh, P(axes)))
        return jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(P(axes), P(), *(P() for _ in arguments)),
            out_specs=P() if summed else P(axes),
            check_vma=False,
        )(by_row, self.origin, *arguments)

    def chunk(self, index: Array, length: int) -> "Rows":
        """The `index`th run of `length` rows, padded past the end. The table is never copied."""
        positions = index * length + jnp.arange(length)
        is_real = positions < len(self.values)
        values, observed, ones = jax.tree.map(
            lambda x: jnp.take(x, positions, axis=0, mode="clip"), self[:3]
        )
        return Rows(
            jnp.where(is_real[:, None], values, 0),
            None if observed is None else observed & is_real[:, None],
            is_real.astype(values.dtype) if ones is None else jnp.where(is_real, ones, 0),
            self.origin,
        )

    def chunking(self, row_size: int, smallest: int = _SMALLEST_CHUNK) -> tuple[int, int]:
        """How many chunks, and of what length."""
        n, d = self.values.shape
        entries = _CHUNK_ENTRIES.get(jax.default_backend(), _ACCELERATOR_CHUNK_ENTRIES)
        count = max(math.ceil(n / max(entries // max(row_size, d), smallest)), 1)
        return count, math.ceil(n / count)


def _row_axes(values: Array) -> tuple[str, ...]:
    """The mesh axes that split the rows; where the compiler is to choose, all that can."""
    sharding = jax.typeof(values).sharding
    axes = tuple(jax.tree.leaves(sharding.spec[0]))
    for axis in sharding.mesh.auto_axes:
        if len(values) % math.prod(sharding.mesh.shape[name] for name in (*axes, axis)) == 0:
            axes += (axis,)
    return axes


def _sum_over_chunks(summand: Any, rows: Rows, arguments: tuple[Any, ...], row_size: int) -> Any:
    count, length = rows.chunking(row_size)
    if count == 1:
        return summand(rows, *arguments)

    @jax.jit
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def term(index: Array) -> Any:
        return summand(rows.chunk(index, length), *arguments)

    indices = jnp.arange(count)
    start = RunningSum.zeros_like(term.eval_shape(indices[0]))
    return lax.scan(lambda sum_, index: (sum_.add(term(index)), None), start, indices)[0].total


def _map_over_chunks(function: Any, rows: Rows, arguments: tuple[Any, ...], row_size: int) -> Any:
    count, length = rows.chunking(row_size)
    if count == 1:
        return function(rows, *arguments)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def part(index: Array) -> Any:
        return function(rows.chunk(index, length), *arguments)

    parts = lax.map(part, jnp.arange(count))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(rows.values)], parts)
