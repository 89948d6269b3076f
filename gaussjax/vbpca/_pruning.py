"""Switches components off at once; left to the updates, their α take thousands of sweeps."""

import jax.numpy as jnp
from jax import Array, lax

from gaussjax.forms import Gaussian
from gaussjax.gamma import Gamma
from gaussjax.vbpca._algebra import diagonal_matrices, matmul, select
from gaussjax.vbpca._posterior import Posterior
from gaussjax.vbpca.model import Prior, relevance

# A component that pays its way explains about 2.5 √(d/N) noise variances or more (Nakajima and
# others, 2013, for complete data and one noise). Half of that leaves room for other cases.
_FADING_BELOW = 1.25
_FIXED_POINT_STEPS = 40


def signal_to_noise(posterior: Posterior) -> Array:
    """The precision that a typical row's cells give each latent; infinite once it is retired."""
    w, counts = posterior.w.mean, posterior.counts
    ratio = matmul(posterior.noise_precision * counts / counts.max(), w**2)
    return jnp.where(jnp.any(w != 0, axis=0), ratio, jnp.inf)


def is_fading(posterior: Posterior) -> Array:
    """Which components are too weak to survive, and not yet retired."""
    aspect = posterior.has_data.sum() / posterior.counts.max()
    return signal_to_noise(posterior) < _FADING_BELOW * jnp.sqrt(aspect)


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
        (is_kept[:, None] & is_kept[None])[None], w.cov, diagonal_matrices(which[None] * variance)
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
