import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gaussjax import vbpca
from tests.vbpca.tables import bishop_example, low_rank, mask

X = bishop_example()


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1e-4, 0), (1e4, 0), (1, 1e4), (1e-12, 0)])
def test_bishops_example_has_rank_four_in_any_units(factor, offset):
    for seed in range(10):
        fit = vbpca.fit(bishop_example(seed) * factor + offset, 9)
        assert fit.converged
        assert fit.model.rank == 4
        assert 0.7 < 1 / fit.model.tau.mean / factor**2 < 1.3


def test_the_bound_never_falls_while_steps_prune():
    model = vbpca.init(X, 9)
    bounds = [vbpca.elbo(model, X)]
    for _ in range(60):
        model = vbpca.step(model, X)
        bounds.append(vbpca.elbo(model, X))
    assert np.diff(bounds).min() > -1e-3
    assert model.rank == 4


def test_the_record_of_a_fit():
    fit = vbpca.fit(X, 9)
    assert_allclose(fit.elbo, vbpca.elbo(fit.model, X), rtol=1e-6)
    assert fit.elbo_trace[0] < fit.elbo
    assert_array_equal(fit.elbo_trace[fit.n_iter - 1 :], fit.elbo)
    assert {leaf.dtype for leaf in jax.tree.leaves(fit.model)} == {np.dtype("float32")}


def test_components_come_strongest_first_with_their_largest_loading_positive():
    w = np.asarray(vbpca.fit(X, 9).model.w.mean)
    assert np.all(np.diff(np.sum(w**2, axis=0)) <= 0)
    assert_array_equal(np.abs(w).max(axis=0), w.max(axis=0))
    assert_array_equal(w[:, 4:], 0)


def test_a_change_of_units_changes_only_units():
    fit, scaled = vbpca.fit(X, 9), vbpca.fit(1024 * X, 9)
    assert_allclose(scaled.model.w.mean, 1024 * fit.model.w.mean, rtol=1e-5)
    assert_allclose(scaled.model.alpha.mean, fit.model.alpha.mean / 1024**2, rtol=1e-5)
    assert_allclose(scaled.elbo, fit.elbo - X.size * np.log(1024), rtol=1e-6)


def test_lists_and_integers_give_the_same_fit():
    whole = np.round(10 * X)
    expected = vbpca.fit(whole, 9).model.w.mean
    for x in whole.tolist(), whole.astype(int), jax.numpy.asarray(whole):
        assert_array_equal(vbpca.fit(x, 9).model.w.mean, expected)


def test_many_rows_give_the_true_rank_and_the_maximum_likelihood_subspace():
    x = bishop_example(n=50_000)
    model = vbpca.fit(x, 9).model
    values = np.linalg.eigvalsh(np.cov(x.T))[::-1]
    assert model.rank == 4
    assert_allclose(1 / model.tau.mean, values[4:].mean(), rtol=1e-3)
    assert_allclose(np.sum(model.w.mean**2, axis=0)[:4], values[:4] - values[4:].mean(), rtol=2e-3)


def test_the_loop_for_complete_data_sees_no_row():
    program = jax.make_jaxpr(lambda x: vbpca.fit(x, 9).elbo)(np.zeros((777, 10), "float32"))
    (fitting,) = [eqn for eqn in program.eqns if eqn.params.get("name") == "_solved_in_place"]
    (loop,) = [eqn for eqn in fitting.params["jaxpr"].eqns if eqn.primitive.name == "while"]
    assert "[777" not in str(loop.params["body_jaxpr"])


def test_a_compiled_fit_is_the_plain_one():
    x = low_rank(300, 12, 3)
    options = {"observed": mask(x), "noise": "diagonal", "weights": np.arange(300) % 3}
    plain, compiled = vbpca.fit(x, 6, **options), jax.jit(lambda: vbpca.fit(x, 6, **options))()
    assert compiled.converged
    assert_allclose(compiled.elbo, plain.elbo, rtol=1e-5)
    assert_allclose(compiled.model.w.mean, plain.model.w.mean, atol=0.01)


