"""A sum of pytrees that keeps its rounding error."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class RunningSum(NamedTuple):
    """Kahan's summation, so that float32 does not drift over thousands of chunks."""

    total: Any
    excess: Any

    @classmethod
    def zeros_like(cls, term: Any) -> "RunningSum":
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), term)
        return cls(zeros, zeros)

    def add(self, term: Any) -> "RunningSum":
        term = jax.tree.map(jnp.subtract, term, self.excess)
        total = jax.tree.map(jnp.add, self.total, term)
        return RunningSum(total, jax.tree.map(lambda t, s, x: (t - s) - x, total, self.total, term))
