"""A function of one example, and the functions that differentiating it gives."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from gaussjax._fusion.program import Program, Shape, flatten, shape_of, trace, variables

Positions: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """`traced` keeps its derivative rules; `program` is what back ends run."""

    traced: core.ClosedJaxpr

    @staticmethod
    def of(function: Callable[..., Sequence[Any]], arguments: Iterable[Any]) -> "Kernel":
        return Kernel(trace(function, arguments))

    def __call__(self, *arguments: Any) -> list[Array]:
        return core.jaxpr_as_fun(self.traced)(*arguments)

    def __repr__(self) -> str:
        return repr(self.program)

    @functools.cached_property
    def program(self) -> Program:
        return flatten(self.traced)

    @functools.cached_property
    def sources(self) -> list[frozenset[int]]:
        """For each output, the positions of the arguments that it depends on."""
        sources = {atom: frozenset([i]) for i, atom in enumerate(self.program.inputs)}

        def union(atoms: Iterable[Any]) -> frozenset[int]:
            return frozenset().union(*(sources.get(atom, ()) for atom in variables(atoms)))

        for step in self.program.steps:
            sources.update(dict.fromkeys(step.outvars, union(step.invars)))
        return [union([atom]) for atom in self.program.outputs]

    def batch_shapes(self, arguments: Sequence[Any]) -> list[Shape]:
        return [
            tuple(x.shape[: x.ndim - len(shape_of(atom))])
            for x, atom in zip(arguments, self.program.inputs, strict=True)
        ]

    def select(self, outputs: Positions) -> tuple["Kernel", Positions]:
        """The kernel for these outputs alone, and the positions of the arguments it takes."""
        avals = self.traced.in_avals
        used = tuple(sorted(frozenset().union(*(self.sources[i] for i in outputs)))) or (0,)
        if len(used) == len(avals) and len(outputs) == len(self.sources):
            return self, used

        def selected(*arguments: Array) -> list[Array]:
            return pick(self(*_place(_zeros(avals), used, arguments)), outputs)

        return Kernel.of(selected, pick(avals, used)), used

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
                lambda *varied: pick(self(*_place(arguments, moving, varied)), moved),
                pick(arguments, moving),
                tangents,
            )[1]

        return Kernel.of(push_forward, [*avals, *pick(avals, moving)]), moved

    def transpose(self, linear: Positions, outputs: Positions) -> "Kernel":
        """Maps (*other arguments, *cotangents of `outputs`) to cotangents of `linear`."""
        avals = self.traced.in_avals
        fixed = tuple(i for i in range(len(avals)) if i not in linear)

        def pull_back(*operands: Array) -> Sequence[Array]:
            arguments = _place(_zeros(avals), fixed, operands[: len(fixed)])
            _, transposed = jax.vjp(
                lambda *varied: pick(self(*_place(arguments, linear, varied)), outputs),
                *pick(arguments, linear),
            )
            return transposed(list(operands[len(fixed) :]))

        return Kernel.of(pull_back, [*pick(avals, fixed), *pick(self.traced.out_avals, outputs)])


def pick(items: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    return [items[i] for i in positions]


def _place(items: Sequence[Any], positions: Positions, new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(positions, new, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


def _zeros(avals: Sequence[Any]) -> list[Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]
