"""A function of one example, and the functions that differentiating it gives."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._fusion._jax import core
from gaussjax._fusion.ir.program import Program, Shape, broadcast, flatten, pick, trace

Positions: TypeAlias = tuple[int, ...]
Axes: TypeAlias = tuple[int, ...]
"""Batch axes, negative and counted from the last, so that `vmap` leaves them as they are."""


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """`traced` keeps its derivative rules; `program` is what back ends run.

    Each output is summed over the batch axes that `sums` lists for it, which keep length one.
    """

    traced: core.ClosedJaxpr
    sums: Sequence[Axes]

    @staticmethod
    def of(
        function: Callable[..., Sequence[Any]], arguments: Iterable[Any], sums: Sequence[Axes] = ()
    ) -> "Kernel":
        traced = trace(function, arguments)
        return Kernel(traced, sums or [()] * len(traced.out_avals))

    def __call__(self, *arguments: Any) -> list[Array]:
        return core.jaxpr_as_fun(self.traced)(*arguments)

    def __repr__(self) -> str:
        return repr(self.program)

    @functools.cached_property
    def program(self) -> Program:
        return flatten(self.traced)

    @property
    def sources(self) -> list[frozenset[int]]:
        """For each output, the positions of the arguments that it depends on."""
        return self.program.sources

    def batch_shapes(self, arguments: Sequence[Any]) -> list[Shape]:
        return [
            tuple(x.shape[: x.ndim - aval.ndim])
            for x, aval in zip(arguments, self.traced.in_avals, strict=True)
        ]

    def term_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The batch shape of each output before it is summed, given those of the arguments."""
        shared = (1,) * len(shapes[0])
        return [broadcast([shared, *pick(shapes, sources)]) for sources in self.sources]

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return list(map(summed, self.term_shapes(shapes), self.sums))

    def select(self, outputs: Positions) -> tuple["Kernel", Positions]:
        """The kernel for these outputs alone, and the positions of the arguments it takes."""
        avals = self.traced.in_avals
        used = tuple(sorted(frozenset().union(*(self.sources[i] for i in outputs)))) or (0,)
        if len(used) == len(avals) and len(outputs) == len(self.sources):
            return self, used

        def selected(*arguments: Array) -> list[Array]:
            return pick(self(*place(zeros(avals), used, arguments)), outputs)

        return Kernel.of(selected, pick(avals, used), pick(self.sums, outputs)), used

    def tangent(self, moving: Positions) -> tuple["Kernel", Positions]:
        """Maps (*arguments, *tangents of `moving`) to tangents of the outputs it lists."""
        avals = self.traced.in_avals
        moved = tuple(
            i
            for i, aval in enumerate(self.traced.out_avals)
            if jnp.issubdtype(aval.dtype, jnp.floating) and self.sources[i].intersection(moving)
        )

        def push_forward(*operands: Array) -> list[Array]:
            arguments, tangents = operands[: len(avals)], list(operands[len(avals) :])
            return jax.jvp(
                lambda *varied: pick(self(*place(arguments, moving, varied)), moved),
                pick(arguments, moving),
                tangents,
            )[1]

        operands = [*avals, *pick(avals, moving)]
        return Kernel.of(push_forward, operands, pick(self.sums, moved)), moved


def summed(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape, -len(shape)))


def repeats(own: Shape, full: Shape, axes: Iterable[int]) -> Any:
    """How often a sum over these `axes` of `full` counts a term whose batch shape is `own`."""
    return math.prod(full[axis] for axis in axes if own[axis] == 1)


def place(items: Sequence[Any], positions: Positions, new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(positions, new, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


def zeros(avals: Iterable[Any]) -> list[Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
