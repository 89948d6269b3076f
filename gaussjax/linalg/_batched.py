"""The public functions. Each takes `a` of shape (..., d, d) and reads its symmetric part."""

from collections.abc import Callable

from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, require_shape
from gaussjax._indices import IndexLike, Split, blocks, split
from gaussjax._operands import Operand, operand
from gaussjax._operation import nan_unless, run
from gaussjax.linalg import _definite
from gaussjax.linalg._basic import are_variances, diagonal, is_roughly_symmetric, symmetric
from gaussjax.linalg._rounding import is_semidefinite, mended_schur


class Symmetric(Operand):
    _fields = {"array": 2}

    def _is_well_formed(self) -> Array:
        return is_roughly_symmetric(self.array)

    def _is_semidefinite(self) -> Array:
        return is_semidefinite(symmetric(self.array))


def symmetric_operand(name: str, a: ArrayLike) -> Symmetric:
    array = as_floats(name, a)
    require_shape(name, array, "d", "d")
    return Symmetric._of(array)


def cholesky(a: ArrayLike) -> Array:
    """The lower-triangular L with L Lᵀ = a."""
    return run(_of_symmetric_part, _definite.cholesky, a=symmetric_operand("a", a))


def inverse(a: ArrayLike) -> Array:
    """a⁻¹, exactly symmetric."""
    return run(_of_symmetric_part, _definite.inverse, a=symmetric_operand("a", a))


def logdet(a: ArrayLike) -> Array:
    """log det a."""
    return run(_of_symmetric_part, _definite.logdet, a=symmetric_operand("a", a))


def _of_symmetric_part(function: Callable[[Array], Array], a: Array) -> Array:
    return function(symmetric(a))


def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """a⁻¹b, where `b` always has shape (..., d, k)."""
    matrix = symmetric_operand("a", a)
    columns = operand("b", b, matrix, matrix.array.shape[-1], "k", why="; a vector is b[..., None]")
    return run(_solve, a=matrix, b=columns)


def _solve(a: Array, b: Array) -> Array:
    return _definite.solve(symmetric(a), b)


def schur_complement(a: ArrayLike, indices: IndexLike) -> Array:
    """Eliminate `indices`: a_rr − a_ri a_ii⁻¹ a_ir over the rest r, in ascending order."""
    matrix = symmetric_operand("a", a)
    return run(_schur_complement, a=matrix, by=split("indices", indices, matrix.array.shape[-1]))


def _schur_complement(a: Array, by: Split) -> Array:
    block, cross, corner = blocks(a, by.chosen, by.rest)
    complement = mended_schur(symmetric(block), cross, corner)
    return nan_unless(are_variances(diagonal(complement)), complement)


def block_inverse(a: ArrayLike, indices: IndexLike) -> tuple[Array, Array, Array]:
    """The blocks of a⁻¹: rest-rest, rest-indices and indices-indices."""
    matrix = symmetric_operand("a", a)
    return run(_block_inverse, a=matrix, by=split("indices", indices, matrix.array.shape[-1]))


def _block_inverse(a: Array, by: Split) -> tuple[Array, ...]:
    block, cross, corner = blocks(_definite.inverse(symmetric(a)), by.chosen, by.rest)
    return corner, cross.T, block
