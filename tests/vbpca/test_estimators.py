import pickle

import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from gaussjax import vbpca
from gaussjax.sklearn import VBPCA, ComponentLimitWarning, VBPCAImputer
from gaussjax.vbpca._blocks import Blocks
from tests.vbpca.tables import line, low_rank, mask, rmse

X = low_rank(60, 4, 1)
OBSERVED = mask(X)
HOLES = np.where(OBSERVED, X, np.nan)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [VBPCA(), VBPCAImputer(total_samples=1000)], ids=repr)
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_attributes_transforms_and_scores_agree_with_each_other():
    x = HOLES * [1, 100, 1, 0.1] + 50
    pca = VBPCA(noise="diagonal").fit(x)
    assert pca.components_.shape == (pca.n_components_, 4) == (1, 4)
    assert_array_equal(pca.transform(x), VBPCA(noise="diagonal").fit_transform(x))
    assert_array_equal(pca.transform(x), pickle.loads(pickle.dumps(pca)).transform(x))
    filled = VBPCAImputer().fit_transform(x)
    assert_allclose(
        pca.inverse_transform(pca.transform(x))[~OBSERVED], filled[~OBSERVED], atol=1e-3
    )

    cov = np.asarray(vbpca.predictive(pca.model_).cov) * np.outer(pca.scale_, pca.scale_)
    assert_allclose(
        cov, pca.components_.T @ pca.components_ + np.diag(pca.noise_variance_), rtol=0.05
    )
    expected = [
        stats.multivariate_normal(pca.mean_[seen], cov[np.ix_(seen, seen)]).logpdf(row[seen])
        for row, seen in zip(x[:10], OBSERVED[:10], strict=True)
    ]
    assert_allclose(pca.score_samples(x)[:10], expected, rtol=1e-4)
    assert pca.score(x) == pca.score_samples(x).mean()


def test_explained_variance_is_a_share_of_the_total():
    x = np.random.default_rng(0).normal(size=(200, 6)) * [3, 2, 1, 1, 1, 1]
    with pytest.warns(ComponentLimitWarning, match="all 2 components"):
        pca = VBPCA(2).fit(x)
    values = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    expected = (values[:2] - values[2:].mean()) / values.sum()
    assert_allclose(pca.explained_variance_ratio_, expected, rtol=0.05)
    assert pca.explained_variance_ratio_.sum() < 1


def test_dataframes_of_any_dtype_keep_their_names_and_are_left_alone():
    whole = np.where(OBSERVED, np.round(100 * X), np.nan)
    frame = pd.DataFrame(whole, index=range(100, 160), columns=list("abcd"))
    expected = VBPCAImputer().fit_transform(whole)
    for table in frame, frame.astype("Float64"), frame.astype("Int64"):
        before, imputer = table.copy(), VBPCAImputer().set_output(transform="pandas")
        filled, (mean, deviation) = imputer.fit_transform(table), imputer.impute(table)
        pd.testing.assert_frame_equal(table, before)
        pd.testing.assert_frame_equal(filled, pd.DataFrame(expected, frame.index, frame.columns))
        pd.testing.assert_frame_equal(mean, filled)
        pd.testing.assert_frame_equal(deviation > 0, frame.isna())
    assert list(VBPCA().set_output(transform="pandas").fit_transform(frame)) == ["vbpca0"]


@pytest.mark.parametrize(("factor", "offset"), [(1, 1.7e9), (1e-30, 0), (1e30, 0)])
def test_float64_loses_nothing_while_jax_is_in_float32(factor, offset):
    offsets = np.array([0, offset, 0, 0])
    x = HOLES * factor + offsets
    (filled, deviation), plain = VBPCAImputer().fit(x).impute(x), VBPCAImputer().fit(HOLES)
    assert_array_equal(filled[OBSERVED], x[OBSERVED])
    assert_allclose((filled - offsets) / factor, plain.transform(HOLES), atol=1e-3)
    assert_allclose(deviation / factor, plain.impute(HOLES)[1], atol=1e-3)
    assert_allclose(VBPCA().fit_transform(x), VBPCA().fit_transform(HOLES), atol=1e-3)


