"""Variational Bayesian PCA (Bishop, 1999), with missing values, as pure functions."""

from gaussjax.vbpca.fitting import fit, fit_stream
from gaussjax.vbpca.model import Fit, Model, Prior
from gaussjax.vbpca.prediction import impute, predictive, sample_imputations, transform
from gaussjax.vbpca.steps import elbo, init, step, stochastic_step
from gaussjax.vbpca.storage import load, save

__all__ = [
    "Fit",
    "Model",
    "Prior",
    "elbo",
    "fit",
    "fit_stream",
    "impute",
    "init",
    "load",
    "predictive",
    "sample_imputations",
    "save",
    "step",
    "stochastic_step",
    "transform",
]
