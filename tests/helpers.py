"""Random Gaussians of every form, and comparisons."""

import jax
import numpy as np
import pytest

import gaussjax as gj

FORMS = ["covariance", "cholesky", "precision", "low_rank", "diagonal"]
DENSE_FORMS = FORMS[:3]
TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def exhaustive(*values):
    """A case that runs only under `-m exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def covariances(rng, batch, d):
    root = rng.standard_normal((*batch, d, d + 3))
    return root @ root.mT / (d + 3) + 0.5 * np.eye(d)


def kernel(points, length):
    """The squared-exponential kernel on a grid over [0, 1]."""
    t = np.linspace(0, 1, points)
    return np.exp(-0.5 * ((t[:, None] - t) / length) ** 2)


def in_form(form, mean, cov, dtype="float32"):
    """The Gaussian with this covariance in one of the dense forms."""
    kind, convert = {
        "covariance": (gj.Gaussian, np.asarray),
        "cholesky": (gj.CholeskyGaussian, np.linalg.cholesky),
        "precision": (gj.PrecisionGaussian, np.linalg.inv),
    }[form]
    return kind(np.asarray(mean, dtype), convert(np.asarray(cov, float)).astype(dtype))


def random_gaussian(rng, form, batch, d, dtype="float32", shared=False):
    mean = rng.standard_normal((*batch, d)).astype(dtype)
    batch = () if shared else batch
    if form in DENSE_FORMS:
        return in_form(form, mean, covariances(rng, batch, d), dtype)
    diag = rng.uniform(0.5, 2, (*batch, d)).astype(dtype)
    if form == "diagonal":
        return gj.DiagonalGaussian(mean, diag)
    return gj.LowRankGaussian(mean, rng.standard_normal((*batch, d, 2)).astype(dtype), diag)


def moments(tree):
    """Replace each Gaussian by (mean, cov) and each model by (matrix, (mean, cov))."""
    if isinstance(tree, gj.AnyGaussian):
        return tree.mean, tree.cov
    if isinstance(tree, gj.LinearGaussian):
        return tree.matrix, moments(tree.noise)
    return tuple(map(moments, tree)) if isinstance(tree, tuple) else tree


def each(function, *arguments):
    """Apply `function` to each example along the first axis, and stack the results."""
    arguments = jax.tree.map(np.asarray, arguments)
    count = max(len(leaf) for leaf in jax.tree.leaves(arguments))
    results = [
        function(*jax.tree.map(lambda x, i=i: x[i % len(x)], arguments)) for i in range(count)
    ]
    return jax.tree.map(lambda *xs: np.stack(xs), *results)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def assert_close(actual, expected, tolerance=TOLERANCE["float32"]):
    """Relative to each expected array's largest entry, if it has one. Shared axes may broadcast."""
    pairs = zip(jax.tree.leaves(moments(actual)), jax.tree.leaves(moments(expected)), strict=True)
    for got, wanted in pairs:
        assert np.ndim(got) == np.ndim(wanted)
        scale = np.max(np.abs(wanted), initial=0) or 1
        got, wanted = np.broadcast_arrays(got, wanted)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, equal_nan=False)
