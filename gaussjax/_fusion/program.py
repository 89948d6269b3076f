"""A traced function of one example, as a flat list of steps that back ends can interpret."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

Shape: TypeAlias = tuple[int, ...]
Step: TypeAlias = core.JaxprEqn
Rule: TypeAlias = Callable[[Step, list[Any]], Sequence[Any]]

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


def bind(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """Run one step as JAX would."""
    results = step.primitive.bind(*operands, **step.params)
    return results if step.primitive.multiple_results else [results]


def shape_of(atom: Any) -> Shape:
    return tuple(atom.aval.shape)


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def longest_axis(arrays: Iterable[Any]) -> int:
    return max((length for array in arrays for length in array.shape), default=1)


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def trace(function: Callable[..., Sequence[Any]], arguments: Iterable[Any]) -> core.ClosedJaxpr:
    """Trace on the shapes and dtypes of `arguments`, free of any device mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function)(
            *(jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in arguments)
        )


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """Straight-line code."""

    inputs: Sequence[Any]
    constants: dict[Any, Any]
    steps: Sequence[Step]
    outputs: Sequence[Any]

    @staticmethod
    def of(closed: core.ClosedJaxpr) -> "Program":
        jaxpr = closed.jaxpr
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        return Program(jaxpr.invars, constants, jaxpr.eqns, jaxpr.outvars)

    def run(
        self, arguments: Sequence[Any], rule: Rule = bind, lift: Callable[[Any], Any] = lambda c: c
    ) -> list[Any]:
        """Evaluate each step by `rule`, on values of any kind; `lift` converts the constants."""
        values = dict(zip(self.inputs, arguments, strict=True))

        def read(atom: Any) -> Any:
            if not isinstance(atom, core.Var):
                return lift(np.asarray(atom.val, atom.aval.dtype))
            if atom not in values:
                values[atom] = lift(self.constants[atom])
            return values[atom]

        for step in self.steps:
            results = rule(step, [read(atom) for atom in step.invars])
            values.update(zip(step.outvars, results, strict=True))
        return [read(atom) for atom in self.outputs]

    def slice(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> "Program":
        """Only the steps that lead from `inputs` to `outputs`."""
        given, needed, steps = set(inputs), set(variables(outputs)), []
        for step in reversed(self.steps):
            if any(result in needed and result not in given for result in step.outvars):
                steps.append(step)
                needed.update(variables(step.invars))
        return Program(inputs, self.constants, steps[::-1], outputs)

    def batch_shapes(self, input_shapes: Sequence[Shape]) -> dict[Any, Shape]:
        """The batch shape of each variable that depends on an input."""
        shapes = dict(zip(self.inputs, input_shapes, strict=True))
        for step in self.steps:
            if sources := {shapes[v] for v in variables(step.invars) if v in shapes}:
                shapes.update(dict.fromkeys(step.outvars, np.broadcast_shapes(*sources)))
        return shapes

    @cached_property
    def used(self) -> set[Any]:
        """The variables that a step or the caller reads."""
        return set(variables([*self.outputs, *(v for step in self.steps for v in step.invars)]))

    @cached_property
    def matrix_steps(self) -> list[Any]:
        """The factorisations, solves and products."""
        names = ("cholesky", "triangular_solve", "dot_general", "qr")
        return [step for step in self.steps if step.primitive.name in names]

    @property
    def factorisations(self) -> list[Any]:
        """The matrix steps other than products."""
        return [step for step in self.matrix_steps if step.primitive.name != "dot_general"]

    @property
    def largest_matrix(self) -> int:
        return longest_axis(v.aval for step in self.matrix_steps for v in step.invars)

    @property
    def largest_argument(self) -> int:
        return longest_axis(atom.aval for atom in (*self.inputs, *self.outputs))

    @property
    def dtype(self) -> np.dtype:
        """The float type that the program computes in."""
        is_wide = any(atom.aval.dtype == np.float64 for atom in (*self.inputs, *self.outputs))
        return np.dtype(np.float64 if is_wide else np.float32)

    def __repr__(self) -> str:
        return f"Program({len(self.steps)} steps)"


def flatten(closed: core.ClosedJaxpr) -> Program:
    """Inline calls, then drop repeated and unused steps.

    Formulas can therefore factorise the same matrix as often as reads best.
    """
    seen: dict[Any, tuple[Sequence[Any], list[Any]]] = {}

    def inline(step: Step, operands: list[Any]) -> Sequence[Any]:
        name = step.primitive.name
        if name in _CALLS:
            return Program.of(step.params[_CALLS[name]]).run(operands, inline)
        if name == "stop_gradient":
            return operands
        key = (name, tuple(step.params.items()), tuple(map(_identity, operands)))
        if key not in seen:
            seen[key] = bind(step, operands), operands  # held so that their ids stay unique
        return seen[key][0]

    nested = Program.of(closed)
    flat = Program.of(trace(lambda *arguments: nested.run(arguments, inline), closed.in_avals))
    return flat.slice(flat.inputs, flat.outputs)


def _identity(value: Any) -> Any:
    if isinstance(value, jax.core.Tracer):
        return id(value)
    constant = np.asarray(value)
    return constant.dtype, constant.shape, constant.tobytes()
