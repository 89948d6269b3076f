"""Branches that depend on the whole batch, for formulas that see only one example."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

T = TypeVar("T")


def rarely(needed: Array, repair: Callable[[], T], usual: T) -> T:
    """`repair()` where `needed`, else `usual`; a batch that needs no repair pays for none."""

    def repaired() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), repair(), usual)

    return jax.lax.cond(any_example_p.bind(needed), repaired, lambda: usual)


def if_shared(matrix: Array, then: Array, otherwise: Array) -> Array:
    """One of two routes to the same value; only the one taken is computed.

    The first is taken where examples share `matrix`. It has no derivative rule of its own.
    """
    return if_shared_p.bind(matrix, then, otherwise)


def _any_over_batch(flags: Sequence[Array], axes: Any) -> tuple[Array, None]:
    return any_example_p.bind(jnp.any(flags[0])), None


def _choose_route(operands: Sequence[Array], axes: Sequence[int | None]) -> tuple[Array, Any]:
    route = 1 if axes[0] is None else 2
    return operands[route], axes[route]


any_example_p = core.Primitive("gaussjax_any_example")
any_example_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(any_example_p, lambda ctx, flag: [flag])
batching.primitive_batchers[any_example_p] = _any_over_batch

if_shared_p = core.Primitive("gaussjax_if_shared")
if_shared_p.def_abstract_eval(lambda matrix, then, otherwise: otherwise)
batching.primitive_batchers[if_shared_p] = _choose_route
