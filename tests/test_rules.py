"""Five rules of every operation, on seeded batches of Gaussians that hurt, against mpmath.

GAUSSJAX_EXAMPLES sets how many examples each test draws.
"""

import os

import jax
import mpmath
import numpy as np
import pytest

import gaussjax as gj
from tests.helpers import DENSE_FORMS, FORMS, covariances, exhaustive, kernel, random_gaussian

EXAMPLES, D, GIVEN = int(os.environ.get("GAUSSJAX_EXAMPLES", "48")), 6, [4, 1]
KEY = jax.random.key(0)
both_precisions = pytest.mark.parametrize("dtype", ["float32", exhaustive("float64")])
every_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture(autouse=True)
def _exact(x64):
    with mpmath.workdps(60):
        yield


def hard_root(rng, is_singular):
    """Of a covariance with unit variances: of low rank, a kernel, nearly tied, or ordinary."""
    match rng.integers(4) if is_singular else rng.integers(2, 4):
        case 0:
            root = rng.standard_normal((D, D)) * (np.arange(D) < rng.integers(1, D))
        case 1:
            values, vectors = np.linalg.eigh(kernel(D, 10 ** rng.uniform(-0.7, 1)))
            root = vectors * np.sqrt(np.maximum(values, 0))
        case 2:
            root = np.eye(D) + 10 ** rng.uniform(-4, -1) * rng.standard_normal((D, D))
        case _:
            root = np.linalg.cholesky(covariances(rng, (), D))
    return root / np.linalg.norm(root, axis=1, keepdims=True)


def hard_gaussians(rng, form, dtype, units, is_singular=True):
    """A precision takes a singular matrix as its own; a low-rank form gets a tiny diagonal."""
    root = np.stack([hard_root(rng, is_singular) for _ in units])
    rows, small = units[..., None], rng.choice([0, 1e-10, 1e-4, 1], units.shape)
    small = units**2 * (small if is_singular else small + 0.5)
    kind, *leaves = {
        "covariance": (gj.Gaussian, (rows * root) @ (rows * root).mT),
        "cholesky": (gj.CholeskyGaussian, rows * np.linalg.qr(root.mT, "r").mT),
        "precision": (gj.PrecisionGaussian, (root / rows) @ (root / rows).mT),
        "low_rank": (gj.LowRankGaussian, rows * root[..., :3], small),
        "diagonal": (gj.DiagonalGaussian, small),
    }[form]
    return kind(*(x.astype(dtype) for x in (units * rng.standard_normal(units.shape), *leaves)))


def odd_units(rng):
    """Powers of two from 1e-8 to 1e8, which change no digit."""
    return 2.0 ** rng.integers(-26, 27, (EXAMPLES, D))


def sensors(rng, units, dtype, variances):
    matrix = rng.standard_normal((len(units), 2, D)) * (rng.random((len(units), 2, D)) < 0.7)
    matrix[:, :, 0] += np.eye(2)[0]
    matrix[:, :, 1] += np.eye(2)[1]
    noise = rng.choice(variances, (len(units), 2)).astype(dtype)
    return gj.LinearGaussian(
        (matrix / units[:, None]).astype(dtype), gj.DiagonalGaussian(0 * noise, noise)
    )


def has_failed(tree):
    leaves = [np.isnan(x).reshape(len(x), -1).any(axis=1) for x in jax.tree.leaves(tree)]
    return np.any(leaves, axis=0)


@both_precisions
@every_form
def test_every_result_in_a_chain_of_ten_is_a_valid_input(form, dtype):
    rng = np.random.default_rng(1)
    units = odd_units(rng)
    vagueness = rng.choice([1, 1, 1e3, 1e7], (EXAMPLES, 1))
    first = g = hard_gaussians(rng, form, dtype, units * vagueness)
    assert gj.is_valid(g).all()
    update, masked, moved = map(jax.jit, (gj.update, gj.condition_masked, gj.predict))
    successes = 0
    for step in range(10):
        if step % 3 == 0 or type(g) is gj.PrecisionGaussian:
            model = sensors(rng, units, dtype, [1, 1e-3] + [0] * (form != "precision"))
            result = update(g, model, model(g.mean).mean)[0]
        elif step % 3 == 1:
            matrix = np.eye(D) + rng.standard_normal((EXAMPLES, D, D)) / 3
            matrix *= (rng.random((EXAMPLES, D, 1)) < 0.9) * units[..., None] / units[:, None]
            noise = (units**2 * rng.choice([0, 0, 1], units.shape)).astype(dtype)
            result = moved(
                g, gj.LinearGaussian(matrix.astype(dtype), gj.DiagonalGaussian(0 * noise, noise))
            )
            assert not has_failed(result).any()
        else:
            result = masked(g, g.mean, rng.random(units.shape) < 0.15)
        is_result = ~has_failed(result)
        assert (gj.is_valid(result) == is_result).all()
        successes += is_result.mean() / 10
        if type(result) is not type(first):
            first = gj.Gaussian(first.mean, first.cov)
        g = jax.tree.map(
            lambda new, old, ok=is_result: np.where(
                ok.reshape(-1, *[1] * (new.ndim - 1)), new, old
            ),
            result,
            first,
        )
        if form != "precision":
            assert np.isfinite(gj.sample(KEY, g)).all()
            assert np.isfinite(g.scale_tril).all()
    assert successes > 0.7


