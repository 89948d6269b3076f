"""The covariance forms of a Gaussian, one to a file, behind the interface in `base`."""

from gaussjax.forms.base import AnyGaussian
from gaussjax.forms.cholesky import CholeskyGaussian
from gaussjax.forms.covariance import Gaussian
from gaussjax.forms.diagonal import DiagonalGaussian
from gaussjax.forms.low_rank import LowRankGaussian
from gaussjax.forms.precision import PrecisionGaussian

__all__ = [
    "AnyGaussian",
    "CholeskyGaussian",
    "DiagonalGaussian",
    "Gaussian",
    "LowRankGaussian",
    "PrecisionGaussian",
]
