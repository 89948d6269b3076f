"""Modified Gram-Schmidt as a primitive, for back ends whose own QR is Householder's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion._jax import batching, core, mlir


def gram_schmidt(a: Array) -> tuple[Array, Array]:
    """Q and R with Q R = `a`, up to rounding in each row's own size. It has no derivative.

    Q is as far from orthogonal as `a` is from independent; a zero column of `a` stays zero.
    """
    q, r = gram_schmidt_p.bind(a)
    return q, r


def _by_a_loop(a: Array) -> list[Array]:
    def project_out(left: Array, j: Array) -> tuple[Array, tuple[Array, Array]]:
        column = lax.dynamic_index_in_dim(left, j, -1)
        square = jnp.sum(column * column, -2, keepdims=True)
        direction = column * jnp.where(square <= 0, 0, 1 / jnp.sqrt(square))
        is_later = lax.broadcasted_iota(j.dtype, left.shape, left.ndim - 1) >= j
        row = jnp.sum(jnp.where(is_later, direction * left, 0), -2, keepdims=True)
        return left - direction * row, (direction[..., 0], row[..., 0, :])

    columns, rows = lax.scan(project_out, a, jnp.arange(a.shape[-1]))[1]
    return [jnp.moveaxis(columns, 0, -1), jnp.moveaxis(rows, 0, -2)]


def _batch(operands: Sequence[Array], axes: Sequence[int]) -> tuple[Any, list[int]]:
    return gram_schmidt_p.bind(jnp.moveaxis(operands[0], axes[0], 0)), [0, 0]


gram_schmidt_p = core.Primitive("gaussjax_gram_schmidt")
gram_schmidt_p.multiple_results = True
gram_schmidt_p.def_impl(jax.jit(_by_a_loop))
gram_schmidt_p.def_abstract_eval(lambda a: [a, a.update(shape=(*a.shape[:-2], *a.shape[-1:] * 2))])
mlir.register_lowering(gram_schmidt_p, mlir.lower_fun(_by_a_loop))
batching.primitive_batchers[gram_schmidt_p] = _batch
