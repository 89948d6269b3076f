"""Seeded property tests of the identities that tie the operations together."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gaussjax as gj
from tests import oracle
from tests.helpers import FORMS, assert_close, covariances, in_form, random_gaussian

D = 5
rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
orders = st.permutations(range(D)).map(np.array)
every_form = pytest.mark.parametrize("form", FORMS)

# Indices are traced, so that one compilation serves every example.
condition = jax.jit(
    lambda g, indices, values: gj.condition(g, indices, values, return_log_prob=True)
)
marginal = jax.jit(gj.marginal)


@given(rngs, orders)
def test_covariance_and_precision_routes_agree(rng, order):
    mean, cov, values = rng.standard_normal(D), covariances(rng, (), D), rng.standard_normal(2)
    g, h = in_form("covariance", mean, cov), in_form("precision", mean, cov)
    assert_close(condition(h, order[:2], values), condition(g, order[:2], values))
    assert_close(marginal(h, order[:3]), marginal(g, order[:3]))


@every_form
@given(rngs, orders)
def test_the_chain_rule(form, rng, order):
    g, x = random_gaussian(rng, form, (), D), rng.standard_normal(D)
    posterior, evidence = condition(g, order[:2], x[order[:2]])
    assert_close(gj.log_prob(posterior, x[np.sort(order[2:])]) + evidence, gj.log_prob(g, x))


@every_form
@given(rngs, orders)
def test_two_steps_equal_one(form, rng, order):
    g, values = random_gaussian(rng, form, (), D), rng.standard_normal(2)
    halfway, first = condition(g, order[:1], values[:1])
    posterior, second = condition(halfway, order[1:2] - (order[1] > order[0]), values[1:])
    assert_close((posterior, first + second), condition(g, order[:2], values))


@every_form
@given(rngs, orders)
def test_a_mask_equals_the_same_indices(form, rng, order):
    g, x = random_gaussian(rng, form, (), D), rng.standard_normal(D)
    observed = np.isin(np.arange(D), order[:2])
    masked, evidence = gj.condition_masked(g, x, observed, return_log_prob=True)
    rest = oracle.seen(oracle.dense(masked), ~observed)
    assert_close((rest, evidence), condition(g, order[:2], x[order[:2]]))
    assert (masked.mean[observed] == x[observed].astype("float32")).all()
    assert (masked.cov[observed] == 0).all()


@given(rngs, orders)
def test_the_block_inverse_equals_the_inverse(rng, order):
    a, chosen, rest = covariances(rng, (), D), order[:2], np.sort(order[2:])
    blocks = [
        np.linalg.inv(a)[np.ix_(*p)] for p in ((rest, rest), (rest, chosen), (chosen, chosen))
    ]
    assert_close(jax.jit(gj.linalg.block_inverse)(a, chosen), blocks)
    assert_close(jax.jit(gj.linalg.schur_complement)(a, chosen), np.linalg.inv(blocks[0]))


@every_form
@given(rngs)
def test_moments_match_sampling(form, rng):
    g, (a, b) = random_gaussian(rng, form, (), 3), rng.standard_normal((2, 3, 3))
    x = np.asarray(gj.sample(jax.random.key(rng.integers(1000)), g, (20_000,)), float)
    quadratic_a, quadratic_b = (np.einsum("ni,ij,nj->n", x, m, x) for m in (a, b))
    for exact, terms in [
        (gj.second_moment(g), x[:, :, None] * x[:, None]),
        (gj.expected_quadratic(g, a), quadratic_a),
        (gj.expected_quartic(g, a, b), quadratic_a * quadratic_b),
        (-gj.entropy(g), np.asarray(gj.log_prob(g, x), float)),
    ]:
        assert np.all(np.abs(terms.mean(0) - exact) < 5 * terms.std(0) / np.sqrt(len(x)))


def in_units(g, units):
    rows = units[:, None]
    factors = {
        "mean": units,
        "cov": rows * units,
        "scale_tril": rows,
        "precision": 1 / (rows * units),
        "factor": rows,
        "diag": units**2,
        "variance": units**2,
    }
    return type(g)(**{name: np.asarray(leaf) * factors[name] for name, leaf in vars(g).items()})


@every_form
@given(rngs, orders)
def test_a_change_of_units_changes_nothing(form, rng, order):
    g, values = random_gaussian(rng, form, (), D), rng.standard_normal(2)
    units, chosen, rest = 10 ** rng.uniform(-6, 6, D), order[:2], np.sort(order[2:])
    posterior, evidence = condition(in_units(g, units), chosen, values * units[chosen])
    restored = in_units(posterior, 1 / units[rest]), evidence + np.log(units[chosen]).sum()
    assert_close(restored, condition(g, chosen, values))
    key = jax.random.key(0)
    assert_close(gj.sample(key, in_units(g, units)) / units, gj.sample(key, g))
