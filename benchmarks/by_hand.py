"""Each operation as an expert would write it for a batch, in any peer's terms."""

import math
from collections.abc import Sequence
from typing import Any

from benchmarks.peers import Peer

LOG_TWO_PI = math.log(2 * math.pi)


def apply(matrix: Any, x: Any) -> Any:
    return (matrix * x[..., None, :]).sum(-1)


def outer(a: Any, b: Any) -> Any:
    return a[..., :, None] * b[..., None, :]


def beside(p: Peer, matrix: Any, column: Any) -> Any:
    return p.xp.concatenate([matrix, column[..., None]], -1)


def eliminate(p: Peer, block: Any, cross: Any, residual: Any) -> tuple[Any, Any]:
    """crossᵀ block⁻¹ residual and crossᵀ block⁻¹ cross, by one solve and one product."""
    left, right, _ = p.halves(block, beside(p, cross, residual))
    both = left[..., :-1].mT @ right
    return both[..., -1], both[..., :-1]


def condition(p: Peer, mean: Any, cov: Any, values: Any) -> tuple[Any, Any]:
    k = values.shape[-1]
    shift, drop = eliminate(p, cov[..., :k, :k], cov[..., :k, k:], values - mean[..., :k])
    return mean[..., k:] + shift, cov[..., k:, k:] - drop


def sweep(mean: Any, cov: Any, values: Any, given: Sequence[int]) -> tuple[Any, Any]:
    """Conditioning by rank-one updates of the whole matrix."""
    for n, j in enumerate(given):
        gain = cov[..., j, :] / cov[..., j, j, None]
        mean = mean + gain * (values[..., n] - mean[..., j])[..., None]
        cov = cov - outer(gain, cov[..., j, :])
    return marginal(mean, cov, [i for i in range(mean.shape[-1]) if i not in given])


def sweep_and_shrink(mean: Any, cov: Any, values: Any, given: Sequence[int]) -> tuple[Any, Any]:
    """The same, dropping each coordinate once it is eliminated."""
    if list(given) != list(range(len(given))):
        mean, cov = reordered(mean, cov, list(given))
    for n in range(len(given)):
        gain = cov[..., 0, 1:] / cov[..., 0, :1]
        mean = mean[..., 1:] + gain * (values[..., n] - mean[..., 0])[..., None]
        cov = cov[..., 1:, 1:] - outer(gain, cov[..., 0, 1:])
    return mean, cov


def reordered(mean: Any, cov: Any, given: list[int]) -> tuple[Any, Any]:
    order = given + [i for i in range(mean.shape[-1]) if i not in given]
    return marginal(mean, cov, order)


def marginal(mean: Any, cov: Any, keep: list[int]) -> tuple[Any, Any]:
    rows = [[i] for i in keep]
    return mean[..., keep], cov[..., rows, keep]


def conditional(p: Peer, mean: Any, cov: Any, k: int) -> tuple[Any, ...]:
    gain = p.solve(cov[..., :k, :k], cov[..., :k, k:])[0].mT
    offset = mean[..., k:] - apply(gain, mean[..., :k])
    return gain, offset, cov[..., k:, k:] - gain @ cov[..., :k, k:]


def condition_shared(p: Peer, mean: Any, cov: Any, values: Any) -> tuple[Any, Any]:
    gain, offset, noise = conditional(p, mean[0], cov[0], values.shape[-1])
    return offset + values @ gain.mT, noise[None]


def condition_each(p: Peer, mean: Any, cov: Any, values: Any, order: Any) -> tuple[Any, Any]:
    """`order` lists each example's given coordinates, then its others."""
    example = p.xp.cumsum(p.xp.ones_like(order[:, :1]), 0) - 1
    square = cov[example[..., None], order[..., None], order[:, None]]
    return condition(p, mean[example, order], square, values)


def condition_masked(p: Peer, mean: Any, cov: Any, x: Any, observed: Any) -> tuple[Any, Any]:
    where = p.xp.where
    block = where(observed[..., None] & observed[..., None, :], cov, p.eye(cov))
    cross, residual = where(observed[..., None], cov, 0), where(observed, x - mean, 0)
    shift, drop = eliminate(p, block, cross, residual)
    return mean + shift, cov - drop


def mahalanobis_squared(p: Peer, mean: Any, cov: Any, x: Any) -> tuple[Any, Any]:
    left, right, logdet = p.halves(cov, (x - mean)[..., None])
    return (left * right).sum((-2, -1)), logdet


def log_prob(p: Peer, mean: Any, cov: Any, x: Any) -> Any:
    distance, logdet = mahalanobis_squared(p, mean, cov, x)
    return -0.5 * (distance + logdet() + x.shape[-1] * LOG_TWO_PI)


def log_prob_shared(p: Peer, mean: Any, cov: Any, x: Any) -> Any:
    left, right, logdet = p.halves(cov[0], (x - mean).mT)
    return -0.5 * ((left * right).sum(0) + logdet() + x.shape[-1] * LOG_TWO_PI)


def entropy(p: Peer, cov: Any) -> Any:
    return 0.5 * (p.logdet(p.cholesky(cov)) + cov.shape[-1] * (1 + LOG_TWO_PI))


def kl(p: Peer, mean: Any, cov: Any, other_mean: Any, other_cov: Any) -> Any:
    lower = p.cholesky(cov)
    left, right, logdet = p.halves(other_cov, beside(p, lower, mean - other_mean))
    return 0.5 * ((left * right).sum((-2, -1)) - mean.shape[-1] + logdet() - p.logdet(lower))


def predict(mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any) -> tuple[Any, Any]:
    return apply(matrix, mean) + offset, matrix @ cov @ matrix.mT + noise


