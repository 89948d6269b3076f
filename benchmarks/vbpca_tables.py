"""Tables, measures of error and peers for the VBPCA benchmark."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# Fits a table with NaN holes, and returns a function that gives the reconstruction.
Peer = Callable[[np.ndarray, int], Callable[[], np.ndarray]]

_BLOCK_ENTRIES = 2**18


def low_rank(n: int, d: int, rank: int) -> np.ndarray:
    """Standard normal loadings and latents, and noise of deviation 0.5, in float32."""
    return _fill(np.empty((n, d), np.float32), rank)


def write_low_rank(path: Path, n: int, d: int, rank: int, hidden: float) -> None:
    """Likewise as a float64 .npy file, with NaN in hidden cells."""
    table = _fill(np.lib.format.open_memmap(path, "w+", float, (n, d)), rank)
    table[~hide(table, hidden)] = np.nan
    table.flush()


def hide(x: np.ndarray, share: float) -> np.ndarray:
    """A mask that is False where `default_rng(0).random(x.shape) < share`."""
    rng = np.random.default_rng(0)
    return np.concatenate([rng.random(block.shape) >= share for block in _blocks(x)])


def _fill(table: Any, rank: int) -> Any:
    rng = np.random.default_rng(1)
    loadings = rng.normal(size=(rank, table.shape[1]))
    for block in _blocks(table):
        block[:] = rng.normal(size=(len(block), rank)) @ loadings + rng.normal(0, 0.5, block.shape)
    return table


def _blocks(table: np.ndarray) -> list[np.ndarray]:
    """Views, so that making a table does not raise the peak of memory."""
    return np.array_split(table, table.size // _BLOCK_ENTRIES + 1)


def rmse(guess: Any, x: np.ndarray, observed: np.ndarray, unit: Any = 1) -> float:
    errors = ((np.asarray(guess) - x) / unit)[~observed]
    return float(np.sqrt(np.mean(errors**2, dtype=float)))


def coverage(guess: Any, deviation: Any, x: np.ndarray, observed: np.ndarray) -> float:
    is_inside = np.abs(np.asarray(guess) - x) <= 1.96 * np.asarray(deviation)
    return float(is_inside[~observed].mean())


def _bpca() -> Peer:
    estimator = importlib.import_module("bpca").BPCA

    def fit(x: np.ndarray, q: int) -> Callable[[], np.ndarray]:
        model = estimator(q)
        latents = model.fit_transform(x)
        return lambda: latents @ model.components_ + model.mu

    return fit


def _vbpca_py() -> Peer:
    estimator = importlib.import_module("vbpca_py").VBPCA

    def fit(x: np.ndarray, q: int) -> Callable[[], np.ndarray]:
        model = estimator(q, niter_broadprior=0, random_state=0).fit(x)
        return lambda: model.inverse_transform(model.scores_)

    return fit


PEERS = {"bpca": _bpca, "vbpca_py": _vbpca_py}
