"""The search finds the optimum in memory, streamed and by minibatches."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.optimum import drawn, shortfall
from gaussjax import vbpca
from gaussjax.sklearn import VBPCA, VBPCAImputer
from gaussjax.vbpca import _narrowing
from tests.vbpca.tables import low_rank, mask, rmse

both_noises = pytest.mark.parametrize("noise", ["isotropic", "diagonal"])


def unequal(seed, noise="isotropic"):
    return drawn(400, 20, np.array([300.0, 1, 1]), 0.2, noise, seed)


def decaying(seed):
    strengths = 0.6 ** np.arange(12)
    return drawn(215, 100, 1.5 * strengths / strengths[-1], 0.1, "isotropic", seed)


@both_noises
@pytest.mark.parametrize(("n", "d", "rank"), [(400, 20, 3), (60, 200, 4)], ids=["tall", "wide"])
def test_the_default_fit_does_as_well_as_one_from_the_truth(n, d, rank, noise):
    for spread, missing, seed in itertools.product([1, 300, 1e4], [0.2, 0.6], [0, 1]):
        strengths = np.geomspace(spread, 1, rank) if seed else np.r_[spread, np.ones(rank - 1)]
        lost, ratio, fit = shortfall(drawn(n, d, strengths, missing, noise, seed), 8, noise)
        assert (lost < 1e-3, ratio < 1.1, fit.converged, fit.model.rank) == (True, True, True, rank)


def test_a_decaying_spectrum_is_imputed_to_its_noise():
    for x, observed, *_ in map(decaying, range(3)):
        imputer = VBPCAImputer()
        assert rmse(imputer.fit_transform(np.where(observed, x, np.nan)), x, observed) < 1.2 * 0.3
        assert imputer.n_components_ == 12


@both_noises
def test_one_huge_row_hides_nothing_in_the_others(noise):
    for seed in range(3):
        x = low_rank(400, 20, 3, noise=0.3, seed=seed)
        x[7] *= 1e4
        observed = mask(x, seed=seed)
        filled = vbpca.impute(vbpca.fit(x, 8, observed=observed, noise=noise).model, x, observed)
        observed[7] = True
        assert rmse(filled.mean, x, observed) < 1.4 * 0.3


@both_noises
@pytest.mark.parametrize("hidden", [0, 0.2])
def test_dead_components_come_back(noise, hidden):
    for seed in range(3):
        narrow, x = low_rank(400, 20, 1, seed=seed), low_rank(400, 20, 4, seed=seed + 9)
        options = {"observed": mask(x, hidden) if hidden else None, "noise": noise}
        start = vbpca.fit(narrow, 8, **options).model
        resumed = vbpca.fit(x, 8, start=start, **options)
        assert (start.rank, resumed.model.rank) == (1, 4)
        assert resumed.elbo > vbpca.fit(x, 8, prior=start.prior, **options).elbo - 1e-4 * x.size


def test_a_stream_finds_weak_components():
    for x, observed, *_ in map(unequal, range(3)):
        pairs = list(zip(np.split(x, 4), np.split(observed, 4), strict=True))
        streamed = vbpca.fit_stream(pairs.__iter__, 8)
        assert streamed.model.rank == 3
        assert_allclose(streamed.elbo, vbpca.fit(x, 8, observed=observed).elbo, rtol=1e-4)


@pytest.mark.parametrize(
    ("table", "rank", "noise"),
    [(unequal, 3, "isotropic"), (unequal, 3, "diagonal"), (decaying, 12, "isotropic")],
)
def test_minibatches_find_weak_components(table, rank, noise):
    for seed in range(2):
        (x, observed, *_), rng = table(seed), np.random.default_rng(seed)
        holes = np.where(observed, x, np.nan)
        imputer = VBPCAImputer(rank + 5, noise=noise, total_samples=len(x))
        for _ in range(120):
            imputer.partial_fit(holes[rng.choice(len(x), 100, replace=False)])
        assert imputer.n_components_ == rank
        assert rmse(imputer.transform(holes), x, observed) < 1.25 * 0.3


def test_plain_steps_and_the_search_both_find_what_lies_past_a_gap():
    for seed in range(3):
        x = np.random.default_rng(seed).normal(size=(2000, 10)) * np.r_[10, 1.5, 1.4, [1] * 7]
        model = vbpca.init(x, 3)
        for _ in range(20):
            model = vbpca.step(model, x)
        assert model.rank == vbpca.fit(x, 3).model.rank == 3


def test_minibatches_need_the_number_of_rows_and_then_find_the_rank():
    x = low_rank(1000, 30, 3)
    with pytest.raises(ValueError, match="needs total_samples"):
        VBPCA().partial_fit(x)
    pca = VBPCA(total_samples=1000)
    for batch in 30 * np.split(x, 10):
        pca.partial_fit(batch)
    assert pca.n_components_ == 3


def test_a_wide_table_keeps_every_component_whose_latents_it_can_see():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        latents = np.linalg.qr(np.c_[np.ones(20), rng.normal(size=(20, 3))])[0][:, 1:] * 20**0.5
        x = latents @ (rng.normal(size=(3, 3000)) * [[0.3], [0.2], [0.15]])
        pca = VBPCA(8).fit(x := x + rng.normal(size=x.shape))
        assert pca.n_components_ == np.any(pca.model_.w.mean != 0, axis=0).sum() == 3
        misfit = np.linalg.lstsq(pca.transform(x), latents)[1]
        assert np.all(misfit < 0.2 * np.sum(latents**2, axis=0))


def test_leaving_retired_components_out_of_a_pass_changes_nothing(monkeypatch):
    x, observed, *_ = unequal(0)
    whole = vbpca.fit(x, 8, observed=observed)
    monkeypatch.setattr(_narrowing, "_LEAST_WORK", 0)
    narrowed = vbpca.fit(x, 8, observed=observed)
    assert len(_narrowing.components_to_visit(narrowed.model)) == 5
    assert_allclose(narrowed.elbo, whole.elbo, rtol=1e-5)
    assert_allclose(narrowed.model.w.mean, whole.model.w.mean, rtol=1e-3, atol=1e-2)


def test_far_too_many_components_are_cut_to_what_the_table_can_hold():
    for shape in (30, 5), (5, 30):
        x = low_rank(*shape, 1, noise=0.1)
        model = vbpca.fit(x, 1000, observed=mask(x, 0.1)).model
        assert (model.w.dim, model.rank) == (5, 1)
        assert vbpca.fit(x, 1000, observed=mask(x, 0.1), start=model).converged
