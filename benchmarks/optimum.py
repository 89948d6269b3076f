"""Tables drawn from the VBPCA model, and fits that start at the truth behind them."""

from typing import NamedTuple

import numpy as np

import gaussjax as gj
from gaussjax import vbpca


class Drawn(NamedTuple):
    x: np.ndarray
    observed: np.ndarray | None
    loadings: np.ndarray
    deviations: np.ndarray


def drawn(n: int, d: int, strengths: np.ndarray, missing: float, noise: str, seed: int) -> Drawn:
    """Normal loadings; noise of deviation 0.3, or for each feature within a factor of 2 of that."""
    rng = np.random.default_rng([seed, n, int(max(strengths)), int(10 * missing)])
    loadings = rng.normal(size=(d, len(strengths))) * strengths
    deviations = 0.3 * 2 ** (rng.uniform(-1, 1, d) * (noise == "diagonal"))
    x = rng.normal(size=(n, len(strengths))) @ loadings.T + deviations * rng.normal(size=(n, d))
    observed = rng.random(x.shape) >= missing if missing else None
    return Drawn(x.astype(np.float32), observed, loadings, deviations)


def from_the_truth(table: Drawn, q: int, noise: str) -> vbpca.Fit:
    x, observed, loadings, deviations = table
    blank = vbpca.init(x, q, observed=observed, noise=noise)
    w = np.pad(loadings, ((0, 0), (0, q - loadings.shape[1])))
    variance, scale = deviations**2 / len(x), np.reshape(blank.prior.scale, (-1, 1))
    squares = np.sum((w**2 + variance[:, None]) / scale**2, axis=0) * np.mean(scale**2)
    noise_variance = deviations**2 if noise == "diagonal" else deviations[0] ** 2
    start = blank._replace(
        w=gj.Gaussian(w, variance[:, None, None] * np.eye(q)),
        mu=gj.DiagonalGaussian(0 * variance, variance),
        alpha=gj.Gamma(blank.alpha.concentration, squares / 2),
        tau=gj.Gamma(blank.tau.concentration, blank.tau.concentration * noise_variance),
    )
    return vbpca.fit(x, q, observed=observed, noise=noise, start=start)


def shortfall(table: Drawn, q: int, noise: str) -> tuple[float, float, vbpca.Fit]:
    """Beside `from_the_truth`: nats per cell lost, the ratio of held-out errors, and the fit."""
    x, observed = table[:2]
    fits = vbpca.fit(x, q, observed=observed, noise=noise), from_the_truth(table, q, noise)
    lost = float(fits[1].elbo - fits[0].elbo) / (x.size if observed is None else observed.sum())
    if observed is None:
        return lost, 1.0, fits[0]
    errors = [np.linalg.norm(vbpca.impute(fit.model, x, observed).mean - x) for fit in fits]
    return lost, float(errors[0] / errors[1]), fits[0]
