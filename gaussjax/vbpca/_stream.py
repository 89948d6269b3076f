"""A table that arrives in batches and is never held whole."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gaussjax._arguments import ArrayLike, as_array
from gaussjax.vbpca._inputs import as_rows
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._running_sum import RunningSum
from gaussjax.vbpca._summary import merged

Batches = Callable[[], Iterable[tuple[ArrayLike, ArrayLike | None]]]

_BLOCK_ENTRIES = 2**22
_SMALLEST_BLOCK = 256


class Stream:
    """A `Table` that cuts batches of any lengths into blocks of one, and so compiles once.

    Making one reads the batches once, and finds:

    Attributes:
        summary: The summary of the rows if all are complete, else None.
        extremes: The least and greatest value in each column, as given.
    """

    is_complete = False

    def __init__(self, batches: Batches) -> None:
        if not callable(batches):
            raise TypeError(
                "batches must be a function that returns a fresh iterator of (x, observed) pairs, "
                f"got {type(batches).__name__}"
            )
        self._batches = batches
        self._n_rows: int | None = None
        self.summary: Rows | None = None
        self.extremes = np.empty((0, 0))
        is_complete = True
        for values, observed, ones in self._blocks():
            is_complete = is_complete and bool(observed[ones > 0].all())
            block = Rows(values, None, ones)
            self.summary = (
                jax.block_until_ready(merged(self.summary, block)) if is_complete else None
            )

    @property
    def dtype(self) -> np.dtype:
        """That of the first batch, to which the others are converted."""
        return self._like.dtype

    def total(self, summand: Callable[..., Any], *arguments: Any, row_size: int = 1) -> Any:
        running = None
        for block in self._blocks():
            term = _block_total(summand, row_size, Rows(*block), arguments)
            # Waiting for the block before this one overlaps reading with work, and queues no more.
            running = _add(jax.block_until_ready(running), term)
        assert running is not None
        return running.total

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Values, mask and `ones`, in fresh arrays because JAX may still be reading the last."""
        filled = 0
        for batch in self._checked_batches():
            taken = 0
            while taken < len(batch.values):
                if not filled:
                    values, observed, ones = self._empty_block()
                count = min(len(batch.values) - taken, len(values) - filled)
                source, target = slice(taken, taken + count), slice(filled, filled + count)
                values[target], ones[target] = batch.values[source], 1
                observed[target] = True if batch.observed is None else batch.observed[source]
                taken, filled = taken + count, (filled + count) % len(values)
                if not filled:
                    yield values, observed, ones
        if filled:
            yield values, observed, ones

    def _empty_block(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        n, d = self._like.shape
        length, dtype = max(min(n, _BLOCK_ENTRIES // d), _SMALLEST_BLOCK), self.dtype
        return np.zeros((length, d), dtype), np.zeros((length, d), bool), np.zeros(length, dtype)

    def _checked_batches(self) -> Iterator[Rows]:
        n_rows = 0
        for index, batch in enumerate(self._batches()):
            try:
                rows = self._checked(batch)
            except (TypeError, ValueError) as error:
                raise type(error)(f"batch {index}: {error}") from None
            n_rows += len(rows.values)
            yield rows
        if self._n_rows not in (None, n_rows):
            raise ValueError(
                f"batches() gave {self._n_rows} rows at first and then {n_rows}; "
                "each call must return a fresh iterator over the same data"
            )
        if not n_rows:
            raise ValueError("batches() gave no rows, so there is nothing to fit")
        self._n_rows = n_rows

    def _checked(self, batch: Any) -> Rows:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(
                "expected a pair (x, observed), with None for observed if x is complete"
            )
        is_first = not self.extremes.size
        rows = jax.device_get(as_rows(batch[0], batch[1], None if is_first else self.dtype))
        width = rows.values.shape[1]
        if is_first:
            self._like = jax.ShapeDtypeStruct(rows.values.shape, rows.values.dtype)
            self.extremes = np.full((2, width), np.nan)
        if width != self._like.shape[1]:
            raise ValueError(f"x has {width} columns, expected {self._like.shape[1]} as in batch 0")
        if self._n_rows is None:
            given = np.asarray(as_array("x", batch[0]))
            given = given if rows.observed is None else np.where(rows.observed, given, np.nan)
            for extreme, pick in zip(self.extremes, (np.fmin, np.fmax), strict=True):
                pick(extreme, pick.reduce(given, dtype=float, initial=np.nan), out=extreme)
        return rows


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block_total(summand: Any, row_size: int, block: Rows, arguments: tuple[Any, ...]) -> Any:
    return block.total(summand, *arguments, row_size=row_size)


@jax.jit
def _add(running: RunningSum | None, term: Any) -> RunningSum:
    return (RunningSum.zeros_like(term) if running is None else running).add(term)
