"""The fused kernels on plain batches of symmetric positive definite matrices."""

from gaussjax.linalg._batched import (
    block_inverse,
    cholesky,
    inverse,
    logdet,
    schur_complement,
    solve,
)

__all__ = ["block_inverse", "cholesky", "inverse", "logdet", "schur_complement", "solve"]
