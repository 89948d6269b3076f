"""The Mosaic GPU back end: one example to a thread, read once, worked in registers, written once.

The arithmetic is `ScalarProgram`'s, as in the portable back end; this file only loads and stores.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._fusion._jax import pallas_modules
from gaussjax._fusion.ir.program import Program, shape_of, size_of
from gaussjax._fusion.ir.scalars import ScalarProgram, apply_in_jax

_THREADS = 128
_INTERPRETER_LOCK = threading.Lock()
_SHARED_MEMORY_BYTES = 220 * 1024


def run(program: Program, arguments: Sequence[Array], batch: int, platform: str) -> list[Array]:
    """Results start with an axis of `batch`, as does each argument that is not shared."""
    pl, plgpu = pallas_modules()
    dtype, count, rows = program.dtype, len(arguments), max(batch, _THREADS)
    widths = [size_of(atom) for atom in (*program.inputs, *program.outputs)]
    tables = [_as_table(x, width, dtype) for x, width in zip(arguments, widths, strict=False)]
    staging = _plan_staging(widths, dtype)
    arithmetic = ScalarProgram(program, inlines_branches=True)

    def kernel(*refs: Any) -> None:
        # The last block overlaps its neighbour, and both write the same values there.
        start = jnp.minimum(lax.axis_index("block") * _THREADS, rows - _THREADS)
        far = [
            ref.at[pl.ds(start, _THREADS)] if ref.shape[0] > _THREADS else ref
            for ref in refs[: len(widths)]
        ]
        staged = dict(zip(staging, refs[len(widths) :], strict=True))
        near = [staged.get(i, ref) for i, ref in enumerate(far)]

        def load(argument: int, position: int) -> Array:
            atom = program.inputs[argument]
            entry = _load(near[argument].at[:, position])
            return entry != 0 if atom.aval.dtype == bool else entry

        for i in filter(lambda i: i < count, staged):
            _copy(far[i], near[i], widths[i])
        plgpu.commit_smem()  # a barrier for the block's threads
        for ref, entries in zip(near[count:], arithmetic.evaluate(load, apply_in_jax), strict=True):
            for column, entry in enumerate(entries):
                ref[:, column] = _as_floats(entry, dtype)
        plgpu.commit_smem()
        for i in filter(lambda i: i >= count, staged):
            _copy(near[i], far[i], widths[i])

    result_types = [jax.ShapeDtypeStruct((rows, width), dtype) for width in widths[count:]]
    launch = plgpu.kernel(
        kernel,
        out_type=result_types,
        scratch_types=[plgpu.SMEM((_THREADS, width), dtype) for width in staging.values()],
        grid=(-(-rows // _THREADS),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
        interpret=plgpu.InterpretGPUParams() if platform == "cpu" else None,
    )
    results = _interpreted(launch, result_types, tables) if platform == "cpu" else launch(*tables)
    return [
        table[:batch].reshape(batch, *shape_of(atom)).astype(atom.aval.dtype)
        for table, atom in zip(results, program.outputs, strict=True)
    ]


def _interpreted(launch: Any, result_types: Any, tables: Sequence[Array]) -> list[Array]:
    """The interpreter has ordered effects and global state, so it runs apart and alone."""
    compiled = jax.jit(launch)

    def call(*arrays: Array) -> list[np.ndarray]:
        with _INTERPRETER_LOCK:
            return jax.device_get(compiled(*arrays))

    return jax.pure_callback(call, result_types, *tables)


def _as_table(x: Array, width: int, dtype: np.dtype) -> Array:
    """One row to an example; a shared argument or a short batch is repeated to fill a block."""
    table = x.reshape(-1, width).astype(dtype)
    return table if len(table) >= _THREADS else jnp.resize(table, (_THREADS, width))


def _plan_staging(widths: Sequence[int], dtype: np.dtype) -> dict[int, int]:
    """The tables that pass through shared memory, widest first while they fit, and their widths.

    A thread that read its own row from global memory would use a sliver of each cache line.
    Rows a multiple of eight wide get a spare column, or a warp would queue on a few banks.
    """
    room, plan = _SHARED_MEMORY_BYTES // (_THREADS * dtype.itemsize), {}
    for i in sorted(range(len(widths)), key=lambda i: -widths[i]):
        padded = widths[i] + (widths[i] % 8 == 0)
        if 1 < padded <= room:
            plan[i], room = padded, room - padded
    return plan


def _copy(source: Any, target: Any, width: int) -> None:
    """Neighbouring threads move neighbouring entries."""
    if source.shape == target.shape:
        target[...] = _load(source)
        return
    # Mosaic stores to a padded table only one entry per thread at a time.
    pl, _ = pallas_modules()
    columns = math.gcd(width, _THREADS)
    rows = _THREADS // columns
    for row, column in itertools.product(range(0, _THREADS, rows), range(0, width, columns)):
        piece = pl.ds(row, rows), pl.ds(column, columns)
        target[piece] = _load(source.at[piece])


def _load(ref: Any) -> Array:
    _, plgpu = pallas_modules()
    return plgpu.load(ref, layout=plgpu.Layout.WG_STRIDED(ref.shape, vec_size=1), optimized=False)


def _as_floats(entry: Any, dtype: np.dtype) -> Array:
    if not isinstance(entry, Array):
        _, plgpu = pallas_modules()
        constant = jnp.full((_THREADS,), entry, dtype)
        return plgpu.layout_cast(constant, plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1))
    return jnp.where(entry, dtype.type(1), dtype.type(0)) if entry.dtype == bool else entry
