"""The accelerator back end in plain JAX: the whole batch at once, on the last axis."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion import slabs
from gaussjax._fusion.ir.program import Program, shape_of, size_of
from gaussjax._fusion.ir.scalars import Reader, ScalarProgram, apply_in_jax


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

    def stacked(entries: Iterable[Any], atom: Any) -> Array:
        rows = [jnp.broadcast_to(entry, (lanes,)) for entry in entries]
        return jnp.stack(rows).reshape(*shape_of(atom), lanes)

    def branch(rare: Program, flag: Array, operand: Reader) -> Reader:
        def run() -> list[Array]:
            arrays = [
                stacked((operand(i, at) for at in range(size_of(atom))), atom)
                for i, atom in enumerate(rare.inputs)
            ]
            return [x.reshape(-1, lanes) for x in slabs.evaluate(rare, arrays, lanes)]

        blank = [jnp.zeros((size_of(atom), lanes), atom.aval.dtype) for atom in rare.outputs]
        results = lax.cond(jnp.any(flag), run, lambda: blank)
        return lambda output, position: results[output][position]

    outputs = ScalarProgram(program).evaluate(load, apply_in_jax, branch)
    return list(map(stacked, outputs, program.outputs))
