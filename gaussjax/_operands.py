"""Plain array arguments, wrapped to say how many of their axes belong to one example."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, as_mask, require_shape
from gaussjax._pytree import Batched


class Operand(Batched):
    """A formula receives the bare array. Returned from one, it keeps its shared axes."""

    array: Array


class Scalar(Operand):
    _fields = {"array": 0}


class Vector(Operand):
    _fields = {"array": 1}

    def _without_data(self) -> Self:
        return self if self.dtype == bool else self._replace(array=jnp.zeros_like(self.array))


class Matrix(Operand):
    _fields = {"array": 2}

    def _without_data(self) -> Self:
        return self._replace(array=jnp.nan_to_num(self.array, posinf=0, neginf=0))


def operand(
    name: str, value: ArrayLike, like: Batched, *event: int | str, why: str = ""
) -> Operand:
    """A float argument with these event axes; a list or integers take the dtype of `like`."""
    array = as_floats(name, value, like.dtype)
    require_shape(name, array, *event, why=why)
    return (Vector if len(event) == 1 else Matrix)._of(array)


def tolerance_operand(rtol: ArrayLike | None, like: Batched) -> Operand | None:
    return None if rtol is None else Scalar._of(as_floats("rtol", rtol).astype(like.dtype))


def mask_operand(observed: ArrayLike | None, dim: int) -> Vector | None:
    if observed is None:
        return None
    mask = as_mask(observed)
    require_shape("observed", mask, dim)
    return Vector._of(mask)
