"""Held-out error on scikit-learn's bundled tables, by default settings."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from gaussjax.sklearn import VBPCAImputer
from tests.vbpca.tables import mask, rmse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_error_and_coverage_with_a_noise_per_feature(name):
    x = getattr(datasets, f"load_{name}")().data
    observed = mask(x)
    holes = np.where(observed, x, np.nan)
    filled, deviation = VBPCAImputer().fit(holes).impute(holes)
    peer = IterativeImputer(random_state=0).fit_transform(holes)
    assert rmse(filled, x, observed, x.std(axis=0)) <= rmse(peer, x, observed, x.std(axis=0))
    assert 0.93 <= np.mean((np.abs(filled - x) <= 1.96 * deviation)[~observed]) <= 0.97


def test_one_noise_keeps_the_weak_components_of_unscaled_wine():
    x = datasets.load_wine().data
    filled = VBPCAImputer(noise="isotropic").fit_transform(np.where(mask(x), x, np.nan))
    assert rmse(filled, x, mask(x), x.std(axis=0)) < 0.8


@pytest.mark.exhaustive
def test_one_noise_on_digits_agrees_with_other_implementations():
    """vbpca-py 0.5.0 and BayesPy 0.6.6 find noise 1.135 and 1.136, and errors 2.763 and 2.764."""
    x = datasets.load_digits().data
    imputer = VBPCAImputer(30, noise="isotropic")
    filled = imputer.fit_transform(np.where(mask(x), x, np.nan))
    assert imputer.noise_variance_ == pytest.approx(1.135, abs=0.005)
    assert rmse(filled, x, mask(x)) == pytest.approx(2.764, abs=0.005)
