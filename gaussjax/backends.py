"""See and override which back end runs the kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gaussjax._fusion import plan
from gaussjax._fusion.explain import Plan, plans_in

NAMES = plan.BACKENDS


def chosen(
    size: int, dtype: Any = "float32", *, batch: int = 2**20, platform: str | None = None
) -> str:
    """The back end for `batch` examples whose matrices have at most `size` rows or columns.

    `platform` is "cpu", "cuda" or "tpu", and by default that of JAX's default device. The answer
    is the same for both dtypes. `explain` gives the exact plan of a call.
    """
    return plan.Target.named(platform).choose(size, size**2, size**3, batch)


def explain(
    function: Callable[..., Any], *arguments: Any, platform: str | None = None
) -> list[Plan]:
    """The plan of each kernel in `jax.jit(function)(*arguments)`. Nothing is compiled or run.

    A plan prints as the types of one example, then a line for each stage; its `backends` lists
    the back end of each stage. Arrays may be given as `jax.ShapeDtypeStruct`s. Other arguments,
    such as lists of indices, count as constants. `platform` is as for `chosen`.

    >>> g = gj.Gaussian(np.zeros((1000, 8)), np.tile(np.eye(8), (1000, 1, 1)))
    >>> [plan.backends for plan in gj.backends.explain(gj.entropy, g, platform="cpu")]
    [['tiled']]
    """
    return plans_in(function, arguments, plan.Target.named(platform).platform)


def use(name: str | None) -> AbstractContextManager[None]:
    """Within this context, ask for one of `NAMES`; None restores the table's choice.

    Compiled functions are traced again for each choice.
    """
    if name is not None and name not in NAMES:
        raise ValueError(f"unknown back end {name!r}, expected one of {', '.join(NAMES)}")
    return plan.requested(name)
