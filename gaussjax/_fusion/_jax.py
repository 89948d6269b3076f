"""Every JAX interface without a promise of stability, and every check of JAX's version."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import core
from jax.extend.core.primitives import cholesky_p
from jax.interpreters import ad, batching, mlir, partial_eval

__all__ = ["ad", "batching", "cholesky_p", "core", "custom_partitioning", "mlir", "partial_eval"]

# Older releases wait inside LAPACK calls on the pool that runs them, and several can deadlock.
LAPACK_BATCHES_CAN_HANG = jax.__version_info__ < (0, 11, 2)
# Newer ones compile a `scan` over small arrays to one function, unless it makes a foreign call.
XLA_FUSES_SMALL_LOOPS = jax.__version_info__ >= (0, 12)


def pallas_modules() -> tuple[ModuleType, ModuleType]:
    """Pallas and its Mosaic GPU dialect, which are slow to import."""
    name = "jax.pallas" if jax.__version_info__ >= (0, 12, 1) else "jax.experimental.pallas"
    return importlib.import_module(name), importlib.import_module(f"{name}.mosaic_gpu")


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def device_count(ctx: Any) -> int:
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def array_type(shape: tuple[int, ...], dtype: Any, like: Any) -> Any:
    """The type of an unsplit array on the mesh of `like`, which varies as that does."""
    sharding = jax.NamedSharding(like.sharding.mesh, jax.P())
    return jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=like.mat)


def lower_on_plain_arrays(run: Callable[..., Any], ctx: Any, operands: Sequence[Any]) -> Any:
    """Lower `run` as if its arguments had no mesh."""
    plain = {
        name: [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in getattr(ctx, name)]
        for name in ("avals_in", "avals_out")
    }
    return mlir.lower_fun(run, multiple_results=True)(ctx.replace(**plain), *operands)


def with_mesh(ctx: Any, mesh: Any) -> Any:
    """`custom_partitioning` reads shardings against a mesh, of which only the shape matters.

    JAX supplies one only if it meets that primitive before lowering.
    """
    count = device_count(ctx)
    if mesh.empty:
        halvings = (count & -count).bit_length() - 1
        sizes = (*[2] * halvings, count >> halvings)
        mesh = jax.sharding.AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes))))
    stand_ins = tuple(jax.devices(ctx.module_context.get_backend())[:count])
    axes = dataclasses.replace(
        ctx.module_context.axis_context, device_assignment=stand_ins, abstract_mesh=mesh
    )
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def without_dead_steps(closed: Any) -> Any:
    """The jaxpr of `closed`, less all that no output needs, inside calls and branches too."""
    jaxpr = closed.jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def narrowed_branches(step: Any, is_used: Sequence[bool]) -> Any:
    """A `cond` without its unused results, and without the operands that only those needed."""
    jaxprs = [branch.jaxpr for branch in step.params["branches"]]
    reads = (partial_eval.dce_jaxpr(jaxpr, is_used)[1] for jaxpr in jaxprs)
    is_read = [any(flags) for flags in zip(*reads, strict=True)]
    if all(is_used) and all(is_read):
        return step
    branches = tuple(
        core.ClosedJaxpr(partial_eval.dce_jaxpr(jaxpr, is_used, is_read)[0], old.consts)
        for jaxpr, old in zip(jaxprs, step.params["branches"], strict=True)
    )
    return step.replace(
        invars=list(itertools.compress(step.invars, [True, *is_read])),
        outvars=list(itertools.compress(step.outvars, is_used)),
        params={**step.params, "branches": branches},
    )
