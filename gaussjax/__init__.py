"""Differentiable Gaussian algebra on JAX, fast on large batches and right in float32."""

from gaussjax import backends, linalg
from gaussjax._errors import NotPositiveDefiniteError
from gaussjax.bayes import product, reverse, update
from gaussjax.conditioning import condition, condition_masked, conditional, marginal
from gaussjax.density import entropy, is_valid, kl, log_prob, mahalanobis_squared, sample
from gaussjax.forms import (
    AnyGaussian,
    CholeskyGaussian,
    DiagonalGaussian,
    Gaussian,
    LowRankGaussian,
    PrecisionGaussian,
)
from gaussjax.gamma import Gamma
from gaussjax.linear import affine, joint, predict
from gaussjax.linear_gaussian import LinearGaussian
from gaussjax.moments import expected_gram, expected_quadratic, expected_quartic, second_moment

# isort: split
from gaussjax import vbpca  # last, as it is written in the names above

__version__ = "0.1.0"

__all__ = [
    "AnyGaussian",
    "CholeskyGaussian",
    "DiagonalGaussian",
    "Gamma",
    "Gaussian",
    "LinearGaussian",
    "LowRankGaussian",
    "NotPositiveDefiniteError",
    "PrecisionGaussian",
    "affine",
    "backends",
    "condition",
    "condition_masked",
    "conditional",
    "entropy",
    "expected_gram",
    "expected_quadratic",
    "expected_quartic",
    "is_valid",
    "joint",
    "kl",
    "linalg",
    "log_prob",
    "mahalanobis_squared",
    "marginal",
    "predict",
    "product",
    "reverse",
    "sample",
    "second_moment",
    "update",
    "vbpca",
]
