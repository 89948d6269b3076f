"""The model's formulas in float64 NumPy, one row and one feature at a time."""

from types import SimpleNamespace

import numpy as np
from scipy import special, stats


def parameters(model):
    d, q = model.w.mean.shape
    values = {
        "w": model.w.mean,
        "w_cov": np.broadcast_to(model.w.cov, (d, q, q)),
        "mu": model.mu.mean,
        "mu_var": model.mu.variance,
        "alpha_a": model.alpha.concentration,
        "alpha_b": model.alpha.rate,
        "tau_a": model.tau.concentration,
        "tau_b": model.tau.rate,
    }
    return SimpleNamespace(**{name: np.array(x, float) for name, x in values.items()})


def latents(p, t, observed):
    (d, q), means, covs = p.w.shape, [], []
    tau = np.broadcast_to(p.tau_a / p.tau_b, d)
    for row, seen in zip(t, observed, strict=True):
        precision, shift = np.eye(q), np.zeros(q)
        for j in np.flatnonzero(seen):
            precision += tau[j] * (np.outer(p.w[j], p.w[j]) + p.w_cov[j])
            shift += tau[j] * p.w[j] * (row[j] - p.mu[j])
        covs.append(np.linalg.inv(precision))
        means.append(covs[-1] @ shift)
    return np.array(means), np.array(covs)


def cell_moments(p, m, cov):
    """The mean and variance of wᵀx + μ in every cell."""
    second = np.einsum("ni,nj->nij", m, m) + cov
    variance = np.einsum("di,nij,dj->nd", p.w, cov, p.w) + np.einsum("dij,nij->nd", p.w_cov, second)
    return m @ p.w.T + p.mu, variance + p.mu_var


def squared_errors(p, m, cov, t, observed):
    mean, variance = cell_moments(p, m, cov)
    return np.where(observed, (t - mean) ** 2 + variance, 0).sum(axis=0)


def sweep(old, t, observed, a=1e-3, b=1e-3, beta=1e-3):
    """Bishop's updates under his prior, with each sum over the observed cells."""
    p = SimpleNamespace(**{name: x.copy() for name, x in vars(old).items()})
    d = len(p.w)
    tau = np.broadcast_to(p.tau_a / p.tau_b, d)
    m, cov = latents(p, t, observed)
    for j in range(d):
        seen = observed[:, j]
        p.mu_var[j] = 1 / (beta + seen.sum() * tau[j])
        p.mu[j] = tau[j] * p.mu_var[j] * np.sum(t[seen, j] - m[seen] @ p.w[j])
        gram = m[seen].T @ m[seen] + cov[seen].sum(axis=0)
        p.w_cov[j] = np.linalg.inv(np.diag(p.alpha_a / p.alpha_b) + tau[j] * gram)
        p.w[j] = tau[j] * p.w_cov[j] @ m[seen].T @ (t[seen, j] - p.mu[j])
    p.alpha_a[:] = a + d / 2
    p.alpha_b = b + np.diag(p.w.T @ p.w + p.w_cov.sum(axis=0)) / 2
    count, error = observed.sum(axis=0), squared_errors(p, m, cov, t, observed)
    if p.tau_a.ndim == 0:
        count, error = count.sum(), error.sum()
    p.tau_a, p.tau_b = np.array(a + count / 2), np.array(b + error / 2)
    return p


def elbo(p, t, observed, a=1e-3, b=1e-3, beta=1e-3):
    """The expected log joint density plus the entropy."""
    m, cov = latents(p, t, observed)
    log_two_pi = np.log(2 * np.pi)
    alpha, log_alpha = p.alpha_a / p.alpha_b, special.digamma(p.alpha_a) - np.log(p.alpha_b)
    tau, log_tau = p.tau_a / p.tau_b, special.digamma(p.tau_a) - np.log(p.tau_b)
    error = squared_errors(p, m, cov, t, observed)
    joint = np.sum(observed.sum(axis=0) * (log_tau - log_two_pi) - tau * error) / 2
    joint -= np.sum(log_two_pi + m**2 + np.einsum("nii->ni", cov)) / 2
    joint += np.sum(log_alpha - log_two_pi - alpha * (p.w**2 + np.einsum("dii->di", p.w_cov))) / 2
    joint += np.sum(np.log(beta) - log_two_pi - beta * (p.mu**2 + p.mu_var)) / 2
    for mean, mean_log in (alpha, log_alpha), (tau, log_tau):
        joint += np.sum(a * np.log(b) - special.gammaln(a) + (a - 1) * mean_log - b * mean)
    entropy = sum(np.linalg.slogdet(2 * np.pi * np.e * c)[1] for c in [*cov, *p.w_cov]) / 2
    entropy += stats.norm(scale=np.sqrt(p.mu_var)).entropy().sum()
    for shape, rate in (p.alpha_a, p.alpha_b), (p.tau_a, p.tau_b):
        entropy += np.sum(stats.gamma(shape, scale=1 / rate).entropy())
    return joint + entropy
