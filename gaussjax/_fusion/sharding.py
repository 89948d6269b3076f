"""Gives each device its own part of a sharded batch, so that kernels never communicate."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from gaussjax._fusion.kernel import Kernel, pick
from gaussjax._fusion.program import Shape

Bind = Callable[[Kernel, Sequence[Array]], list[Array]]


def on_local_arrays(bind: Bind, kernel: Kernel, arguments: Sequence[Array]) -> list[Array]:
    """Call `bind` on arrays whose types name no sharded axis and vary alike."""
    types = [jax.typeof(x) for x in arguments]
    if not any(any(aval.sharding.spec) for aval in types):
        return _with_equal_variation(bind, kernel, arguments)
    in_specs, out_specs = _specs(kernel, types)
    mesh = next(aval.sharding.mesh for aval in types if any(aval.sharding.spec))
    placed = [
        jax.reshard(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(arguments, in_specs, strict=True)
    ]
    return jax.shard_map(
        lambda *local: _with_equal_variation(bind, kernel, local),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
    )(*placed)


def _specs(kernel: Kernel, arguments: Sequence[Any]) -> tuple[tuple[P, ...], list[P]]:
    """Each batch axis split as the first argument that splits it; examples stay whole."""
    shapes = kernel.batch_shapes(arguments)
    splits: list[Any] = [None] * len(shapes[0])
    taken: set[str] = set()
    for argument in arguments:
        spec = getattr(argument.sharding, "spec", ())
        for axis, names in enumerate(tuple(spec)[: len(splits)]):
            group = set(jax.tree.leaves(names))
            if group and splits[axis] is None and not group & taken:
                splits[axis], taken = names, taken | group

    def spec_for(parts: Sequence[Shape]) -> P:
        return P(
            *(s if any(p[axis] != 1 for p in parts) else None for axis, s in enumerate(splits))
        )

    return (
        tuple(spec_for([shape]) for shape in shapes),
        [spec_for(pick(shapes, sources)) for sources in kernel.sources],
    )


def _with_equal_variation(bind: Bind, kernel: Kernel, arguments: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, results of replicated arguments alone must stay replicated."""
    varying = [jax.typeof(x).mat.varying for x in arguments]
    if len(set(varying)) == 1:
        return bind(kernel, arguments)
    needed = [frozenset().union(*pick(varying, sources)) for sources in kernel.sources]
    results: dict[int, Array] = {}
    for axes in dict.fromkeys(needed):
        outputs = tuple(i for i, other in enumerate(needed) if other == axes)
        part, inputs = kernel.select(outputs)
        cast = [jax.lax.pcast(arguments[i], tuple(axes - varying[i]), to="varying") for i in inputs]
        results.update(zip(outputs, bind(part, cast), strict=True))
    return [results[i] for i in range(len(needed))]


def type_like(avals: Sequence[Any], shape: Shape, dtype: Any) -> jax.core.ShapedArray:
    """The type of a result that lives where the arguments do."""
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    sharding = jax.NamedSharding(model.sharding.mesh, P())
    return jax.core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=model.mat)


def broadcast_like(x: Array, model: Array) -> Array:
    return x if x.shape == model.shape else x + jnp.zeros_like(model)


def lower_per_device(
    run: Callable[..., list[Array]], kernel: Kernel, ctx: Any, operands: Sequence[Any]
) -> Any:
    """Lower `run`; where the compiler chooses the shardings, it runs once on each shard."""
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    shapes = kernel.batch_shapes(ctx.avals_in)
    mesh = ctx.avals_out[0].sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    may_be_split = devices > 1 and (mesh.empty or mesh.auto_axes)
    if may_be_split and any(length > 1 for shape in shapes for length in shape):
        run, ctx = _partitioned(run, kernel, shapes), _with_mesh(ctx, mesh, devices)
    plain = {
        name: [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in getattr(ctx, name)]
        for name in ("avals_in", "avals_out")
    }
    return mlir.lower_fun(run, multiple_results=True)(ctx.replace(**plain), *operands)


def _with_mesh(ctx: Any, mesh: Any, count: int) -> Any:
    """`custom_partitioning` reads shardings against a mesh, of which only the shape matters.

    JAX supplies one only if it meets that primitive before lowering.
    """
    if mesh.empty:
        halvings = (count & -count).bit_length() - 1
        sizes = (*[2] * halvings, count >> halvings)
        mesh = jax.sharding.AbstractMesh(sizes, tuple(f"axis{i}" for i in range(len(sizes))))
    stand_ins = tuple(jax.devices(ctx.module_context.get_backend())[:count])
    axes = dataclasses.replace(
        ctx.module_context.axis_context, device_assignment=stand_ins, abstract_mesh=mesh
    )
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def _partitioned(run: Callable[..., Any], kernel: Kernel, shapes: list[Shape]) -> Any:
    def partition(mesh: Any, arguments: Sequence[Any], results: Any) -> Any:
        in_specs, out_specs = _specs(kernel, arguments)
        place = lambda spec: jax.NamedSharding(mesh, spec)  # noqa: E731
        return mesh, run, list(map(place, out_specs)), tuple(map(place, in_specs))

    def factors(name: str, parts: Sequence[Shape], event: Any) -> str:
        batch = [
            f"batch{axis}" if any(part[axis] != 1 for part in parts) else f"{name}_shared{axis}"
            for axis in range(len(shapes[0]))
        ]
        return " ".join(batch + [f"{name}_event{axis}" for axis in range(event.ndim)])

    traced = kernel.traced
    inputs = [factors(f"in{i}", [shapes[i]], aval) for i, aval in enumerate(traced.in_avals)]
    outputs = [
        factors(f"out{i}", pick(shapes, kernel.sources[i]), aval)
        for i, aval in enumerate(traced.out_avals)
    ]
    partitioned = custom_partitioning(lambda *arguments: run(*arguments))
    partitioned.def_partition(
        partition, sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}"
    )
    return partitioned