def test_the_model_is_in_the_datas_units_wherever_jax_can_hold_it(tmp_path):
    x = HOLES * [1, 800, 1, 0.1] + [0, 4200, 50, 0]
    imputer = VBPCAImputer().fit(x)
    vbpca.save(tmp_path / "model", imputer.model_)
    for model in imputer.model_, vbpca.load(tmp_path / "model"):
        assert_allclose(vbpca.impute(model, x, OBSERVED).mean, imputer.transform(x), rtol=1e-4)
    x = HOLES + np.array([0, 1.7e9, 0, 0])
    imputer = VBPCAImputer().fit(x)
    filled = vbpca.impute(imputer.model_, (x - imputer.center_) / imputer.scale_, OBSERVED).mean
    assert_allclose(
        np.array(filled) * imputer.scale_, imputer.transform(x) - imputer.center_, atol=1e-4
    )


def test_a_columns_unit_changes_no_order_sign_or_share():
    for seed, column in (0, 0), (1, 5), (2, 11):
        x, units = low_rank(300, 12, 3, seed=seed), np.where(np.arange(12) == column, 100, 1)
        plain, scaled = (VBPCA(6, noise="diagonal").fit(table) for table in (x, x * units))
        assert_allclose(scaled.components_ / units, plain.components_, atol=1e-3)
        assert_allclose(
            scaled.explained_variance_ratio_, plain.explained_variance_ratio_, rtol=1e-3
        )
        assert_allclose(scaled.transform(x * units), plain.transform(x), atol=1e-3)


def test_a_pickle_of_the_first_release_keeps_its_order_and_signs():
    x = low_rank(300, 12, 3)
    state, found = (pca := VBPCA(6).fit(x)).__getstate__().copy(), VBPCA.__new__(VBPCA)
    found.__setstate__(state | {"_arrangement": np.eye(6)[:, [1, 2, 0]] * [1, -1, 1]})
    assert_allclose(found.transform(x), pca.transform(x)[:, [1, 2, 0]] * [1, -1, 1], atol=1e-4)


@pytest.mark.parametrize("at_first", [np.nan, 0])
def test_a_column_may_be_empty_or_constant_in_the_first_minibatch(at_first):
    for seed in range(3):
        x, imputer = low_rank(300, 12, 3, seed=seed), VBPCAImputer(total_samples=300)
        holes = np.where(observed := mask(x, seed=seed), x, np.nan)
        imputer.partial_fit(np.where(np.arange(12) == 3, at_first, holes[:100]))
        for batch in 20 * np.split(holes, 3):
            imputer.partial_fit(batch)
        error = rmse(VBPCAImputer().fit_transform(holes), x, observed)
        assert rmse(imputer.transform(holes), x, observed) < 1.05 * error


@pytest.mark.parametrize("factor", [1e-200, 1e200])
def test_what_float64_cannot_square_is_refused(factor):
    with pytest.raises(ValueError, match="too far from 1 for float64"):
        VBPCA().fit(HOLES * factor)


def test_float32_stays_float32():
    pca = VBPCA().fit(x := HOLES.astype("float32"))
    assert pca.components_.dtype == pca.inverse_transform(pca.transform(x)).dtype == np.float32


