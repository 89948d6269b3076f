"""The JAX primitive that carries a kernel and its whole batch through every transformation.

All arguments have the same number of leading batch axes, of length one where they are shared.
Derivatives of a kernel are kernels, so a backward pass is fused like a forward one.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gaussjax._fusion import sharding
from gaussjax._fusion._jax import ad, batching, core, is_exporting, mlir, partial_eval
from gaussjax._fusion.execute import execute
from gaussjax._fusion.ir.kernel import Kernel, repeats
from gaussjax._fusion.ir.program import pick
from gaussjax._fusion.ir.pullback import pull_back, times
from gaussjax._fusion.plan import Target, requested

fused_p = core.Primitive("gaussjax_fused")
fused_p.multiple_results = True


def fuse(
    function: Callable[..., Any], arguments: Any, event_ndims: Sequence[int], *, sums: bool = False
) -> Any:
    """Apply `function`, written for one example, to a pytree of batched `arguments`.

    `event_ndims` gives, for each leaf, the number of trailing axes that belong to one example.
    A result keeps length one on the batch axes where everything it depends on is shared.
    With `sums`, results are summed over the last batch axis, which they lose.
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
    if sums:
        kernel = Kernel(kernel.traced, [(-1,)] * len(kernel.sums))
    results = _launch(aligned, kernel, requested.value)
    if sums:
        results = [x.squeeze(max(ranks) - 1) for x in results]
    return jax.tree.unflatten(result_structure, results)


def _launch(arguments: Sequence[Any], kernel: Kernel, backend: str | None) -> list[Array]:
    def bind(kernel: Kernel, arguments: Sequence[Array]) -> list[Array]:
        return fused_p.bind(*arguments, kernel=kernel, backend=backend)

    return sharding.on_local_arrays(bind, kernel, arguments)


@fused_p.def_impl
def _run_alone(*arguments: Array, **params: Any) -> list[Array]:
    # On a NaN, JAX's debugging would run this again without `jit`, for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = jax.jit(functools.partial(fused_p.bind, **params))(*arguments)
    for kind, is_kind in ("nan", np.isnan), ("inf", np.isinf):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(is_kind(x).any() for x in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in a gaussjax operation")
    return results


@fused_p.def_abstract_eval
def _result_types(*avals: Any, kernel: Kernel, backend: str | None) -> list[Any]:
    shapes = kernel.result_shapes(kernel.batch_shapes(avals))
    return [
        sharding.type_like(avals, shape + out.shape, out.dtype)
        for shape, out in zip(shapes, kernel.traced.out_avals, strict=True)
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
        operands = [*primals, *pick(tangents, moving)]
        pushed = _launch(operands, derivative, **params)
        full, own = (
            k.term_shapes(k.batch_shapes(xs))
            for k, xs in ((kernel, primals), (derivative, operands))
        )
        for n, i in enumerate(moved):
            if max(derivative.sources[n], default=0) >= len(primals):
                tangent = times(repeats(own[n], full[i], kernel.sums[i]), pushed[n])
                result_tangents[i] = sharding.broadcast_like(tangent, results[i])
    return results, result_tangents


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, kernel: Kernel, **params: Any
) -> list[Array | None]:
    fixed = {i: x for i, x in enumerate(arguments) if not ad.is_undefined_primal(x)}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    avals = [jax.typeof(x) if i in fixed else x.aval for i, x in enumerate(arguments)]
    launch = functools.partial(_launch, **params)
    pulled = pull_back(launch, kernel, kernel.batch_shapes(avals), fixed, given) if given else {}
    return [
        jnp.broadcast_to(pulled[i], aval.shape) if i in pulled else None
        for i, aval in enumerate(avals)
    ]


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
    # An exported program runs in processes that lack our kernels.
    target = Target(platform, "library" if is_exporting(ctx) else backend)
    run = functools.partial(execute, kernel, target)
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
