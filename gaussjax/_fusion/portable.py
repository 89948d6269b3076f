"""The accelerator back end in plain JAX: the whole batch at once, on the last axis."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from gaussjax._fusion import scalars, slabs
from gaussjax._fusion.program import Program, shape_of

# Entry by entry, XLA fuses a program into a few kernels, but compiles it slowly past this size.
_LARGEST_ENTRYWISE = 8


def run(program: Program, arguments: Sequence[Array], batch: int) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    entrywise = max(
        program.largest_matrix, program.largest_argument
    ) <= _LARGEST_ENTRYWISE and scalars.supports(program)
    evaluate = scalars.evaluate if entrywise else slabs.evaluate
    batch_last = [
        jnp.moveaxis(x, 0, -1) if x.ndim > len(shape_of(atom)) else x
        for x, atom in zip(arguments, program.inputs, strict=True)
    ]
    return [jnp.moveaxis(x, -1, 0) for x in evaluate(program, batch_last, batch)]
