"""The few array operations that every part of the fit shares."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._operands import Matrix, Vector
from gaussjax._operation import run
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import dot


def times(matrices: Array, vectors: Array) -> Array:
    """Each symmetric matrix times its vector; a batch of one matrix serves them all."""
    if len(matrices) == 1:
        return dot(vectors, matrices[0])
    return jnp.sum(matrices * vectors[:, None], axis=-1)


def pack(matrices: Array) -> Array:
    """The lower triangles of symmetric matrices, which halve the cost of a weighted sum."""
    size = matrices.shape[-1]
    rows, columns = np.tril_indices(size)
    return matrices.reshape(len(matrices), size * size)[:, rows * size + columns]


def packed_outer(vectors: Array) -> Array:
    rows, columns = np.tril_indices(vectors.shape[-1])
    return vectors[:, rows] * vectors[:, columns]


def unpack(triangles: Array) -> Array:
    size = math.isqrt(2 * triangles.shape[-1])
    low, high = np.sort(np.indices((size, size)), axis=0)
    return triangles[:, high * (high + 1) // 2 + low]


def select(condition: Array, chosen: Any, otherwise: Any) -> Any:
    """`where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def complete_square(precision: Array, shift: Array) -> tuple[Array, Array, Array]:
    """P⁻¹ shift, P⁻¹ and log det P from one elimination of each of a batch of P."""
    operands = {"precision": Matrix._of(precision), "shift": Vector._of(shift)}
    mean, cov, logdet = run(_complete_square, **operands)
    return mean, cov, logdet[:, 0]


def _complete_square(precision: Array, shift: Array) -> tuple[Array, Any, Any]:
    cov = Matrix._of(_definite.inverse(precision))
    return _definite.solve(precision, shift), cov, Vector._of(_definite.logdet(precision)[None])
