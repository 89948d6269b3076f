"""Replaces complete rows by d + 1 with the same mean and scatter, so that N drops out."""

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from gaussjax.linalg._basic import dot
from gaussjax.vbpca._rows import InPlace, Rows

# A scatter matrix serves if each column keeps this many rounding errors of its own variance.
_SMALLEST_PIVOT = 2000


def summary_of(*parts: Rows) -> Rows:
    """The corners of a simplex, of equal weight."""
    values, _, weights, _ = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
    d, total = values.shape[1], weights.sum()
    shares = weights / jnp.where(total > 0, total, 1)
    mean = dot(shares, values)
    root = _root(jnp.sqrt(shares)[:, None] * (values - mean[None]))
    last, size = -root.sum(axis=0, keepdims=True), (d + 1) ** 0.5
    corners = jnp.concatenate([size * root + (size - 1) / d * last, last])
    return Rows(mean[None] + corners, None, jnp.full(d + 1, total / (d + 1)))


def _root(centred: Array) -> Array:
    """From the scatter matrix, or by the slower QR if that would lose small noise."""
    scatter = dot(centred.T, centred)
    root = jnp.linalg.cholesky(scatter).T
    smallest = _SMALLEST_PIVOT * jnp.finfo(root.dtype).eps * jnp.diag(scatter)
    is_accurate = jnp.all(jnp.diag(root) ** 2 > smallest)
    return lax.cond(is_accurate, lambda: root, lambda: jnp.linalg.qr(centred, mode="r"))


@jax.jit
def summarised(table: InPlace) -> InPlace:
    """Few or incomplete rows stay as they are."""
    (n, d), dtype = table.rows.values.shape, table.center.dtype
    if not table.is_complete or n <= d + 1:
        return table

    def local(table: InPlace) -> Rows:
        table = InPlace(table.rows, table.center, table.scale, max(table.length, 4 * d))
        empty = Rows(jnp.zeros((d + 1, d), dtype), None, jnp.zeros(d + 1, dtype))
        add = lambda summary, index: (summary_of(summary, table.chunk(index)), None)  # noqa: E731
        return lax.scan(add, empty, table.chunk_indices())[0]

    rows = table.on_each_device(local, summed=False)
    mesh = jax.typeof(rows.values).sharding.mesh
    if mesh.explicit_axes:
        rows = jax.reshard(rows, jax.NamedSharding(mesh, P()))
    rows = rows if len(rows.values) == d + 1 else summary_of(rows)
    return InPlace(rows, jnp.zeros(d, dtype), jnp.ones_like(table.scale), table.length)
