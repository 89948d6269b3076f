"""Held-out error on scikit-learn's bundled tables, by default settings."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from gaussjax import vbpca
from gaussjax.sklearn import VBPCAImputer
from tests.vbpca.tables import low_rank, mask, rmse

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def errors(x, fill):
    """For each of five masks, in column deviations."""
    masks = [mask(x, seed=seed) for seed in range(5)]
    return np.array([rmse(fill(np.where(m, x, np.nan)), x, m, x.std(axis=0)) for m in masks])


@pytest.mark.parametrize("name", ["wine", "breast_cancer", "diabetes"])
def test_error_and_coverage_with_a_noise_per_feature(name):
    x, coverage = getattr(datasets, f"load_{name}")().data, []

    def fill(holes):
        filled, deviation = VBPCAImputer().fit(holes).impute(holes)
        coverage.append(np.mean((np.abs(filled - x) <= 1.96 * deviation)[np.isnan(holes)]))
        return filled

    assert (
        errors(x, fill).mean() <= errors(x, IterativeImputer(random_state=0).fit_transform).mean()
    )
    assert 0.93 <= np.mean(coverage) <= 0.97


def test_one_noise_keeps_the_weak_components_of_unscaled_wine():
    x = datasets.load_wine().data
    peer = errors(x, IterativeImputer(random_state=0).fit_transform)
    assert errors(x, VBPCAImputer(noise="isotropic").fit_transform).mean() < 1.03 * peer.mean()


def test_refining_helps_with_smooth_noise_and_does_no_harm_with_white():
    for seed in range(3):
        rng, observed = np.random.default_rng(seed), mask(np.zeros((100, 40)), seed=seed)
        white = low_rank(100, 40, 3, seed=seed)
        smooth = white + 0.3 * rng.normal(size=(100, 42)) @ sum(
            np.eye(42, 40, -k) for k in range(3)
        )
        for x, low, high in (white, 0.99, 1.01), (smooth, 0.8, 0.99):
            model = vbpca.fit(x, 20, observed=observed, noise="diagonal").model
            models = model, vbpca.refine(model, x, observed)
            before, after = (rmse(vbpca.impute(m, x, observed).mean, x, observed) for m in models)
            assert low <= after / before <= high


@pytest.mark.exhaustive
def test_one_noise_on_digits_agrees_with_other_implementations():
    """vbpca-py 0.5.0 and BayesPy 0.6.6 find noise 1.135 and 1.136, and errors 2.763 and 2.764."""
    x = datasets.load_digits().data
    imputer = VBPCAImputer(30, noise="isotropic")
    filled = imputer.fit_transform(np.where(mask(x), x, np.nan))
    assert imputer.noise_variance_ == pytest.approx(1.135, abs=0.005)
    assert rmse(filled, x, mask(x)) == pytest.approx(2.764, abs=0.005)


def test_the_imputer_refines_a_complete_table_as_the_function_does():
    for seed in range(4):
        x = low_rank(500, 12, 3, seed=seed)
        expected = vbpca.refine(vbpca.fit(x, 11, noise="diagonal").model, x)
        found = VBPCAImputer().fit(x).model_
        np.testing.assert_allclose(found.tau.mean, expected.tau.mean, rtol=0.01)
        np.testing.assert_allclose(found.w.mean, expected.w.mean, atol=0.01)
