"""A caller's stream of batches, checked as it is read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gaussjax._arguments import ArrayLike
from gaussjax.vbpca._columns import column_names
from gaussjax.vbpca._host import to_host
from gaussjax.vbpca._inputs import as_rows
from gaussjax.vbpca._rows import Rows

Batches = Callable[[], Iterable[tuple[ArrayLike, ArrayLike | None]]]


class Stream:
    """Each call reads the batches once, as `Rows` with masks. `names` are those of the first."""

    def __init__(self, batches: Batches) -> None:
        if not callable(batches):
            raise TypeError(
                "batches must be a function that returns a fresh iterator of (x, observed) pairs, "
                f"got {type(batches).__name__}"
            )
        self._batches = batches
        self._n_rows: int | None = None
        self.names: list[Any] = []

    def __call__(self) -> Iterator[Rows]:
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
        values, observed, *_ = to_host(as_rows(*batch))
        self.names = self.names or column_names(batch[0], values.shape[1])
        if values.shape[1] != len(self.names):
            raise ValueError(
                f"x has {values.shape[1]} columns, expected {len(self.names)} as in batch 0"
            )
        return Rows(values, np.broadcast_to(True, values.shape) if observed is None else observed)
