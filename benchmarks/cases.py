"""What is timed: each gaussjax call beside the same job written by hand."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import gaussjax as gj
from benchmarks import by_hand as h

G, CHOLESKY = gj.Gaussian, gj.CholeskyGaussian


class Case(NamedTuple):
    inputs: str  # names for `make_input`
    ours: Callable[..., Any]
    by_hand: Callable[..., Any]  # takes the peer first
    gradient: bool = False  # with respect to the first two inputs
    is_random: bool = False
    by_elimination: Sequence[Callable[..., Any]] = ()


def make_input(name: str, batch: int, d: int, dtype: str) -> np.ndarray:
    """Half of the d coordinates are given, or are a model's outputs. A `2` marks a second draw."""
    rng, k = np.random.default_rng(list(name.encode())), max(d // 2, 1)
    distinct = min(batch, 1009)  # enough to defeat a branch predictor, and quick to draw

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal((distinct, *shape))

    def cov(size: int) -> np.ndarray:
        root = normal(size, 2 * size)
        return root @ root.mT / (2 * size) + 0.1 * np.eye(size)

    x = {
        "mean": lambda: normal(d),
        "half": lambda: normal(k),
        "rest": lambda: normal(d - k),
        "cov": lambda: cov(d),
        "noise": lambda: cov(k),
        "lower": lambda: np.linalg.cholesky(cov(d)),
        "root": lambda: np.linalg.cholesky(cov(k)),
        "matrix": lambda: normal(k, d) / d**0.5,
        "factor": lambda: normal(d, max(d // 4, 1)),
        "diag": lambda: 0.5 + normal(d) ** 2,
        "raw": lambda: normal(d * (d + 1) // 2),
        "rows": lambda: normal(2 * d, d),
        "order": lambda: _given_then_rest(normal(d).argsort(), k),
        "observed": lambda: normal(d) > 0,
    }[name.removesuffix("2").removeprefix("one_")]()
    x = x.astype(dtype) if x.dtype == float else x
    return x[:1] if name.startswith("one_") else np.resize(x, (batch, *x.shape[1:]))


def _given_then_rest(order: np.ndarray, given: int) -> np.ndarray:
    return np.hstack([order[:, :given], np.sort(order[:, given:])])


def _condition(mean: Any, cov: Any, values: Any, form: Any = G) -> Any:
    return gj.condition(form(mean, cov), range(values.shape[-1]), values)


def _scattered(mean: Any) -> list[int]:
    d = mean.shape[-1]
    return np.random.default_rng(0).permutation(d)[: max(d // 2, 1)].tolist()


def _sweeps(given: Callable[[Any], Sequence[int]]) -> list[Callable[..., Any]]:
    return [
        lambda mean, cov, values, sweep=sweep: sweep(mean, cov, values, given(mean))
        for sweep in (h.sweep, h.sweep_and_shrink)
    ]


def _conditional_log_density(mean: Any, cov: Any, values: Any, y: Any) -> Any:
    return gj.log_prob(_condition(mean, cov, values), y).mean()


def _conditional_log_density_by_hand(p: Any, mean: Any, cov: Any, values: Any, y: Any) -> Any:
    return h.log_prob(p, *h.condition(p, mean, cov, values), y).mean()


def _with_model(function: Callable[..., Any], form: Any = G) -> Callable[..., Any]:
    def call(mean: Any, spread: Any, matrix: Any, offset: Any, noise: Any, *y: Any) -> Any:
        return function(form(mean, spread), gj.LinearGaussian(matrix, form(offset, noise)), *y)

    return call


def _with(function: Callable[..., Any], form: Any = G) -> Callable[..., Any]:
    return lambda mean, spread, *rest: function(form(mean, spread), *rest)


def _without_peer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*arrays)


def _from_samples_by_hand(_: Any, rows: Any) -> Any:
    mean = rows.mean(-2)
    centred = rows - mean[..., None, :]
    return mean, centred.mT @ centred / rows.shape[-2]


CORE = {
    "condition": Case(
        "mean cov half",
        _condition,
        h.condition,
        by_elimination=_sweeps(lambda mean: range(max(mean.shape[-1] // 2, 1))),
    ),
    "condition_masked": Case(
        "mean cov mean2 observed", _with(gj.condition_masked), h.condition_masked
    ),
    "log_prob": Case("mean cov mean2", _with(gj.log_prob), h.log_prob),
    "linalg.inverse": Case("cov", gj.linalg.inverse, lambda p, a: p.inverse(a)),
    "gradient": Case(
        "mean cov half rest",
        _conditional_log_density,
        _conditional_log_density_by_hand,
        gradient=True,
    ),
}

_MODEL = "mean cov matrix half noise"

ALGEBRA = {
    "condition, scattered": Case(
        "mean cov half",
        lambda mean, cov, values: gj.condition(G(mean, cov), _scattered(mean), values),
        lambda p, mean, cov, v: h.condition(p, *h.reordered(mean, cov, _scattered(mean)), v),
        by_elimination=_sweeps(_scattered),
    ),
    "condition, shared": Case("one_mean one_cov half", _condition, h.condition_shared),
    "condition, vmap": Case("mean cov half", jax.vmap(_condition), h.condition),
    "condition, traced": Case(
        "mean cov half order",
        jax.vmap(lambda m, cov, v, order: gj.condition(G(m, cov), order[: len(v)], v)),
        h.condition_each,
    ),
    "log_prob, shared": Case("one_mean one_cov mean2", _with(gj.log_prob), h.log_prob_shared),
    "gradient, shared": Case(
        "one_mean one_cov mean2",
        _with(lambda g, x: gj.log_prob(g, x).mean()),
        lambda *arguments: h.log_prob_shared(*arguments).mean(),
        gradient=True,
    ),
    "condition, Cholesky": Case(
        "mean lower half",
        lambda m, lower, v: gj.condition(CHOLESKY(m, lower), slice(-v.shape[-1], None), v),
        h.condition_cholesky,
    ),
    "condition, precision": Case(
        "mean cov half",
        functools.partial(_condition, form=gj.PrecisionGaussian),
        h.condition_precision,
    ),
    "conditional": Case(
        "mean cov",
        _with(lambda g: gj.conditional(g, range(g.dim // 2))),
        lambda p, mean, cov: h.conditional(p, mean, cov, mean.shape[-1] // 2),
    ),
    "marginal": Case(
        "mean cov",
        _with(lambda g: gj.marginal(g, _scattered(g.mean))),
        lambda _, mean, cov: h.marginal(mean, cov, _scattered(mean)),
    ),
    "log_prob, Cholesky": Case(
        "mean lower mean2", _with(gj.log_prob, CHOLESKY), h.log_prob_cholesky
    ),
    "log_prob, low rank": Case(
        "mean factor diag mean2",
        lambda mean, factor, diag, x: gj.log_prob(gj.LowRankGaussian(mean, factor, diag), x),
        h.log_prob_low_rank,
    ),
    "log_prob, diagonal": Case(
        "mean diag mean2", _with(gj.log_prob, gj.DiagonalGaussian), h.log_prob_diagonal
    ),
    "mahalanobis_squared": Case(
        "mean cov mean2",
        _with(gj.mahalanobis_squared),
        lambda *arguments: h.mahalanobis_squared(*arguments)[0],
    ),
    "entropy": Case("mean cov", _with(gj.entropy), lambda p, _, cov: h.entropy(p, cov)),
    "kl": Case("mean cov mean2 cov2", _with(lambda g, *other: gj.kl(g, G(*other))), h.kl),
    "sample": Case(
        "mean cov",
        _with(lambda g: gj.sample(jax.random.key(0), g)),
        lambda p, mean, cov: mean + h.apply(p.cholesky(cov), p.normal(mean)),
        is_random=True,
    ),
    "is_valid": Case(
        "mean cov", _with(gj.is_valid), lambda p, _, cov: p.xp.isfinite(p.logdet(p.cholesky(cov)))
    ),
    "affine": Case(
        "mean cov matrix half", _with(gj.affine), lambda _, *arrays: h.predict(*arrays, 0)
    ),
    "predict": Case(_MODEL, _with_model(gj.predict), _without_peer(h.predict)),
    "joint": Case(_MODEL, _with_model(gj.joint), h.joint),
    "update": Case(f"{_MODEL} half2", _with_model(gj.update), h.update),
    "update, Cholesky": Case(
        "mean lower matrix half root half2", _with_model(gj.update, CHOLESKY), h.update_cholesky
    ),
    "reverse": Case(_MODEL, _with_model(gj.reverse), h.reverse),
    "product": Case(
        "mean cov mean2 cov2", _with(lambda g, *other: gj.product(g, G(*other))), h.product
    ),
    "second_moment": Case(
        "mean cov", _with(gj.second_moment), lambda _, m, cov: h.outer(m, m) + cov
    ),
    "expected_gram": Case(
        "mean cov", _with(gj.expected_gram), lambda _, m, cov: m.mT @ m + cov.sum(0)
    ),
    "expected_quadratic": Case(
        "mean cov cov2", _with(gj.expected_quadratic), _without_peer(h.expected_quadratic)
    ),
    "expected_quartic": Case(
        "mean cov cov2 cov2", _with(gj.expected_quartic), _without_peer(h.expected_quartic)
    ),
    "from_samples": Case("rows", G.from_samples, _from_samples_by_hand),
    "from_natural": Case(
        "mean cov",
        gj.PrecisionGaussian.from_natural,
        lambda p, shift, precision: (p.solve(precision, shift[..., None])[0][..., 0], precision),
    ),
    "from_unconstrained": Case(
        "mean raw",
        lambda mean, raw: CHOLESKY.from_unconstrained(mean, raw).scale_tril,
        lambda p, mean, raw: h.from_unconstrained(p, raw, mean.shape[-1]),
    ),
    "gradient, trained": Case(
        "mean raw mean2",
        lambda mean, raw, x: gj.log_prob(CHOLESKY.from_unconstrained(mean, raw), x).mean(),
        lambda p, mean, raw, x: h.log_prob_cholesky(
            p, mean, h.from_unconstrained(p, raw, mean.shape[-1]), x
        ).mean(),
        gradient=True,
    ),
    "linalg.cholesky": Case("cov", gj.linalg.cholesky, lambda p, a: p.cholesky(a)),
    "linalg.solve": Case("cov factor", gj.linalg.solve, lambda p, a, b: p.solve(a, b)[0]),
}

CASES = CORE | ALGEBRA
