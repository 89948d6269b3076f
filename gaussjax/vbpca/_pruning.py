"""Switches components off at once; left to the updates, their α take thousands of sweeps."""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax.forms import Gaussian
from gaussjax.gamma import Gamma
from gaussjax.linalg._basic import diagonal_matrix, dot
from gaussjax.vbpca._algebra import select
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca._statistics import Statistics
from gaussjax.vbpca.model import Prior, relevance

# In units of `Posterior.chance`, about the least signal with which a component pays its way when
# data are complete and noise is isotropic. Pruning at half of it leaves room for other cases.
_VIABLE = 2.5
_CREEPING_BELOW = 0.5
_FIXED_POINT_STEPS = 40


def signal_to_noise(posterior: Posterior) -> Array:
    """The precision that a typical row's cells give each latent; infinite once it is retired."""
    w = posterior.w.mean
    return jnp.where(jnp.any(w != 0, axis=0), dot(_typical_precision(posterior), w**2), jnp.inf)


def _typical_precision(posterior: Posterior) -> Array:
    return posterior.noise_precision * posterior.counts / posterior.counts.max()


def is_fading(posterior: Posterior) -> Array:
    """Which components are too weak to survive, and not yet retired."""
    return signal_to_noise(posterior) < _VIABLE / 2 * posterior.chance


def is_baseless(posterior: Posterior, stats: Statistics) -> Array:
    """Which weak components point where the data show nothing but noise.

    These shrink only as 1/sweeps, so the more rows, the longer they take to fade. The slope of
    the likelihood tells at once: it gives (C − I) u, for the covariance C of the data in units of
    the noise and the component's direction u.
    """
    w, ratio = posterior.w.mean, jnp.minimum(signal_to_noise(posterior), _CREEPING_BELOW)[None]
    slope = stats.pull(w) / jnp.maximum(stats.counts, 1)[:, None]
    excess = (1 + ratio) ** 2 * slope + ratio * w
    size = jnp.sqrt(dot(_typical_precision(posterior), excess**2) / ratio[0])
    return (ratio[0] < _CREEPING_BELOW) & (size < _VIABLE * posterior.chance)


def is_weakest(posterior: Posterior) -> Array:
    ratio = signal_to_noise(posterior)
    return (ratio == ratio.min()) & jnp.isfinite(ratio)


def required_gain(posterior: Posterior, which: Array) -> Array:
    """Half of what the bound charges for these components' loadings.

    The bound charges more than a component's error in prediction warrants, so on real tables the
    highest bound has too few of them. One that explains only chance refunds nearly all its charge.
    """
    charges = posterior.has_data.sum() / 2 * jnp.log1p(relevance(posterior.w, posterior.has_data))
    return jnp.sum(jnp.where(which, charges, 0)) / 2


def retired(posterior: Posterior, which: Array, prior: Prior) -> Posterior:
    """With these components where they would end: zero loadings, which no update revives.

    The variance that they explained goes to the noise.
    """
    w, is_kept = posterior.w, ~which
    evidence = posterior.noise_precision * posterior.counts
    alpha = _settled_precision(evidence, prior)
    variance = 1 / (alpha + evidence[: len(w.cov), None])
    cov = jnp.where(
        (is_kept[:, None] & is_kept[None])[None], w.cov, diagonal_matrix(which[None] * variance)
    )
    concentration, tau = posterior.alpha.concentration, posterior.tau
    unexplained = posterior.counts * jnp.sum(jnp.where(which[None], w.mean**2, 0), axis=1)
    unexplained = unexplained if tau.batch_shape else unexplained.sum()
    return posterior._replace(
        w=Gaussian(jnp.where(is_kept[None], w.mean, 0), cov),
        alpha=select(which, Gamma(concentration, concentration / alpha), posterior.alpha),
        tau=Gamma(tau.concentration, tau.rate + unexplained / 2),
    )


def _settled_precision(evidence: Array, prior: Prior) -> Array:
    """The ⟨α⟩ that the updates of W and α leave alone when the mean loadings are zero."""
    a, b = prior.alpha.concentration, prior.alpha.rate

    def improve(_: Array, alpha: Array) -> Array:
        return jnp.sqrt(alpha) * jnp.sqrt((a + jnp.sum(evidence / (alpha + evidence)) / 2) / b)

    return lax.fori_loop(0, _FIXED_POINT_STEPS, improve, a / b)
