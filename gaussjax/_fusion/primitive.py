"""The JAX primitive that carries a kernel and its whole batch through every transformation.

All arguments have the same number of leading batch axes, of length one where they are shared.
Derivatives of a kernel are kernels, so a backward pass is fused like a forward one.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from gaussjax._fusion import choice, dispatch, library, sharding, stages
from gaussjax._fusion.kernel import Kernel, pick
from gaussjax._fusion.program import Shape

fused_p = core.Primitive("gaussjax_fused")
fused_p.multiple_results = True


def fuse(function: Callable[..., Any], arguments: Any, event_ndims: Sequence[int]) -> Any:
    """Apply `function`, written for one example, to a pytree of batched `arguments`.

    `event_ndims` gives, for each leaf, the number of trailing axes that belong to one example.
    A result keeps length one on the batch axes where everything it depends on is shared.
    """
    leaves, structure = jax.tree.flatten(arguments)
    ranks = [leaf.ndim - ndim for leaf, ndim in zip(leaves, event_ndims, strict=True)]
    result_structure = None

    def flat(*example: Array) -> list[Array]:
        nonlocal result_structure
        results, result_structure = jax.tree.flatten(
            function(*jax.tree.unflatten(structure, example))
        )
        return results

    pairs = list(zip(leaves, ranks, strict=True))
    kernel = Kernel.of(flat, (jax.ShapeDtypeStruct(x.shape[r:], x.dtype) for x, r in pairs))
    aligned = [jax.lax.expand_dims(x, range(max(ranks) - rank)) for x, rank in pairs]
    results = _launch(aligned, kernel=kernel, backend=choice.requested.value)
    return jax.tree.unflatten(result_structure, results)


def _launch(arguments: Sequence[Any], *, kernel: Kernel, backend: str | None) -> list[Array]:
    def bind(kernel: Kernel, arguments: Sequence[Array]) -> list[Array]:
        return fused_p.bind(*arguments, kernel=kernel, backend=backend)

    return sharding.on_local_arrays(bind, kernel, arguments)


@fused_p.def_impl
def _run_alone(*arguments: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(fused_p.bind, **params))(*arguments)


@fused_p.def_abstract_eval
def _result_types(*avals: Any, kernel: Kernel, backend: str | None) -> list[Any]:
    shapes = kernel.batch_shapes(avals)
    shared = (1,) * len(shapes[0])
    return [
        sharding.type_like(
            avals, np.broadcast_shapes(shared, *pick(shapes, sources)) + out.shape, out.dtype
        )
        for sources, out in zip(kernel.sources, kernel.traced.out_avals, strict=True)
    ]


def _batch(
    arguments: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel, **params: Any
) -> tuple[list[Array], list[int | None]]:
    leading = [
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arguments, axes, strict=True)
    ]
    results = _launch(leading, kernel=kernel, **params)
    mapped = [any(axes[i] is not None for i in sources) for sources in kernel.sources]
    return (
        [x if is_mapped else x[0] for x, is_mapped in zip(results, mapped, strict=True)],
        [0 if is_mapped else None for is_mapped in mapped],
    )


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, kernel: Kernel, **params: Any
) -> tuple[list[Array], list[Any]]:
    results = _launch(primals, kernel=kernel, **params)
    result_tangents: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    derivative, moved = kernel.tangent(moving)
    if moved:
        pushed = _launch([*primals, *pick(tangents, moving)], kernel=derivative, **params)
        for i, tangent, sources in zip(moved, pushed, derivative.sources, strict=True):
            if max(sources, default=0) >= len(primals):
                result_tangents[i] = sharding.broadcast_like(tangent, results[i])
    return results, result_tangents


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, kernel: Kernel, **params: Any
) -> list[Array | None]:
    linear = tuple(i for i, x in enumerate(arguments) if ad.is_undefined_primal(x))
    outputs = tuple(i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero))
    pulled: list[Array | None] = [None] * len(arguments)
    if not outputs:
        return pulled
    avals = [x.aval if i in linear else jax.typeof(x) for i, x in enumerate(arguments)]
    shapes = kernel.batch_shapes(avals)
    if not _pulls_back_per_example(kernel, shapes, linear, outputs):
        # As one large example, whose sums over the batch are matrix products.
        kernel = Kernel.of(library.vectorise(kernel, shapes, kernel.sources), avals)
    operands = [x for i, x in enumerate(arguments) if i not in linear] + pick(cotangents, outputs)
    results = _launch(operands, kernel=kernel.transpose(linear, outputs), **params)
    for i, result in zip(linear, results, strict=True):
        shared = tuple(axis for axis, length in enumerate(shapes[i]) if length == 1)
        pulled[i] = jnp.broadcast_to(result.sum(shared, keepdims=True), avals[i].shape)
    return pulled


def _pulls_back_per_example(
    kernel: Kernel, shapes: list[Shape], linear: Sequence[int], outputs: Sequence[int]
) -> bool:
    """Whether one cotangent per example is right, and no larger than the batch already is."""
    full = np.broadcast_shapes(*shapes)
    sizes = [math.prod(aval.shape) for aval in kernel.traced.in_avals]
    return dispatch.is_cheap_to_expand(sizes, shapes, linear) and all(
        np.broadcast_shapes(*pick(shapes, kernel.sources[i])) == full for i in outputs
    )


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    step = rest[-1]  # what comes before it differs between JAX releases
    outputs = tuple(i for i, is_used in enumerate(used) if is_used)
    if not outputs:
        return [False] * len(step.invars), None
    kernel, inputs = step.params["kernel"].select(outputs)
    return [i in inputs for i in range(len(step.invars))], step.replace(
        invars=pick(step.invars, inputs),
        outvars=pick(step.outvars, outputs),
        params={**step.params, "kernel": kernel},
    )


def _lower(platform: str, ctx: Any, *operands: Any, kernel: Kernel, backend: str | None) -> Any:
    def relaunch(function: Callable[..., Any], *matrices: Array) -> Any:
        with choice.requested(backend):
            return fuse(function, matrices, [2] * len(matrices))

    def run(*arguments: Array) -> list[Array]:
        target = choice.Target(platform, backend)
        return stages.run(
            kernel.program, arguments, kernel.batch_shapes(arguments), target, relaunch
        )

    try:
        return sharding.lower_per_device(run, kernel, ctx, operands)
    except Exception as error:
        # Pallas is marked unstable, so any release may break it in any way.
        if backend != "pallas" or platform == "other":
            raise
        message = f"the 'pallas' back end failed with JAX {jax.__version__}; using 'portable'"
        warnings.warn(f"{message}: {error!r}", stacklevel=1)
        return _lower(platform, ctx, *operands, kernel=kernel, backend="portable")


batching.primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
partial_eval.dce_rules[fused_p] = _drop_unused
mlir.register_lowering(fused_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(fused_p, functools.partial(_lower, _platform), platform=_platform)
