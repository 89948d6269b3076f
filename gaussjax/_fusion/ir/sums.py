"""Sums of products over the batch, as single larger products that store none of their terms."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gaussjax._fusion.ir.kernel import Axes
from gaussjax._fusion.ir.program import Program, Shape, Step, shape_of

_LINEAR: dict[str, Any] = {
    "add": jnp.add,
    "add_any": jnp.add,
    "sub": jnp.subtract,
    "neg": jnp.negative,
}


def last_steps(program: Program, result: Any) -> list[Step]:
    """The products that end in `result`, and the additions and transposes on their way there."""
    step = program.producers.get(result)
    if step is None or step.primitive.name not in (*_LINEAR, "transpose", "dot_general"):
        return []
    if step.primitive.name == "dot_general":
        return [step]
    if any(len(shape_of(v)) != len(shape_of(result)) for v in step.invars):
        return []
    earlier = [before for v in step.invars for before in last_steps(program, v)]
    return [*earlier, step] if earlier else []


def factors(program: Program, result: Any) -> list[Any]:
    """The values that `total` reads."""
    steps = last_steps(program, result)
    made = {step.outvars[0] for step in steps}
    products = [v for step in steps if step.primitive.name == "dot_general" for v in step.invars]
    return products + [v for v in (result, *(v for s in steps for v in s.invars)) if v not in made]


def total(
    program: Program, result: Any, axes: Axes, batch: Shape, read: Callable[[Any], Array]
) -> Array:
    """The sum of `result` over these `axes` of `batch`; `read` gives values with batch axes."""
    rank = len(batch)
    summed = [rank + axis for axis in axes]
    if not (steps := last_steps(program, result)):
        return jnp.broadcast_to(read(result), batch + shape_of(result)).sum(summed, keepdims=True)
    step = steps[-1]
    if step.primitive.name == "dot_general":
        left, right = map(read, step.invars)
        return lax.expand_dims(_contracted(step, left, right, batch, summed), summed)
    parts = [total(program, v, axes, batch, read) for v in step.invars]
    if step.primitive.name == "transpose":
        return parts[0].transpose(*range(rank), *(rank + i for i in step.params["permutation"]))
    return _LINEAR[step.primitive.name](*parts)


def _contracted(
    step: Step, left: Array, right: Array, batch: Shape, summed: Sequence[int]
) -> Array:
    inner, paired = step.params["dimension_numbers"]
    rows = string.ascii_uppercase[: len(batch)]
    first = list(string.ascii_lowercase[: left.ndim - len(batch)])
    second = list(string.ascii_lowercase[len(first) :][: right.ndim - len(batch)])
    for i, j in zip((*inner[0], *paired[0]), (*inner[1], *paired[1]), strict=True):
        second[j] = first[i]
    own = [c for c in first + second if (c in first) != (c in second)]
    kept = [c for axis, c in enumerate(rows) if axis not in summed]
    result = "".join(kept + [first[i] for i in paired[0]] + own)
    formula = f"{rows}{''.join(first)},{rows}{''.join(second)}->{result}"
    return jnp.einsum(formula, left, right, precision=step.params["precision"])
