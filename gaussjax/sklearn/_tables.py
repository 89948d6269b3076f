"""Host arrays on their way to JAX: read in blocks, and centred before any digit is lost."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

_BLOCK_ENTRIES = 2**20
_SHORTEST_BLOCK = 64


def row_blocks(x: np.ndarray) -> Iterator[slice]:
    length = max(_BLOCK_ENTRIES // x.shape[1], _SHORTEST_BLOCK)
    return (slice(start, start + length) for start in range(0, len(x), length))


def require_no_infinity(x: np.ndarray, names: Sequence[Any]) -> None:
    for rows in row_blocks(x):
        if (is_infinite := np.isinf(x[rows])).any():
            row, column = np.argwhere(is_infinite)[0].tolist()
            raise ValueError(
                f"X contains infinity at row {rows.start + row}, column {names[column]!r}. "
                "If the cell is missing, make it NaN."
            )


class Units(NamedTuple):
    """In float64, so that a column near 1.7e9 that varies by one reaches float32 intact."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, is_per_feature: bool) -> Self:
        """Each column's mean, and its range or the widest range."""
        low, high = np.full((2, x.shape[1]), np.nan)
        total, count = np.zeros((2, x.shape[1]))
        for rows in row_blocks(x):
            block = x[rows]
            low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
            is_missing = np.isnan(block)
            total += np.where(is_missing, 0, block).sum(axis=0, dtype=float)
            count += len(block) - is_missing.sum(axis=0)
        center = np.nan_to_num(np.clip(total / np.maximum(count, 1), low, high))
        extent = np.nan_to_num(high - low)
        varying = extent[extent > 0] if extent.any() else np.ones(1)
        if is_per_feature:
            return cls(center, np.where(extent > 0, extent, varying.min()))
        return cls(center, np.full_like(center, varying.max()))

    def standardised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Values in JAX's float type, and their mask unless they are complete."""
        values = np.empty(x.shape, jax.dtypes.canonicalize_dtype(float))
        for rows in row_blocks(x):
            np.divide(x[rows] - self.center, self.scale, out=values[rows], casting="same_kind")
        observed = ~np.isnan(values)
        return values, None if observed.all() else observed

    def map(
        self, function: Callable[[np.ndarray, np.ndarray], Any], x: np.ndarray
    ) -> Iterator[tuple[slice, Any]]:
        """`function(values, observed)` of each block, padded so that few lengths are compiled."""
        for rows in row_blocks(x):
            n = len(x[rows])
            length = max(1 << (n - 1).bit_length(), _SHORTEST_BLOCK)
            values = np.pad(self.standardised(x[rows])[0], ((0, length - n), (0, 0)))
            results = function(values, ~np.isnan(values))
            yield rows, jax.tree.map(lambda result, n=n: np.asarray(result)[:n], results)
