"""One text for two ways of running: driven from Python in a plain call, and compiled under `jit`.

XLA takes about 10 ms to compile each small step. A plain call therefore compiles only the sweep,
and leaves loops, decisions and occasional small algebra to Python and NumPy.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gaussjax._arguments import is_plain_call, is_traced

T = TypeVar("T")


def on_host(function: Callable[..., T]) -> Callable[..., T]:
    """Call `function(xp, ...)` with NumPy as `xp` if the arguments are concrete, else with JAX."""

    def with_jax(*arguments: Any, **options: Any) -> T:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return function(jnp, *arguments, **options)

    with_jax.__name__ = function.__name__
    compiled = jax.jit(with_jax, static_argnames=_keywords(function))

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        if all(type(leaf) is np.ndarray for leaf in leaves) or not is_traced(leaves):
            with np.errstate(all="ignore"):
                return function(
                    np, *jax.tree.unflatten(structure, map(_fetched, leaves)), **options
                )
        return compiled(*arguments, **options)

    return run


def compiled_unless_hosted(function: Callable[..., T]) -> Callable[..., T]:
    """For a `function(rows, ...)` that runs from Python only if `is_hosted`."""
    compiled = jax.jit(function, static_argnames=_keywords(function))

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> T:
        if is_hosted(*arguments):
            return function(*to_host(arguments), **options)
        return compiled(*arguments, **options)

    return run


def is_hosted(rows: Any, *others: Any) -> bool:
    """Whether this is a plain call, on rows that lie whole in the host's memory."""
    arrays: list[Any] = [x for x in jax.tree.leaves(rows) if isinstance(x, Array)]
    return is_plain_call((rows, others)) and all(
        [device.platform for device in x.sharding.device_set] == ["cpu"] for x in arrays
    )


def _keywords(function: Callable[..., Any]) -> list[str]:
    """Keyword-only parameters are static."""
    return inspect.getfullargspec(function).kwonlyargs


def _fetched(x: Any) -> Any:
    is_on_device = type(x) is not np.ndarray and isinstance(x, Array) and not is_traced(x)
    return np.asarray(x) if is_on_device else x


def to_host(tree: T) -> T:
    return jax.tree.map(_fetched, tree)


def constant(tree: T) -> T:
    """Without derivatives."""
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def while_loop(is_running: Callable[[T], Any], advance: Callable[[T], T], state: T) -> T:
    if not is_plain_call(state):
        return lax.while_loop(is_running, advance, state)
    while is_running(state):
        state = advance(state)
    return state


def switch(index: Any, branches: Sequence[Callable[..., T]], *arguments: Any) -> T:
    if is_traced(index):
        return lax.switch(index.astype(int), branches, *arguments)
    return branches[int(index)](*arguments)


def select(condition: Any, chosen: T, otherwise: T) -> T:
    if is_traced(condition):
        return jax.tree.map(functools.partial(jnp.where, condition), chosen, otherwise)
    return chosen if condition else otherwise
