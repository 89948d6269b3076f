"""Moves of the latent space that leave W x + μ alone, after Luttinen and Ilin (2010).

Bishop's updates creep along these directions, because each holds either W or X fixed.
"""

import jax.numpy as jnp
from jax import Array

import gaussjax as gj
from gaussjax.linalg._basic import dot, einsum, symmetric
from gaussjax.vbpca._latents import times
from gaussjax.vbpca._statistics import Statistics
from gaussjax.vbpca._updates import n_features, precision
from gaussjax.vbpca.model import Model, Prior


def realigned(
    model: Model, stats: Statistics, is_live: Array, step_size: Array | float = 1.0
) -> Model:
    """Centre, whiten and rotate the live latents. None of it lowers the bound.

    A `step_size` below one trusts `stats` only that far, and otherwise takes X to be white.
    """
    w, prior, (n, total, gram) = model.w, model.prior, (part[0] for part in stats.overall)
    shift = step_size * _best_shift(model, stats)
    mu = gj.DiagonalGaussian(model.mu.mean + dot(w.mean, shift), model.mu.variance)
    cross = jnp.outer(shift, total / n - shift / 2)
    second_moment = (1 - step_size) * jnp.eye(w.dim, dtype=w.dtype)
    second_moment += step_size * (gram / n - cross - cross.T)

    turn, squares = _best_turn(model, second_moment, n, is_live)
    w = gj.Gaussian(dot(w.mean, turn), symmetric(einsum("ki,dkl,lj->dij", turn, w.cov, turn)))
    # A dead component keeps the α that it has, which a partial step has not brought to its optimum.
    alpha = precision(prior.alpha, n_features(model), squares)
    alpha = gj.Gamma(alpha.concentration, jnp.where(is_live, alpha.rate, model.alpha.rate))
    return model._replace(w=w, mu=mu, alpha=alpha)


def _best_shift(model: Model, stats: Statistics) -> Array:
    """The b for which x − b and μ + W b give the highest bound."""
    w, beta, tau = model.w, model.prior.mean_precision, model.tau.mean * (model.counts > 0)
    curvature = jnp.sum((tau * stats.by_feature.n)[:, None, None] * w.cov, axis=0)
    curvature += stats.overall.n[0] * jnp.eye(w.dim, dtype=w.dtype) + beta * dot(w.mean.T, w.mean)
    slope = stats.overall.x[0] + times(w.cov, tau[:, None] * stats.by_feature.x).sum(axis=0)
    slope -= beta * dot(model.mu.mean, w.mean)
    return gj.linalg.solve(curvature, slope[:, None])[:, 0]


def _best_turn(model: Model, second_moment: Array, n: Array, is_live: Array) -> tuple[Array, Array]:
    """The R for W R and R⁻¹x, and the new diagonal of ⟨WᵀW⟩; the identity if R gains nothing."""
    gram = gj.expected_gram(model.w, (model.counts > 0).astype(n.dtype))
    d, prior, identity = n_features(model), model.prior, jnp.eye(len(gram), dtype=gram.dtype)
    both_live = is_live[:, None] & is_live[None]
    lower = jnp.linalg.cholesky(jnp.where(both_live, second_moment, identity))
    # Distinct stand-ins for the dead keep the derivative of `eigh` finite.
    stand_ins = -jnp.diag(gram).max() * jnp.diag(jnp.linspace(1, 2, len(gram), dtype=gram.dtype))
    whitened = jnp.where(both_live, dot(lower.T, dot(gram, lower)), stand_ins)
    directions = jnp.where(both_live, _nearest_eigenvectors(whitened), identity)
    white_turn = dot(lower, directions)

    before, white = jnp.diag(gram), einsum("ki,kl,li->i", white_turn, gram, white_turn)
    stretch = jnp.where(is_live, _best_stretch(white, n, d, prior), 1)
    turn, after = white_turn * jnp.sqrt(stretch)[None], white * stretch

    # The change in the bound, grouped so that terms of the size of N do not cancel.
    pivots, a, b = jnp.diag(lower) ** 2, prior.alpha.concentration, prior.alpha.rate
    whitening = jnp.sum(jnp.tril(lower, -1) ** 2) + jnp.sum(_excess(pivots) - _excess(1 / stretch))
    shrinking = jnp.sum(jnp.log((b + before / 2) / (b + after / 2)))
    gain = n / 2 * whitening + d / 2 * jnp.sum(jnp.log(pivots * stretch)) + (a + d / 2) * shrinking
    is_better = gain > -4 * jnp.finfo(gram.dtype).eps * d * len(gram)
    return jnp.where(is_better, turn, identity), jnp.where(is_better, after, before)


def _nearest_eigenvectors(matrix: Array) -> Array:
    """In the order and with the signs that make them the identity for a diagonal matrix."""
    vectors = jnp.linalg.eigh(matrix)[1][:, jnp.argsort(jnp.argsort(jnp.diag(matrix)))]
    return jnp.where(jnp.diag(vectors)[None] < 0, -vectors, vectors)


def _best_stretch(squares: Array, n: Array, d: Array, prior: Prior) -> Array:
    """The best factor on each squared column of W; it is one for a vanishing prior."""
    a, ratio = prior.alpha.concentration, 2 * prior.alpha.rate / squares
    linear, leading = 1 + ratio * (d / n - 1), 1 + 2 * a / n
    return (linear + jnp.sqrt(linear**2 + 4 * leading * ratio)) / (2 * leading)


def _excess(x: Array) -> Array:
    return (x - 1) - jnp.log1p(x - 1)
