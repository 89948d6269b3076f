"""Branches that depend on the whole batch, for formulas that see only one example."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gaussjax._fusion._jax import batching, core, is_tracer, mlir

T = TypeVar("T")


def rarely(needed: Array, repair: Callable[[], T], usual: T) -> T:
    """`repair()` where `needed`, else `usual`; a batch that needs no repair pays for none."""

    def repaired() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), repair(), usual)

    return jax.lax.cond(in_any_example(needed), repaired, lambda: usual)


def in_any_example(flag: Array) -> Array:
    """True where `flag` is, and perhaps in other examples: under `vmap` it is one flag for all."""
    return any_example_p.bind(flag)


def if_shared(matrix: Array, then: Array, otherwise: Array) -> Array:
    """One of two routes to the same value; only the one taken is computed.

    The first is taken where examples share `matrix`. It has no derivative rule of its own.
    """
    return if_shared_p.bind(matrix, then, otherwise)


def is_being_compiled() -> bool:
    """Whether the caller is inside `jit`, `scan` or the like, which trace even constants."""
    return is_tracer(any_example_p.bind(False))


def _any_over_batch(flags: Sequence[Array], axes: Any) -> tuple[Array, None]:
    return any_example_p.bind(jnp.any(flags[0])), None


def _choose_route(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, Any]:
    route = 1 if axes[0] is None else 2
    return operands[route], axes[route]


any_example_p = core.Primitive("gaussjax_any_example")
any_example_p.def_impl(lambda flag: flag)
any_example_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(any_example_p, lambda ctx, flag: [flag])
batching.primitive_batchers[any_example_p] = _any_over_batch

if_shared_p = core.Primitive("gaussjax_if_shared")
if_shared_p.def_abstract_eval(lambda matrix, then, otherwise: otherwise)
batching.primitive_batchers[if_shared_p] = _choose_route