@pytest.mark.parametrize(
    "column",
    [
        ["a", "b"] * 30,
        pd.Categorical(["a", "b"] * 30),
        pd.to_datetime(["2020-01-01", None] * 30),
        pd.to_datetime(["2020-01-01", None] * 30, utc=True),
        pd.to_timedelta([1, None] * 30),
        np.array([1.0, pd.NaT] * 30, object),
    ],
    ids=["text", "categories", "dates", "zoned", "durations", "NaT"],
)
def test_a_column_that_is_no_number_is_named(column):
    frame = pd.DataFrame(X, columns=list("abcd")).assign(odd=column)
    for table in frame, frame[["odd"]]:
        with pytest.raises(ValueError, match="column 'odd'"):
            VBPCAImputer().fit(table)
        with pytest.raises(TypeError, match="column 'odd'"):
            vbpca.fit(table, 2)
    with pytest.raises(ValueError, match=r"column 0 .* dates"):
        VBPCA().fit(np.full((5, 2), "NaT", "datetime64[ns]"))


def test_posterior_draws_are_seeded_and_spread_as_the_error_bars_say():
    imputer = VBPCAImputer(sample_posterior=True, random_state=0).fit(HOLES)
    draws = np.array([imputer.transform(HOLES) for _ in range(300)])
    mean, deviation = imputer.impute(HOLES)
    assert_array_equal(draws[0], imputer.fit_transform(HOLES))
    assert np.all(draws[:, OBSERVED] == X[OBSERVED])
    assert_allclose(np.std((draws - mean)[:, ~OBSERVED] / deviation[~OBSERVED]), 1, atol=0.06)


def test_pipelines_and_grid_search():
    steps = VBPCAImputer(), VBPCA(), LinearRegression()
    grid = {"vbpca__noise": ["isotropic", "diagonal"]}
    x, y = np.tile(HOLES, (2, 1)), np.tile(X[:, 0], 2)
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2, refit=False).fit(x, y)
    latents = VBPCA().fit_transform(VBPCAImputer().fit_transform(HOLES))
    expected = np.corrcoef(latents[:, 0], X[:, 0])[0, 1] ** 2
    assert_allclose(search.cv_results_["mean_test_score"][0], expected)


def test_warnings_errors_and_progress(capsys):
    with pytest.warns(ConvergenceWarning, match="2 sweeps"):
        VBPCAImputer(max_iter=2, verbose=True).fit(HOLES)
    assert "2 sweeps" in capsys.readouterr().err
    frame = pd.DataFrame(HOLES, columns=list("abcd")).assign(c=np.nan)
    with pytest.warns(UserWarning, match="column 'c'"):
        filled = VBPCAImputer().fit_transform(frame)
    assert_array_equal(np.isnan(filled).any(axis=0), [False, False, True, False])
    frame = pd.DataFrame(line(), columns=list("abcd"))
    frame.loc[7, "b"] = np.inf
    with pytest.raises(ValueError, match="row 7, column 'b'"):
        VBPCA().fit(frame)


def test_a_mapped_file_is_streamed(tmp_path, monkeypatch):
    expected = VBPCAImputer().fit_transform(HOLES)
    np.save(tmp_path / "table.npy", HOLES)
    monkeypatch.delattr(Blocks, "held")
    found = VBPCAImputer().fit_transform(np.load(tmp_path / "table.npy", mmap_mode="r"))
    assert_allclose(found, expected, atol=5e-3)


@pytest.mark.parametrize("step_size", [None, optax.cosine_decay_schedule(0.8, 200, 0.02)])
def test_two_passes_of_partial_fit_match_a_full_fit(step_size):
    x = low_rank(50_000, 12, 3)
    observed = mask(x)
    holes = np.where(observed, x, np.nan)

    def error(imputer):
        return rmse(imputer.transform(holes[-500:]), x[-500:], observed[-500:])

    imputer = VBPCAImputer(6, noise="isotropic", step_size=step_size, total_samples=len(x))
    for batch in 2 * np.split(holes, 100):
        imputer.partial_fit(batch)
    assert imputer.n_components_ == 3
    assert error(imputer) < 1.01 * error(VBPCAImputer(6, noise="isotropic").fit(holes))


def test_a_noise_per_feature_leaves_no_spare_component_in_a_full_fit():
    assert VBPCA(6, noise="diagonal").fit(low_rank(5000, 12, 3)).n_components_ == 3
