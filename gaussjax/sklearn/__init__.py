"""scikit-learn estimators for variational Bayesian PCA, in which NaN means missing."""

from gaussjax.sklearn._base import ComponentLimitWarning
from gaussjax.sklearn._decomposition import VBPCA
from gaussjax.sklearn._imputer import VBPCAImputer

__all__ = ["VBPCA", "ComponentLimitWarning", "VBPCAImputer"]