def joint(p: Peer, mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any) -> tuple[Any, Any]:
    join, cross = p.xp.concatenate, matrix @ cov
    rows = join([cov, cross.mT], -1), join([cross, cross @ matrix.mT + noise], -1)
    return join([mean, apply(matrix, mean) + offset], -1), join(rows, -2)


def update(p: Peer, mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any, y: Any) -> Any:
    cross, residual = matrix @ cov, y - offset - apply(matrix, mean)
    left, right, logdet = p.halves(cross @ matrix.mT + noise, beside(p, cross, residual))
    gram = left.mT @ right
    evidence = -0.5 * (gram[..., -1, -1] + logdet() + y.shape[-1] * LOG_TWO_PI)
    return mean + gram[..., :-1, -1], cov - gram[..., :-1, :-1], evidence


def reverse(p: Peer, mean: Any, cov: Any, matrix: Any, offset: Any, noise: Any) -> Any:
    cross, centre = matrix @ cov, apply(matrix, mean) + offset
    spread = cross @ matrix.mT + noise
    gain = p.solve(spread, cross)[0].mT
    return centre, spread, gain, mean - apply(gain, centre), cov - gain @ cross


def product(p: Peer, mean: Any, cov: Any, other_mean: Any, other_cov: Any) -> Any:
    left, right, logdet = p.halves(cov + other_cov, beside(p, cov, other_mean - mean))
    gram = left.mT @ right
    log_normaliser = -0.5 * (gram[..., -1, -1] + logdet() + mean.shape[-1] * LOG_TWO_PI)
    return mean + gram[..., :-1, -1], cov - gram[..., :-1, :-1], log_normaliser


def expected_quadratic(mean: Any, cov: Any, a: Any) -> Any:
    return (a * (cov + outer(mean, mean))).sum((-2, -1))


def expected_quartic(mean: Any, cov: Any, a: Any, b: Any) -> Any:
    """For symmetric a and b."""
    cov_a, cov_b = cov @ a, cov @ b
    spread = 2 * (cov_a * cov_b.mT).sum((-2, -1)) + 4 * (apply(a, mean) * apply(cov_b, mean)).sum(
        -1
    )
    return expected_quadratic(mean, cov, a) * expected_quadratic(mean, cov, b) + spread


def given_leading(p: Peer, mean: Any, lower: Any, residual: Any) -> tuple[Any, Any, Any]:
    """The mean, the factor with a positive diagonal, and the whitened residual."""
    k = residual.shape[-1]
    whitened = p.solve_lower(lower[..., :k, :k], residual[..., None])[..., 0]
    rest = lower[..., k:, k:]
    positive = rest * p.xp.sign(rest.diagonal(0, -2, -1))[..., None, :]
    return mean + apply(lower[..., k:, :k], whitened), positive, whitened


def condition_cholesky(p: Peer, mean: Any, lower: Any, values: Any) -> Any:
    """On the last coordinates, which takes a new triangularisation."""
    k = values.shape[-1]
    rows = p.xp.concatenate([lower[..., -k:, :], lower[..., :-k, :]], -2)
    return given_leading(p, mean[..., :-k], p.triangularise(rows), values - mean[..., -k:])[:2]


def update_cholesky(
    p: Peer, mean: Any, lower: Any, matrix: Any, offset: Any, root: Any, y: Any
) -> Any:
    join, k = p.xp.concatenate, y.shape[-1]
    rows = join([matrix @ lower, root], -1), join([lower, p.xp.zeros_like(matrix.mT)], -1)
    both = p.triangularise(join(rows, -2))
    *posterior, whitened = given_leading(p, mean, both, y - offset - apply(matrix, mean))
    return *posterior, -0.5 * ((whitened**2).sum(-1) + p.logdet(both[..., :k, :k]) + k * LOG_TWO_PI)


def log_prob_cholesky(p: Peer, mean: Any, lower: Any, x: Any) -> Any:
    distance = (p.solve_lower(lower, (x - mean)[..., None]) ** 2).sum((-2, -1))
    return -0.5 * (distance + p.logdet(lower) + x.shape[-1] * LOG_TWO_PI)


def condition_precision(p: Peer, mean: Any, precision: Any, values: Any) -> Any:
    k = values.shape[-1]
    pull = apply(precision[..., k:, :k], values - mean[..., :k])
    rest = precision[..., k:, k:]
    return mean[..., k:] - p.solve(rest, pull[..., None])[0][..., 0], rest


def log_prob_low_rank(p: Peer, mean: Any, factor: Any, diag: Any, x: Any) -> Any:
    """By Woodbury's formula."""
    weighted, residual = factor / diag[..., None], x - mean
    capacitance = p.eye(factor) + factor.mT @ weighted
    explained, logdet = mahalanobis_squared(p, 0, capacitance, apply(weighted.mT, residual))
    terms = residual**2 / diag + p.xp.log(diag) + LOG_TWO_PI
    return -0.5 * (terms.sum(-1) - explained + logdet())


def log_prob_diagonal(p: Peer, mean: Any, variance: Any, x: Any) -> Any:
    return -0.5 * ((x - mean) ** 2 / variance + p.xp.log(variance) + LOG_TWO_PI).sum(-1)


def from_unconstrained(p: Peer, raw: Any, dim: int) -> Any:
    source = [[i * (i + 1) // 2 + min(i, j) for j in range(dim)] for i in range(dim)]
    square = raw[..., p.xp.asarray(source)]
    identity = p.eye(square)
    damping = p.xp.tril(p.xp.ones_like(identity), -1)
    damping = damping / p.xp.sqrt(p.xp.clip(damping.sum(-1), 1, None))[:, None]
    scale = p.xp.exp(p.xp.arcsinh(square.diagonal(0, -2, -1) / 2))
    return scale[..., None] * (square * damping + identity)
