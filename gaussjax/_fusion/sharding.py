"""Gives each device its own part of a sharded batch, so that kernels never communicate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

from gaussjax._fusion import _jax
from gaussjax._fusion.ir.kernel import Kernel
from gaussjax._fusion.ir.program import Shape, pick

Bind = Callable[[Kernel, Sequence[Array]], list[Array]]


def on_local_arrays(bind: Bind, kernel: Kernel, arguments: Sequence[Array]) -> list[Array]:
    """Call `bind` on arrays whose types name no sharded axis and vary alike."""
    types = [jax.typeof(x) for x in arguments]
    if not any(any(aval.sharding.spec) for aval in types):
        return _with_equal_variation(bind, kernel, arguments)
    mesh = next(aval.sharding.mesh for aval in types if any(aval.sharding.spec))
    in_specs, out_specs, summed_over = _specs(kernel, mesh, types)
    placed = [
        jax.reshard(x, jax.NamedSharding(mesh, spec))
        for x, spec in zip(arguments, in_specs, strict=True)
    ]
    return jax.shard_map(
        lambda *local: _totals(_with_equal_variation(bind, kernel, local), summed_over),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
    )(*placed)


def _specs(
    kernel: Kernel, mesh: Any, arguments: Sequence[Any]
) -> tuple[tuple[P, ...], list[P], list[Any]]:
    """Each batch axis split evenly, as the first argument that splits it; examples stay whole.

    It gives the specs of arguments and results, and the mesh axes that each result is summed over.
    """
    shapes = kernel.batch_shapes(arguments)
    splits: list[Any] = [None] * len(shapes[0])
    taken: set[str] = set()
    for argument in arguments:
        spec = getattr(argument.sharding, "spec", ())
        for axis, names in enumerate(tuple(spec)[: len(splits)]):
            group = set(jax.tree.leaves(names))
            is_even = argument.shape[axis] % math.prod(mesh.shape[name] for name in group) == 0
            if group and is_even and splits[axis] is None and not group & taken:
                splits[axis], taken = names, taken | group

    def spec_for(shape: Shape) -> P:
        return P(*(split if n != 1 else None for split, n in zip(splits, shape, strict=True)))

    summed_over = [
        tuple(jax.tree.leaves([splits[axis] for axis in axes if term[axis] != 1]))
        for axes, term in zip(kernel.sums, kernel.term_shapes(shapes), strict=True)
    ]
    return (
        tuple(map(spec_for, shapes)),
        list(map(spec_for, kernel.result_shapes(shapes))),
        summed_over,
    )


def _totals(results: Sequence[Array], summed_over: Sequence[Any]) -> list[Array]:
    return [
        jax.lax.psum(x, names) if names else x
        for x, names in zip(results, summed_over, strict=True)
    ]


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


def type_like(avals: Sequence[Any], shape: Shape, dtype: Any) -> Any:
    """The type of a result that lives where the arguments do."""
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    return _jax.array_type(shape, dtype, model)


def broadcast_like(x: Array, model: Array) -> Array:
    return x if x.shape == model.shape else x + jnp.zeros_like(model)


def lower_per_device(
    run: Callable[..., list[Array]], kernel: Kernel, ctx: Any, operands: Sequence[Any]
) -> Any:
    """Lower `run`; where the compiler chooses the shardings, it runs once on each shard."""
    shapes = kernel.batch_shapes(ctx.avals_in)
    mesh = ctx.avals_out[0].sharding.mesh
    mesh = jax.sharding.get_abstract_mesh() if mesh.empty else mesh
    may_be_split = _jax.device_count(ctx) > 1 and (mesh.empty or mesh.auto_axes)
    if may_be_split and any(length > 1 for shape in shapes for length in shape):
        run, ctx = _partitioned(run, kernel, shapes), _jax.with_mesh(ctx, mesh)
    return _jax.lower_on_plain_arrays(run, ctx, operands)


def _partitioned(run: Callable[..., Any], kernel: Kernel, shapes: list[Shape]) -> Any:
    def partition(mesh: Any, arguments: Sequence[Any], results: Any) -> Any:
        in_specs, out_specs, summed_over = _specs(kernel, mesh, arguments)
        place = lambda spec: jax.NamedSharding(mesh, spec)  # noqa: E731
        on_shard = lambda *local: _totals(run(*local), summed_over)  # noqa: E731
        return mesh, on_shard, list(map(place, out_specs)), tuple(map(place, in_specs))

    def factors(name: str, batches: Sequence[Shape], events: Sequence[Any]) -> str:
        arrays = [
            [
                f"batch{axis}" if n != 1 else f"{name}{i}_shared{axis}"
                for axis, n in enumerate(batch)
            ]
            + [f"{name}{i}_event{axis}" for axis in range(event.ndim)]
            for i, (batch, event) in enumerate(zip(batches, events, strict=True))
        ]
        return ", ".join(map(" ".join, arrays))

    inputs = factors("in", shapes, kernel.traced.in_avals)
    outputs = factors("out", kernel.result_shapes(shapes), kernel.traced.out_avals)
    partitioned = _jax.custom_partitioning(lambda *arguments: run(*arguments))
    partitioned.def_partition(partition, sharding_rule=f"{inputs} -> {outputs}")
    return partitioned