def exactly(g, i):
    """The mean and covariance that the leaves of one example stand for."""
    leaves = {name: mpmath.matrix(np.asarray(x[i], float).tolist()) for name, x in vars(g).items()}
    match leaves:
        case {"scale_tril": lower}:
            cov = lower * lower.T
        case {"precision": precision}:
            cov = precision**-1
        case {"factor": factor, "diag": diag}:
            cov = factor * factor.T + mpmath.diag(diag)
        case {"variance": variance}:
            cov = mpmath.diag(variance)
        case {"cov": cov}:
            pass
    return leaves["mean"], cov


def exact_update(g, model, y, i):
    """The posterior, the log evidence, and the derivative of that in the prior's mean."""
    (mean, cov), noise = exactly(g, i), exactly(model.noise, i)[1]
    matrix, y = (mpmath.matrix(np.asarray(x[i], float).tolist()) for x in (model.matrix, y))
    total, residual = matrix * cov * matrix.T + noise, y - matrix * mean
    gain, weights = cov * matrix.T * total**-1, total**-1 * residual
    evidence = -((residual.T * weights)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * total))) / 2
    parts = mean + gain * residual, cov - gain * matrix * cov, matrix.T * weights
    return *(np.array(x.tolist(), float).squeeze() for x in parts), float(evidence)


@both_precisions
@every_form
def test_forms_agree_with_exact_arithmetic_in_values_and_derivatives(form, dtype):
    rng = np.random.default_rng(2)
    units = odd_units(rng)
    g = hard_gaussians(rng, form, dtype, units, is_singular=form != "precision")
    model, y = (
        sensors(rng, units, dtype, [1, 0.03]),
        rng.standard_normal((EXAMPLES, 2)).astype(dtype),
    )
    posterior, evidence = gj.update(g, model, y)
    slope = jax.grad(lambda g: gj.update(g, model, y)[1].sum())(g).mean
    ours = jax.device_get((posterior.mean / units, posterior.cov, slope * units, evidence))
    for i, unit in enumerate(units):
        mean, cov, pull, log_evidence = exact_update(g, model, y, i)
        errors = (
            (ours[0][i] - mean / unit) / (1 + np.abs(mean / unit).max()),
            (ours[1][i] - cov) / np.outer(unit, unit),
            (ours[2][i] - pull * unit) / (1 + np.abs(pull * unit).max()),
            (ours[3][i] - log_evidence) / (1 + abs(log_evidence)),
        )
        assert max(np.abs(error).max() for error in errors) < 2000 * np.finfo(dtype).eps


@both_precisions
@pytest.mark.parametrize("form", DENSE_FORMS)
def test_forms_agree_on_priors_up_to_1e14(form, dtype):
    rng = np.random.default_rng(3)
    g = hard_gaussians(rng, form, dtype, 10 ** rng.uniform(0, 7, (EXAMPLES, 1)) * np.ones(D), False)
    g = type(g)(0 * g.mean, jax.tree.leaves(g)[1])
    matrix = (np.eye(D) + rng.standard_normal((EXAMPLES, D, D)) / 8).astype(dtype)
    noise, y = np.ones((EXAMPLES, D), dtype), rng.standard_normal((EXAMPLES, D)).astype(dtype)
    model = gj.LinearGaussian(matrix, gj.DiagonalGaussian(0 * noise, noise))
    posterior, evidence = gj.update(g, model, y)
    for i, ours in enumerate(
        zip(*jax.device_get((posterior.mean, posterior.cov, evidence)), strict=True)
    ):
        mean, cov, _, log_evidence = exact_update(g, model, y, i)
        for x, wanted in zip(ours, (mean, cov, log_evidence), strict=True):
            assert np.abs(x - wanted).max() < 500 * np.finfo(dtype).eps * np.abs(wanted).max()


