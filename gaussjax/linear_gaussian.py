"""The linear-Gaussian model: a Gaussian whose mean is an affine function of an input."""

from typing import Self

from jax import Array

from gaussjax._arguments import ArrayLike, as_floats, float_dtype, require_shape
from gaussjax._operands import operand
from gaussjax._operation import run
from gaussjax._pytree import Batched
from gaussjax.forms.base import AnyGaussian, require_gaussian
from gaussjax.linalg._basic import dot, mask_rows


class LinearGaussian(Batched):
    """y = `matrix` x + e, with `matrix` (..., m, d); e follows `noise`, offset included."""

    _fields = {"matrix": 2, "noise": 0}
    matrix: Array
    noise: AnyGaussian

    def __init__(self, matrix: ArrayLike, noise: AnyGaussian) -> None:
        require_gaussian("noise", noise)
        matrix = as_floats("matrix", matrix, noise.dtype)
        require_shape("matrix", matrix, noise.dim, "d", why="to match noise")
        self.__dict__.update(matrix=matrix, noise=noise)
        self._align(float_dtype(matrix, noise))

    def __call__(self, x: ArrayLike) -> AnyGaussian:
        """The Gaussian of y given `x`, in the form of `noise`."""
        point = operand("x", x, self, self.matrix.shape[-1], why="to match the model's matrix")
        return run(_given_input, model=self, x=point)

    def _event_ndims(self) -> list[int]:
        return [2, *self.noise._event_ndims()]

    def _is_well_formed(self) -> Array | bool:
        return self.noise._is_well_formed()

    def _has_valid_spread(self) -> Array | bool:
        return self.noise._has_valid_spread()

    def _is_semidefinite(self) -> Array | bool:
        return self.noise._is_semidefinite()

    def _unmasked(self, observed: Array) -> Self:
        return self._of(mask_rows(observed, self.matrix), self.noise._unmasked(observed))

    def _without_data(self) -> Self:
        return self._replace(noise=self.noise._without_data())

    def _mean_at(self, x: Array) -> Array:
        return dot(self.matrix, x) + self.noise.mean


def _given_input(model: LinearGaussian, x: Array) -> AnyGaussian:
    return model.noise._replace(mean=model._mean_at(x))._tidied()
