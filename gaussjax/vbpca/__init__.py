"""Variational Bayesian PCA (Bishop, 1999), with missing values, as pure functions."""

from gaussjax.vbpca.fitting import fit, fit_stream
from gaussjax.vbpca.model import Fit, Model, Prior
from gaussjax.vbpca.prediction import impute, predictive, sample_imputations, transform
from gaussjax.vbpca.refining import refine
from gaussjax.vbpca.steps import elbo, init, row_bounds, step, stochastic_step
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
    "refine",
    "row_bounds",
    "sample_imputations",
    "save",
    "step",
    "stochastic_step",
    "transform",
]