def with_a_stranger(g, variance):
    """With an independent coordinate added at the end."""
    corners = {"cov": variance, "scale_tril": variance**0.5, "precision": 1 / variance}
    leaves = {}
    for name, leaf in vars(g).items():
        padding = [(0, 0), (0, 1), (0, int(name in corners))][: leaf.ndim]
        leaves[name] = np.pad(leaf, padding)
        if name not in ("mean", "factor"):
            leaves[name][(slice(None), *[-1] * (leaf.ndim - 1))] = corners.get(name, variance)
    return type(g)(**leaves)


@both_precisions
@every_form
def test_units_and_strangers_change_no_result_and_no_verdict(form, dtype):
    def summary(units, stranger=None):
        g = hard_gaussians(np.random.default_rng(4), form, dtype, units)
        g = g if stranger is None else with_a_stranger(g, stranger)
        posterior = jax.jit(lambda g, x: gj.condition(g, GIVEN, x))(
            g, units[:, GIVEN].astype(dtype)
        )
        rest, root = np.delete(units, GIVEN, axis=1), jax.jit(lambda g: g.scale_tril)(g)
        lower = root[:, :D, :D] / units[..., None]
        return posterior.mean[:, :4] / rest, posterior.variance[:, :4] / rest**2, lower @ lower.mT

    plain, units = summary(np.ones((EXAMPLES, D))), odd_units(np.random.default_rng(5))
    is_compared = ~has_failed(plain[:2])
    assert is_compared.mean() > 0.3
    for other in summary(units), summary(units, 1e16), summary(units, 1e-16):
        for x, wanted in zip(other, plain, strict=True):
            size = 1 + np.abs(wanted).reshape(EXAMPLES, -1).max(axis=1)
            error = np.abs(x - wanted).reshape(EXAMPLES, -1).max(axis=1) / size
            assert (np.isnan(error) == np.isnan(size)).all()
            assert (has_failed(x) == has_failed(wanted)).all()
            assert np.nanmax(error) < 1000 * np.finfo(dtype).eps


CALLS = {
    "log_prob": lambda g: gj.log_prob(g, g.mean),
    "condition": lambda g: gj.condition(g, [0, 1], g.mean[..., :2]),
    "sample": lambda g: gj.sample(KEY, g),
}


@both_precisions
@every_form
def test_a_plain_call_raises_just_where_jit_gives_nan(form, dtype):
    rng = np.random.default_rng(6)
    leaves = {
        name: np.array(x)
        for name, x in vars(hard_gaussians(rng, form, dtype, odd_units(rng))).items()
    }
    spoiled = leaves[list(leaves)[-1]].reshape(EXAMPLES, -1)
    for i in range(0, EXAMPLES, 2):
        spoiled[i, rng.integers(spoiled.shape[1])] *= rng.choice([-1, 3, np.nan])
    g = type(hard_gaussians(rng, form, dtype, np.ones((1, D))))(**leaves)
    for call in CALLS.values():
        is_nan = has_failed(jax.jit(call)(g))
        assert 0 < is_nan.sum() < EXAMPLES
        for i in range(48):  # in a batch of one length, so that each runs the same code
            alone = jax.tree.map(lambda x, i=i: np.asarray(x)[[i] * EXAMPLES], g)
            try:
                assert not has_failed(call(alone)).any()
                assert not is_nan[i]
            except gj.NotPositiveDefiniteError as error:
                assert is_nan[i]
                assert str(error).startswith("g at batch index 0")


@both_precisions
@pytest.mark.parametrize("form", [form for form in FORMS if form != "precision"])
def test_what_is_masked_out_touches_neither_values_nor_gradients(form, dtype):
    rng = np.random.default_rng(7)
    g, prior = (random_gaussian(rng, form, (EXAMPLES,), 3, dtype) for _ in range(2))
    x, matrix = (rng.standard_normal((EXAMPLES, *shape)).astype(dtype) for shape in ([3], [3, 3]))
    observed = rng.random((EXAMPLES, 3)) < 0.6

    @jax.jit
    @jax.value_and_grad
    def total(arguments):
        g, x, matrix = arguments
        posterior, evidence = gj.update(prior, gj.LinearGaussian(matrix, g), x, observed)
        terms = gj.log_prob(g, x, observed), gj.kl(g, prior, observed), evidence, posterior.mean
        return sum(term.sum() for term in terms)

    def spoiled(leaf):
        junk = rng.choice([np.nan, np.inf, -1e30, 0], leaf.shape).astype(dtype)
        return np.where(observed.reshape(EXAMPLES, 3, *[1] * (leaf.ndim - 2)), leaf, junk)

    clean, messy = total((g, x, matrix)), total(jax.tree.map(spoiled, (g, x, matrix)))
    for a, b in zip(*map(jax.tree.leaves, (messy, clean)), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_array_equal(a, b)
