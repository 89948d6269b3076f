"""A traced function of one example, as a flat list of steps that back ends can interpret."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import jax
import numpy as np

from gaussjax._fusion._jax import core, narrowed_branches

Shape: TypeAlias = tuple[int, ...]
Step: TypeAlias = core.JaxprEqn
Rule: TypeAlias = Callable[[Step, list[Any]], Sequence[Any]]

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_FACTORISATIONS = ("cholesky", "triangular_solve", "qr")
DERIVATIVE_RULES = ("custom_jvp_call", "stop_gradient")


def bind(step: Step, operands: Sequence[Any]) -> Sequence[Any]:
    """Run one step as JAX would."""
    results = step.primitive.bind(*operands, **step.primitive.get_bind_params(step.params))
    return results if step.primitive.multiple_results else [results]


def shape_of(atom: Any) -> Shape:
    return tuple(atom.aval.shape)


def size_of(atom: Any) -> int:
    return math.prod(shape_of(atom))


def longest_axis(atoms: Iterable[Any]) -> int:
    return max((length for atom in atoms for length in shape_of(atom)), default=1)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """Of batch shapes that have equally many axes, whose lengths may be symbolic."""
    return tuple(next((n for n in axis if n != 1), 1) for axis in zip(*shapes, strict=True))


def is_factorisation(step: Step) -> bool:
    """A factorisation, or a solve by its factor."""
    return step.primitive.name in _FACTORISATIONS


def is_matrix_step(step: Step) -> bool:
    return is_factorisation(step) or step.primitive.name in ("dot_general", "gaussjax_gram_schmidt")


def pick(items: Sequence[Any], positions: Iterable[int]) -> list[Any]:
    return [items[i] for i in positions]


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
                shapes.update(dict.fromkeys(step.outvars, broadcast(sources)))
        return shapes

    @cached_property
    def used(self) -> set[Any]:
        """The variables that a step or the caller reads."""
        return set(variables([*self.outputs, *(v for step in self.steps for v in step.invars)]))

    @cached_property
    def producers(self) -> dict[Any, Step]:
        return {result: step for step in self.steps for result in step.outvars}

    @cached_property
    def sources(self) -> list[frozenset[int]]:
        """For each output, the positions of the inputs that it depends on."""
        sources = {atom: frozenset([i]) for i, atom in enumerate(self.inputs)}

        def union(atoms: Iterable[Any]) -> frozenset[int]:
            return frozenset().union(*(sources.get(atom, ()) for atom in variables(atoms)))

        for step in self.steps:
            sources.update(dict.fromkeys(step.outvars, union(step.invars)))
        return [union([atom]) for atom in self.outputs]

    @cached_property
    def form(self) -> Any:
        """Equal for flat programs that differ only in the names of their variables."""
        names: dict[Any, Any] = {v: (v.aval, x.tobytes()) for v, x in self.constants.items()}
        made = (v for step in self.steps for v in step.outvars)
        names |= {v: (i, v.aval) for i, v in enumerate([*self.inputs, *made])}
        steps = [(s.primitive, _parameters(s), *map(names.get, s.invars)) for s in self.steps]
        return *steps, *map(names.get, self.outputs)

    @property
    def dtype(self) -> np.dtype:
        """The float type that the program computes in."""
        is_wide = any(atom.aval.dtype == np.float64 for atom in (*self.inputs, *self.outputs))
        return np.dtype(np.float64 if is_wide else np.float32)

    def __repr__(self) -> str:
        return f"Program({len(self.steps)} steps)"


@lru_cache(maxsize=256)
def flatten(closed: core.ClosedJaxpr, kept: Container[str] = ()) -> Program:
    """Inline calls, other than the `kept` kinds, then drop repeated and unused steps.

    Formulas can therefore factorise the same matrix as often as reads best.
    """
    steps: dict[Any, Step] = {}
    constants: dict[Any, Any] = {}
    known: dict[Any, core.Var] = {}

    def constant(value: Any) -> core.Var:
        value = np.asarray(value)
        key = value.dtype, value.shape, value.tobytes()
        if key not in known:
            known[key] = core.Var(jax.typeof(value).update(dtype=value.dtype))
            constants[known[key]] = value
        return known[key]

    def inline(step: Step, operands: list[Any]) -> Sequence[Any]:
        name = step.primitive.name
        if name in _CALLS and name not in kept:
            return Program.of(step.params[_CALLS[name]]).run(operands, inline, constant)
        if name == "stop_gradient" and name not in kept:
            return operands
        key = (name, _parameters(step), *operands)
        if key not in steps:
            results = [core.Var(atom.aval) for atom in step.outvars]
            steps[key] = step.replace(invars=operands, outvars=results)
        return steps[key].outvars

    nested = Program.of(closed)
    outputs = nested.run(nested.inputs, inline, constant)
    needed, kept_steps = set(outputs), []
    for step in reversed(steps.values()):
        if any(is_used := [result in needed for result in step.outvars]):
            kept_steps.append(narrowed_branches(step, is_used) if _is_branch(step) else step)
            needed.update(kept_steps[-1].invars)
    return Program(nested.inputs, constants, kept_steps[::-1], outputs)


def _is_branch(step: Step) -> bool:
    return step.primitive.name == "cond"


def _parameters(step: Step) -> Any:
    """Branches count by what they compute, as each tracing of one makes a new object."""
    if _is_branch(step):
        return tuple(
            flatten(branch, DERIVATIVE_RULES[1:]).form for branch in step.params["branches"]
        )
    return tuple(step.params.items())
