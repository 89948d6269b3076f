"""The error that a plain call raises over a bad matrix."""

import jax
import numpy as np

from gaussjax._operands import Matrix, Vector
from gaussjax._pytree import Batched


class NotPositiveDefiniteError(ValueError):
    """A plain call met a matrix that is not finite, symmetric and positive definite."""


def bad_matrix_error(is_bad: np.ndarray, arguments: dict[str, Batched]) -> NotPositiveDefiniteError:
    """Explain the first batch element that `is_bad`."""
    index = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
    place = f" at batch index {index[0] if len(index) == 1 else index}" if index else ""
    suspects = {
        name: _example_at(index, x)
        for name, x in arguments.items()
        if not isinstance(x, Vector | Matrix)
    }
    return NotPositiveDefiniteError(
        f"{_cause(suspects, place)} Under jax.jit a bad element gives NaN instead of this error."
    )


def _example_at(index: tuple[int, ...], x: Batched) -> Batched:
    own = index[len(index) - len(x.batch_shape) :]
    on_host = jax.device_get(x)
    return on_host[
        tuple(i if length > 1 else 0 for i, length in zip(own, x.batch_shape, strict=True))
    ]


def _cause(suspects: dict[str, Batched], place: str) -> str:
    for name, example in suspects.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(example)):
            return f"{name}{place} is not finite: its matrix holds NaN or inf. Check what made it."
        if not example._is_well_formed():
            return f"{name}{place} has a matrix that is not symmetric. Check how it was built."
    return (
        f"{' or '.join(suspects)}{place} has a matrix that is not positive definite. If it is "
        "singular by design, pass allow_singular=True where offered; if it is ill-conditioned, "
        "use CholeskyGaussian or float64, or add to its diagonal."
    )
