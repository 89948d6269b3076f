"""The error that a plain call raises over a bad matrix."""

import jax
import numpy as np

from gaussjax._operands import Matrix, Scalar, Vector
from gaussjax._pytree import Batched


class NotPositiveDefiniteError(ValueError):
    """A plain call met a matrix that is not finite, symmetric and positive definite."""


def first_bad_example(
    is_bad: np.ndarray, arguments: dict[str, Batched]
) -> tuple[tuple[int, ...], dict[str, Batched]]:
    """Its batch index, and each argument there."""
    index = tuple(map(int, np.unravel_index(is_bad.argmax(), is_bad.shape)))
    return index, {name: _example_at(index, x) for name, x in arguments.items()}


def bad_matrix_error(
    index: tuple[int, ...],
    example: dict[str, Batched],
    cause: str | None = None,
    remedy: str | None = None,
) -> NotPositiveDefiniteError:
    """Name the argument at fault; `cause` and `remedy` are for when each is valid by itself."""
    place = f" at batch index {index[0] if len(index) == 1 else index}" if index else ""
    suspects = {
        name: x for name, x in example.items() if not isinstance(x, Scalar | Vector | Matrix)
    }
    faults = ((name, fault) for name, x in suspects.items() if (fault := _fault(x)))
    name, fault = next(faults, (" or ".join(suspects), cause or _singular(suspects, remedy)))
    return NotPositiveDefiniteError(
        f"{name}{place} {fault} Under jax.jit a bad element gives NaN instead of this error."
    )


def _example_at(index: tuple[int, ...], x: Batched) -> Batched:
    own = index[len(index) - len(x.batch_shape) :]
    on_host = jax.device_get(x)
    return on_host[
        tuple(i if length > 1 else 0 for i, length in zip(own, x.batch_shape, strict=True))
    ]


def _fault(x: Batched) -> str | None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(x)):
        return "is not finite: its matrix holds NaN or inf. Check what made it."
    with jax.debug_nans(False):
        if not x._is_well_formed():
            if "scale_tril" in x._paths()[-1]:
                return "has an upper-triangular factor. Pass its transpose."
            return "has a matrix that is not symmetric. Check how it was built."
        if not x._is_semidefinite():
            return (
                "has a matrix that is not positive definite, nor semidefinite. Check what made it."
            )
    return None


def _singular(suspects: dict[str, Batched], remedy: str | None) -> str:
    fields = {path.rpartition(".")[2] for x in suspects.values() for path in x._paths()}
    is_narrow = any(x.dtype == np.float32 for x in suspects.values())
    better = ["CholeskyGaussian"] * ("cov" in fields) + ["float64"] * is_narrow
    advice = [
        *[f"If it is singular by design, {remedy}."] * bool(remedy and "precision" not in fields),
        *[f"If it is ill-conditioned, use {' or '.join(better)}."] * bool(better),
    ]
    problem = "has or gives a matrix that is not positive definite beyond its rounding error."
    return " ".join([problem, *advice])
