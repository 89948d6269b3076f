"""Tables in which NaN means missing, read a slice at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gaussjax.vbpca._rows import Rows

_SLICE_ENTRIES = 2**21


def slices(x: np.ndarray) -> Iterator[slice]:
    length = max(_SLICE_ENTRIES // x.shape[1], 256)
    return (slice(start, start + length) for start in range(0, len(x), length))


def rows_of(x: np.ndarray) -> Rows:
    return Rows(np.asarray(x), ~np.isnan(np.asarray(x)))


def batches(x: np.ndarray) -> Iterator[Rows]:
    return (rows_of(x[part]) for part in slices(x))


def require_no_infinity(x: np.ndarray, names: Sequence[Any]) -> None:
    for part in slices(x):
        if (is_infinite := np.isinf(x[part])).any():
            row, column = np.argwhere(is_infinite)[0].tolist()
            raise ValueError(
                f"X contains infinity at row {part.start + row}, column {names[column]!r}. "
                "If the cell is missing, make it NaN."
            )


def result_dtype(x: np.ndarray) -> np.dtype:
    return np.dtype(np.float32 if x.dtype == np.float32 else np.float64)
