"""The first pass over rows on the host: their moments and, if all are complete, their summary."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gaussjax._arguments import float_dtype
from gaussjax.vbpca._blocks import block_of, compiled, recut
from gaussjax.vbpca._host import to_host
from gaussjax.vbpca._rows import Rows
from gaussjax.vbpca._summary import summary_of
from gaussjax.vbpca._units import Moments, completed_prior, moments_of
from gaussjax.vbpca.model import Prior

_ENTRIES_IN_CACHE, _ENTRIES_SUMMARISED = 2**15, 2**18


class Survey:
    """`precision` is the float type in which rows are centred, by default JAX's for them.

    Attributes:
        moments: In float64, of the values as given.
        summary: At most d + 1 rows that stand for all of them, or None if any has a hole.
    """

    moments: Moments

    def __init__(self, batches: Iterable[Rows], precision: Any = None) -> None:
        first = next(batches := iter(batches))
        self.given, d = first.values.dtype, first.values.shape[1]
        self.precision = np.dtype(precision or float_dtype(first.values))
        self.moments, self.n_rows, self._is_complete = Moments(*np.zeros((3, d))), 0, True
        complete = self._while_complete(itertools.chain([first], batches), d)
        with np.errstate(all="ignore"):  # over columns that are about to be refused
            self.summary = self._summarised(complete, d)

    def _while_complete(self, batches: Iterable[Rows], d: int) -> Iterator[Rows]:
        for rows in recut(batches, max(_ENTRIES_IN_CACHE // d, 16)):
            self._is_complete &= rows.observed is None or bool(rows.observed.all())
            rows = rows._replace(observed=None) if self._is_complete else rows
            self.moments = self.moments.merged(
                moments_of(rows._replace(values=rows.values.astype(float)))
            )
            self.n_rows += len(rows.values)
            if self._is_complete:
                yield rows

    def _summarised(self, complete: Iterable[Rows], d: int) -> Rows | None:
        length, summary = max(_ENTRIES_SUMMARISED // d, 2 * d + 2), None
        for rows in recut(complete, length):
            if not self._is_complete:
                return None
            if summary is None and len(rows.values) <= d + 1:
                return rows
            if summary is None:  # the rows so far give units that are near enough
                units = completed_prior(
                    Prior(), self.moments, noise="diagonal", dtype=self.precision
                )
                summary = block_of(rows.part(slice(0)), units, d + 1)
            summary = to_host(compiled(summary_of)(summary, block_of(rows, units, length)))
        if summary is None or not self._is_complete:
            return None
        return summary._replace(values=units.center + units.scale * summary.values.astype(float))
