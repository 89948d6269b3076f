"""See and override which back end runs the kernels."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from gaussjax._fusion import choice

NAMES = choice.BACKENDS


def chosen(
    size: int, dtype: Any = "float32", *, batch: int = 2**20, platform: str | None = None
) -> str:
    """The back end for `batch` examples whose matrices have at most `size` rows or columns.

    `platform` is "cpu", "cuda" or "tpu", and by default that of JAX's default device.
    """
    name = platform or jax.default_backend()
    family = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda"}.get(name, "other")
    return choice.Target(family, choice.requested.value).choose(size, size, dtype, batch)


def use(name: str | None) -> AbstractContextManager[None]:
    """Within this context, ask for one of `NAMES`; None restores the table's choice.

    Compiled functions are traced again for each choice.
    """
    if name is not None and name not in NAMES:
        raise ValueError(f"unknown back end {name!r}, expected one of {', '.join(NAMES)}")
    return choice.requested(name)