@pytest.mark.parametrize("hidden", [0, 0.2])
def test_a_weight_counts_a_row_that_many_times_and_zero_hides_it(hidden):
    weights, observed = np.arange(100) % 3, mask(X, hidden) if hidden else None
    x = np.where(weights[:, None] > 0, X, np.nan)
    found = vbpca.fit(x, 9, observed=observed, weights=weights)
    repeated = jax.tree.map(lambda rows: np.repeat(rows, weights, axis=0), (X, observed))
    expected = vbpca.fit(repeated[0], 9, observed=repeated[1])
    assert_allclose(found.elbo, expected.elbo, rtol=1e-5)
    assert_allclose(found.model.w.mean, expected.model.w.mean, atol=0.01)
    assert_allclose(vbpca.elbo(found.model, x, observed, weights=weights), found.elbo, rtol=1e-5)


@pytest.mark.parametrize("hidden", [0, 0.2])
def test_other_numbers_of_rows_compile_nothing(hidden, caplog):
    def use(n):
        x = low_rank(n, 12, 3)
        observed = mask(x, hidden) if hidden else None
        model = vbpca.fit(x, 6, observed=observed).model
        return vbpca.transform(model, x, observed), vbpca.impute(model, x, mask(x)), model.rank

    use(263), use(2000)
    with jax.log_compiles():
        assert [use(n)[2] for n in (50, 256, 257, 1100, 2100, 9000)] == [3] * 6
    assert "Compiling" not in caplog.text


def test_rows_with_holes_on_the_fused_kernels():
    x = low_rank(4000, 12, 3)
    observed = mask(x, 0.3)
    model = vbpca.fit(np.where(observed, x, np.nan), 6, observed=observed).model
    assert model.rank == 3
    assert_allclose(1 / model.tau.mean, 0.25, rtol=0.03)


def test_the_mean_is_learned_when_holes_bias_the_observed_one():
    x = low_rank(4000, 12, 3, noise=0.1)
    observed = np.ones(x.shape, bool)
    observed[:, 0] = x[:, 0] < np.median(x[:, 0])
    found = vbpca.fit(x, 6, observed=observed).model.mu.mean[0]
    assert abs(x[observed[:, 0], 0].mean() - x[:, 0].mean()) > 0.5
    assert abs(found - x[:, 0].mean()) < 0.03


def test_a_wide_table_forms_no_square_matrix():
    x = low_rank(20, 3001, 3)
    for observed in None, mask(x):
        program = jax.make_jaxpr(lambda x: vbpca.fit(x, 5, observed=observed))(x)  # noqa: B023
        assert not any(f"{size},{size}" in str(program) for size in (3001, 3002))
    assert vbpca.fit(x, 5).model.rank == 3


def test_jit_and_vmap_fit_many_tables_and_a_bad_one_spoils_no_other():
    tables = np.stack([bishop_example(seed) for seed in range(3)])
    tables[1, 0, 0] = np.nan
    fits = jax.jit(jax.vmap(lambda x: vbpca.fit(x, 9)))(tables)
    assert_array_equal(fits.converged, [True, False, True])
    assert np.isnan(fits.elbo[1])
    assert_array_equal(fits.model.rank[::2], 4)
    assert_allclose(fits.model.w.mean[2], vbpca.fit(tables[2], 9).model.w.mean, atol=2e-3)


def test_every_product_asks_for_the_highest_precision():
    observed = mask(X)

    def loss(x):
        model = vbpca.fit(x, 3, observed=observed).model
        model = vbpca.stochastic_step(model, x, observed, n_total=200, step_size=0.5)
        draws = vbpca.sample_imputations(jax.random.key(0), model, x, observed, 1)
        return vbpca.impute(model, x, observed).variance.sum() + draws.sum() + vbpca.fit(x, 3).elbo

    text = jax.jit(jax.value_and_grad(loss)).trace(X).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST, HIGHEST" in line for line in products)
