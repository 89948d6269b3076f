import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gaussjax import vbpca
from tests.vbpca import oracle
from tests.vbpca.tables import low_rank, mask

pytestmark = pytest.mark.usefixtures("x64")
X = low_rank(30, 6, 2)
KINDS = [(None, "isotropic"), (None, "diagonal"), (mask(X), "isotropic"), (mask(X), "diagonal")]
every_kind = pytest.mark.parametrize(
    ("observed", "noise"), KINDS, ids=["complete", "complete-diagonal", "holes", "holes-diagonal"]
)


def start(observed, noise):
    return vbpca.init(X, 4, observed=observed, noise=noise, prior=vbpca.Prior.bishop())


def as_mask(observed):
    return np.ones(X.shape, bool) if observed is None else observed


def assert_same_parameters(model, expected):
    for name, value in vars(oracle.parameters(model)).items():
        assert_allclose(value, getattr(expected, name), rtol=1e-8, atol=1e-11, err_msg=name)


@every_kind
def test_plain_sweeps_and_the_bound_are_the_papers(observed, noise):
    model = start(observed, noise)
    expected = oracle.parameters(model)
    x = np.where(as_mask(observed), X, np.nan)
    for _ in range(5):
        model = vbpca.step(model, x, observed, rotate=False)
        expected = oracle.sweep(expected, X, as_mask(observed))
        assert_same_parameters(model, expected)
        bound = oracle.elbo(expected, X, as_mask(observed))
        assert_allclose(vbpca.elbo(model, x, observed), bound, rtol=1e-10)


@pytest.mark.parametrize(("observed", "noise"), KINDS[::3], ids=["complete", "holes-diagonal"])
def test_rotation_never_lowers_the_bound_and_gets_further(observed, noise):
    model = plain = start(observed, noise)
    bounds = [vbpca.elbo(model, X, observed)]
    for _ in range(30):
        model, plain = vbpca.step(model, X, observed), vbpca.step(plain, X, observed, rotate=False)
        bounds.append(vbpca.elbo(model, X, observed))
    assert np.diff(bounds).min() > 0
    assert bounds[-1] > vbpca.elbo(plain, X, observed)


def test_a_fit_is_a_fixed_point_of_the_papers_sweep():
    observed = mask(X)
    fit = vbpca.fit(X, 4, observed=observed, prior=vbpca.Prior.bishop(), tol=1e-15)
    found = oracle.parameters(fit.model)
    assert_allclose(fit.elbo, oracle.elbo(found, X, observed), rtol=1e-10)
    for name, value in vars(oracle.sweep(found, X, observed)).items():
        assert_allclose(value, getattr(found, name), rtol=1e-5, atol=1e-6, err_msg=name)


def test_chunks_add_up_to_the_whole():
    x = low_rank(601, 6, 2)
    observed, model = mask(x), start(mask(X), "diagonal")
    before = oracle.parameters(model)

    def work(x):
        return vbpca.step(model, x, observed, rotate=False), vbpca.transform(model, x, observed)

    for after, found in work(x), jax.jit(work)(x):
        assert_same_parameters(after, oracle.sweep(before, x, observed))
        assert_allclose(found.mean, oracle.latents(before, x, observed)[0], atol=1e-10)


@every_kind
def test_a_rows_bound_is_what_it_adds_to_the_whole(observed, noise):
    model, seen = vbpca.step(start(observed, noise), X, observed), as_mask(observed)
    p = oracle.parameters(model)
    without = [oracle.elbo(p, np.delete(X, n, 0), np.delete(seen, n, 0)) for n in range(4)]
    assert_allclose(
        vbpca.row_bounds(model, X, observed)[:4], oracle.elbo(p, X, seen) - np.array(without)
    )
    rescaled = vbpca.fit(10 * X, 4, observed=observed, noise=noise).model
    whole, rest = (
        vbpca.elbo(rescaled, 10 * X, observed, weights=np.arange(30) >= n) for n in (0, 1)
    )
    assert_allclose(vbpca.row_bounds(rescaled, 10 * X, observed)[0], whole - rest)


def test_a_partial_step_blends_natural_parameters():
    observed = mask(X)
    model = vbpca.step(start(observed, "diagonal"), X, observed, rotate=False)
    old = oracle.parameters(model)
    whole = oracle.sweep(old, np.tile(X, (3, 1)), np.tile(observed, (3, 1)))

    def stepped(size):
        return vbpca.stochastic_step(model, X, observed, n_total=90, step_size=size, rotate=False)

    assert_same_parameters(stepped(1.0), whole)
    assert_same_parameters(stepped(0.0), old)
    part = oracle.parameters(stepped(0.25))
    for natural in (
        lambda p: np.linalg.inv(p.w_cov),
        lambda p: 1 / p.mu_var,
        lambda p: p.mu / p.mu_var,
        lambda p: p.tau_a,
    ):
        assert_allclose(natural(part), 0.75 * natural(old) + 0.25 * natural(whole), atol=1e-8)


def test_a_whole_stochastic_step_is_a_sweep():
    observed = mask(X)
    model = start(observed, "diagonal")
    stepped = vbpca.stochastic_step(model, X, observed, n_total=len(X), step_size=1.0)
    assert_same_parameters(stepped, oracle.parameters(vbpca.step(model, X, observed)))
