"""The accelerator back end in plain JAX: the whole batch at once, on the last axis."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._fusion import slabs
from gaussjax._fusion.ir.program import Program, shape_of
from gaussjax._fusion.ir.scalars import ScalarProgram, apply_in_jax


def run(
    program: Program, arguments: Sequence[Array], batch: int, is_entrywise: bool
) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    evaluate = _entry_by_entry if is_entrywise else slabs.evaluate
    batch_last = [
        jnp.moveaxis(x, 0, -1) if x.ndim > len(shape_of(atom)) else x
        for x, atom in zip(arguments, program.inputs, strict=True)
    ]
    return [jnp.moveaxis(x, -1, 0) for x in evaluate(program, batch_last, batch)]


def _entry_by_entry(program: Program, arguments: Sequence[Array], lanes: int) -> list[Array]:
    def load(argument: int, position: int) -> Array:
        index = np.unravel_index(position, shape_of(program.inputs[argument]))
        return jnp.broadcast_to(arguments[argument][tuple(map(int, index))], (lanes,))

    outputs = ScalarProgram(program).evaluate(load, apply_in_jax)
    return [
        jnp.stack([jnp.broadcast_to(entry, (lanes,)) for entry in entries]).reshape(
            *shape_of(atom), lanes
        )
        for entries, atom in zip(outputs, program.outputs, strict=True)
    ]
