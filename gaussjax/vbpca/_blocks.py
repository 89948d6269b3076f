"""A table on the host, sent in blocks of one length, so that its size costs no compilation."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gaussjax.vbpca._host import is_hosted, to_host
from gaussjax.vbpca._rows import InPlace, Rows, Table, chunk_length
from gaussjax.vbpca.model import Model, Prior

compiled = functools.cache(jax.jit)


Reader = Callable[[], Iterable[Rows]]


class Blocks:
    """A `Table` of the pairs that `read()` gives: a padded block, and its number of real rows."""

    def __init__(self, read: Callable[[], Iterable[tuple[Rows, int]]], is_complete: bool) -> None:
        self._read, self.is_complete = read, is_complete

    @classmethod
    def of(cls, read: Reader, prior: Prior, length: int, is_complete: bool) -> "Blocks":
        """Of batches of any lengths, which are read again for each pass."""

        def blocks() -> Iterator[tuple[Rows, int]]:
            for rows in recut(read(), length):
                yield block_of(rows, prior, length), len(rows.values)

        return cls(blocks, is_complete)

    def held(self) -> "Blocks":
        """Read once, and kept on the device."""
        blocks = [(jax.device_put(block), count) for block, count in self._read()]
        return Blocks(lambda: blocks, self.is_complete)

    def total(self, summand: Callable[..., Any], *arguments: Any) -> Any:
        terms = (term for term, _ in self._results(summand, arguments))
        first = total = next(terms)
        for term in terms:
            total = jax.tree.map(functools.partial(np.add, dtype=float), total, term)
        return jax.tree.map(lambda x, like: np.asarray(x, like.dtype), total, first)

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        parts, counts = zip(*self._results(function, arguments), strict=True)
        return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: sum(counts)], *parts)

    def _results(self, function: Any, arguments: tuple[Any, ...]) -> Iterator[tuple[Any, int]]:
        """One block ahead: reading overlaps with work, and no more than that is queued."""
        pending = None
        for block, count in self._read():
            started = compiled(function)(block, *arguments), count
            if pending:
                yield to_host(pending)
            pending = started
        yield to_host(pending)  # type: ignore[misc]


def table_for(model: Model, rows: Rows) -> Table:
    """The rows, in the standard units of `model`."""
    is_complete = rows.observed is None
    length = chunk_length(rows.values.shape, model.w.dim, is_complete)
    if is_hosted(rows, model):
        return Blocks.of(lambda: [to_host(rows)], to_host(model.prior), length, is_complete)
    return InPlace(rows, model.prior.center, model.prior.scale, length)


def recut(batches: Iterable[Rows], length: int) -> Iterator[Rows]:
    """The same rows in runs of `length`, and then any that are left, or none if there are none."""
    left: list[Rows] = []
    count = total = 0
    for rows in batches:
        total += len(rows.values)
        while count + len(rows.values) >= length:
            yield _joined([*left, rows.part(slice(length - count))])
            rows, left, count = rows.part(slice(length - count, None)), [], 0
        left.append(jax.tree.map(np.array, rows))  # a reader may reuse its buffer
        count += len(rows.values)
    if count or (left and not total):
        yield _joined(left)


def _joined(parts: list[Rows]) -> Rows:
    return jax.tree.map(lambda *x: np.concatenate(x), *parts) if parts[1:] else parts[0]


def block_of(rows: Rows, prior: Prior, length: int) -> Rows:
    """In standard units and fresh memory, padded with rows of weight zero."""
    n, dtype = len(rows.values), jax.dtypes.canonicalize_dtype(prior.center.dtype)
    with np.errstate(all="ignore"):  # in cells that do not count
        values = rows.measured(prior.center, prior.scale).values.astype(dtype, copy=False)
    weights = np.ones(n, dtype) if rows.weights is None else rows.weights.astype(dtype)
    values[weights == 0] = 0

    def padded(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros((length - n, *x.shape[1:]), x.dtype)])

    return jax.tree.map(padded, rows._replace(values=values, weights=weights))
