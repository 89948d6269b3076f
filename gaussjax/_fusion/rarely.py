"""A branch that stays a branch under batching."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir

T = TypeVar("T")

any_example_p = core.Primitive("gaussjax_any_example")
any_example_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(any_example_p, lambda ctx, flag: [flag])


def _reduce_over_batch(flags: list[Array], axes: Any) -> tuple[Array, None]:
    return any_example_p.bind(jnp.any(flags[0])), None


batching.primitive_batchers[any_example_p] = _reduce_over_batch


def rarely(needed: Array, repair: Callable[[], T], usual: T) -> T:
    """`repair()` where `needed`, else `usual`; a batch that needs no repair pays for none."""

    def repaired() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), repair(), usual)

    return jax.lax.cond(any_example_p.bind(needed), repaired, lambda: usual)
