"""Factorisations and solves too large for one thread, from kernels on blocks and products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.ir.program import Step, flatten, trace


class Blocked:
    """For matrices of these `sizes`; `run(program, matrices, batch)` takes a batch of blocks."""

    def __init__(self, run: Callable[..., Any], block: int, sizes: range) -> None:
        self._run, self._block, self._sizes = run, block, sizes
        self._launch = jax.jit(self._on_each, static_argnums=0)

    def takes(self, step: Step, operands: Sequence[Array]) -> bool:
        is_plain = step.primitive.name != "qr" and not step.params.get("unit_diagonal")
        return is_plain and bool(self._sizes) and operands[0].shape[-1] in self._sizes

    def _on_each(self, function: Callable[[Array], Array], blocks: Array) -> Array:
        batch, block = (
            math.prod(blocks.shape[:-2]),
            jax.ShapeDtypeStruct(blocks.shape[-2:], blocks.dtype),
        )
        program = flatten(trace(lambda a: [function(a)], [block]))
        return self._run(program, [blocks.reshape(batch, *block.shape)], batch)[0].reshape(
            blocks.shape
        )

    @jax.default_matmul_precision("highest")
    def run(self, step: Step, a: Array, b: Array | None = None) -> Array:
        if b is None:
            return self._cholesky(a)
        left_side, lower = step.params["left_side"], step.params["lower"]
        transposed = step.params["transpose_a"] == left_side
        x = self._solve(a if lower else a.mT, b if left_side else b.mT, transposed == lower)
        return x if left_side else x.mT

    def _cut(self, size: int) -> int:
        return self._block * -(-size // (2 * self._block))

    def _cholesky(self, a: Array) -> Array:
        if a.shape[-1] <= self._block:
            return self._launch(_factor_block, a)
        k = self._cut(a.shape[-1])
        top = self._cholesky(a[..., :k, :k])
        side = self._solve(top, a[..., :k, k:], transposed=False).mT
        bottom = self._cholesky(a[..., k:, k:] - side @ side.mT)
        return jnp.block([[top, jnp.zeros_like(side.mT)], [side, bottom]])

    def _solve(self, lower: Array, b: Array, transposed: bool) -> Array:
        if lower.shape[-1] <= self._block:
            inverse = self._launch(_invert_block, lower)
            return (inverse.mT if transposed else inverse) @ b
        k = self._cut(lower.shape[-1])
        top, side, bottom = lower[..., :k, :k], lower[..., k:, :k], lower[..., k:, k:]
        if transposed:
            second = self._solve(bottom, b[..., k:, :], transposed)
            first = self._solve(top, b[..., :k, :] - side.mT @ second, transposed)
        else:
            first = self._solve(top, b[..., :k, :], transposed)
            second = self._solve(bottom, b[..., k:, :] - side @ first, transposed)
        return jnp.concatenate([first, second], axis=-2)


def _factor_block(a: Array) -> Array:
    return lax.linalg.cholesky(a, symmetrize_input=False)


def _invert_block(lower: Array) -> Array:
    identity = jnp.eye(len(lower), dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
