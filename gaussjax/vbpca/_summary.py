"""Replaces complete rows by at most d + 1 with the same statistics, so that N drops out."""

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from gaussjax.linalg._basic import dot
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._running_sum import RunningSum

# A scatter matrix serves if each column keeps this many rounding errors of its own variance.
_SMALLEST_PIVOT = 2000


@jax.jit
def summarised(rows: Rows) -> Rows:
    """The triangular factor of [ones | x], as rows. Few or incomplete rows stay as they are."""
    n, d = rows.values.shape
    if rows.observed is not None or n <= d + 1:
        return rows
    origin = rough_center(rows) if rows.origin is None else rows.origin
    roots = rows.on_each_device(_root, origin, summed=False)
    mesh = jax.typeof(roots).sharding.mesh
    if mesh.explicit_axes:
        roots = jax.reshard(roots, jax.NamedSharding(mesh, P()))
    root = roots if len(roots) == d + 1 else jnp.linalg.qr(roots, mode="r")
    return Rows(root[:, 1:], None, root[:, 0], origin)


@jax.jit
def merged(summary: Rows | None, rows: Rows) -> Rows:
    """A summary of both, given that of the complete rows so far."""
    origin = rough_center(rows) if summary is None else summary.origin
    values, ones = rows.measured(origin)
    if summary is not None:
        values, ones = jnp.vstack([summary.values, values]), jnp.hstack([summary.ones, ones])
    return summarised(Rows(values, None, ones, origin))


def rough_center(rows: Rows) -> Array:
    """The mean of complete rows, and exactly the value of a constant column."""
    is_first = (jnp.arange(len(rows.values)) == 0)[:, None]
    first = jnp.sum(jnp.where(is_first, rows.values, 0), axis=0)
    count, total = rows.total(_count_and_sum, first)
    return first + total / count


def _count_and_sum(rows: Rows, center: Array) -> tuple[Array, Array]:
    values, ones = rows.measured(center)
    return ones.sum(), dot(ones, values)


def _root(rows: Rows, origin: Array) -> Array:
    """From the scatter matrix, or by the slower QR if that would lose small noise."""
    size = rows.values.shape[1] + 1
    count, length = rows.chunking(size, smallest=4 * size)

    def design(index: Array) -> Array:
        values, ones = rows.chunk(index, length).measured(origin)
        return jnp.column_stack([ones, values])

    def add_scatter(index: Array, scatter: RunningSum) -> RunningSum:
        block = design(index)
        return scatter.add(dot(block.T, block))

    def add_rows(index: Array, root: Array) -> Array:
        return jnp.linalg.qr(jnp.concatenate([root, design(index)]), mode="r")

    zeros = jnp.zeros((size, size), origin.dtype)
    scatter = lax.fori_loop(0, count, add_scatter, RunningSum.zeros_like(zeros)).total
    root = jnp.linalg.cholesky(scatter).T
    smallest = _SMALLEST_PIVOT * jnp.finfo(root.dtype).eps * jnp.diag(scatter)
    is_accurate = jnp.all(jnp.diag(root) ** 2 > smallest)
    return lax.cond(is_accurate, lambda: root, lambda: lax.fori_loop(0, count, add_rows, zeros))
