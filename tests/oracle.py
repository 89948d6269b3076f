"""Textbook formulas in float64 NumPy, for one example. A Gaussian is a pair (mean, cov)."""

import numpy as np
from numpy.linalg import inv, slogdet
from scipy.stats import multivariate_normal


def dense(g):
    """The mean and covariance that a form's leaves stand for."""
    leaves = {name: np.asarray(value, np.float64) for name, value in vars(g).items()}
    match leaves:
        case {"cov": cov}:
            cov = (cov + cov.mT) / 2
        case {"scale_tril": lower}:
            cov = np.tril(lower) @ np.tril(lower).mT
        case {"precision": precision}:
            cov = inv((precision + precision.mT) / 2)
        case {"factor": factor, "diag": diag}:
            cov = factor @ factor.mT + diag[..., None] * np.eye(diag.shape[-1])
        case {"variance": variance}:
            cov = variance[..., None] * np.eye(variance.shape[-1])
    return leaves["mean"], cov


def marginal(g, keep):
    keep = np.asarray(keep, int)
    return g[0][keep], g[1][np.ix_(keep, keep)]


def conditional(g, given):
    mean, cov = g
    given = np.asarray(given, int) % len(mean)
    rest = np.setdiff1d(np.arange(len(mean)), given)
    gain = cov[np.ix_(rest, given)] @ inv(cov[np.ix_(given, given)])
    noise_cov = cov[np.ix_(rest, rest)] - gain @ cov[np.ix_(given, rest)]
    return gain, (mean[rest] - gain @ mean[given], noise_cov)


def condition(g, given, values):
    gain, (offset, cov) = conditional(g, given)
    return gain @ values + offset, cov


def condition_masked(g, x, observed):
    mean, cov = np.array(x, float), np.zeros_like(g[1])
    hidden = np.ix_(~observed, ~observed)
    mean[~observed], cov[hidden] = condition(g, np.flatnonzero(observed), x[observed])
    return mean, cov


def seen(g, observed):
    return marginal(g, np.flatnonzero(observed))


def mahalanobis_squared(g, x):
    return (x - g[0]) @ inv(g[1]) @ (x - g[0])


def log_prob(g, x):
    return -0.5 * (mahalanobis_squared(g, x) + slogdet(2 * np.pi * g[1])[1])


def singular_log_prob(g, x):
    return multivariate_normal(*g, allow_singular=True).logpdf(x)


def entropy(g):
    return 0.5 * slogdet(2 * np.pi * np.e * g[1])[1]


def kl(p, q):
    return 0.5 * np.trace(inv(q[1]) @ p[1]) - log_prob(q, p[0]) - entropy(p)


def affine(g, matrix, offset):
    return matrix @ g[0] + offset, matrix @ g[1] @ matrix.T


def joint(prior, matrix, noise):
    mean, cov = affine(prior, matrix, noise[0])
    cross = matrix @ prior[1]
    return np.concatenate([prior[0], mean]), np.block(
        [[prior[1], cross.T], [cross, cov + noise[1]]]
    )


def outputs(prior, noise):
    return len(prior[0]) + np.arange(len(noise[0]))


def predict(prior, matrix, noise):
    return marginal(joint(prior, matrix, noise), outputs(prior, noise))


def reverse(prior, matrix, noise):
    backward = conditional(joint(prior, matrix, noise), outputs(prior, noise))
    return predict(prior, matrix, noise), backward


def update(prior, matrix, noise, y):
    posterior = condition(joint(prior, matrix, noise), outputs(prior, noise), y)
    return posterior, log_prob(predict(prior, matrix, noise), y)


def product(p, q):
    cov = inv(inv(p[1]) + inv(q[1]))
    mean = cov @ (inv(p[1]) @ p[0] + inv(q[1]) @ q[0])
    return (mean, cov), log_prob((p[0], p[1] + q[1]), q[0])


def second_moment(g):
    return np.outer(g[0], g[0]) + g[1]


def expected_quartic(g, a, b):
    """By Isserlis' theorem, with the mean's fourth power counted once."""
    m, s = g[0], second_moment(g)
    fourth = sum(np.einsum(f"{p}->ijkl", s, s) for p in ("ij,kl", "ik,jl", "il,jk"))
    fourth -= 2 * np.einsum("i,j,k,l->ijkl", m, m, m, m)
    return np.einsum("ij,kl,ijkl", a, b, fourth)
