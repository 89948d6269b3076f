"""Every public operation beside its oracle, as functions of one bundle of inputs."""

from typing import Any, NamedTuple

import jax
import numpy as np

import gaussjax as gj
from tests import oracle
from tests.helpers import each, moments, random_gaussian

GIVEN, KEEP = [-1, 1], [2, 0]


class Inputs(NamedTuple):
    g: Any
    other: Any
    noise: Any  # over two outputs
    x: Any
    matrix: Any  # two rows
    square: Any


def random_inputs(form, batch, d=4, dtype="float32", shared=False, other_form=None):
    """The float inputs, and a mask whose first rows observe nothing and everything."""
    rng = np.random.default_rng(0)
    other_form = other_form or form
    shapes = (batch, d), (1 if shared else batch, 2, d), (1 if shared else batch, d, d)
    inputs = Inputs(
        random_gaussian(rng, form, (batch,), d, dtype, shared),
        random_gaussian(rng, other_form, (batch,), d, dtype, shared),
        random_gaussian(rng, other_form, (batch,), 2, dtype, shared),
        *(rng.standard_normal(shape).astype(dtype) for shape in shapes),
    )
    observed = rng.random((batch, d)) < 0.5
    observed[:3] = np.array([np.zeros(d), np.ones(d), np.arange(d) % 2], bool)[:batch]
    return inputs, observed


def symmetric(a):
    """A form's own field comes back as it was given."""
    return (a + a.mT) / 2


def model(i):
    return gj.LinearGaussian(i.matrix, i.noise)


def seen_update(i, observed):
    rows = observed[:2]
    return oracle.update(i.g, i.matrix[rows], oracle.seen(i.noise, rows), i.x[:2][rows])


def seen_log_prob(i, observed):
    return oracle.log_prob(oracle.seen(i.g, observed), i.x[observed])


# Each is (gaussjax on a batch, the oracle on one example), both of (inputs, observed).
OPERATIONS = {
    "views": (
        lambda i, _: (symmetric(i.g.cov), i.g.variance, symmetric(i.g.precision)),
        lambda i, _: (i.g[1], np.diag(i.g[1]), np.linalg.inv(i.g[1])),
    ),
    "scale_tril": (
        lambda i, _: gj.CholeskyGaussian(i.g.mean, i.g.scale_tril),
        lambda i, _: i.g,
    ),
    "condition": (
        lambda i, _: gj.condition(i.g, GIVEN, i.x[..., :2], return_log_prob=True),
        lambda i, _: (
            oracle.condition(i.g, GIVEN, i.x[:2]),
            oracle.log_prob(oracle.marginal(i.g, GIVEN), i.x[:2]),
        ),
    ),
    "condition_masked": (
        lambda i, seen: gj.condition_masked(i.g, i.x, seen, return_log_prob=True),
        lambda i, seen: (oracle.condition_masked(i.g, i.x, seen), seen_log_prob(i, seen)),
    ),
    "conditional": (
        lambda i, _: gj.conditional(i.g, GIVEN),
        lambda i, _: oracle.conditional(i.g, GIVEN),
    ),
    "marginal": (lambda i, _: gj.marginal(i.g, KEEP), lambda i, _: oracle.marginal(i.g, KEEP)),
    "log_prob": (lambda i, _: gj.log_prob(i.g, i.x), lambda i, _: oracle.log_prob(i.g, i.x)),
    "log_prob_masked": (lambda i, seen: gj.log_prob(i.g, i.x, seen), seen_log_prob),
    "mahalanobis_squared": (
        lambda i, seen: gj.mahalanobis_squared(i.g, i.x, seen),
        lambda i, seen: oracle.mahalanobis_squared(oracle.seen(i.g, seen), i.x[seen]),
    ),
    "entropy": (
        lambda i, seen: (gj.entropy(i.g), gj.entropy(i.g, seen)),
        lambda i, seen: (oracle.entropy(i.g), oracle.entropy(oracle.seen(i.g, seen))),
    ),
    "kl": (
        lambda i, seen: gj.kl(i.g, i.other, seen),
        lambda i, seen: oracle.kl(oracle.seen(i.g, seen), oracle.seen(i.other, seen)),
    ),
    "affine": (
        lambda i, _: gj.affine(i.g, i.matrix, i.x[..., :2]),
        lambda i, _: oracle.affine(i.g, i.matrix, i.x[:2]),
    ),
    "call": (
        lambda i, _: model(i)(i.x),
        lambda i, _: (i.matrix @ i.x + i.noise[0], i.noise[1]),
    ),
    "predict": (
        lambda i, _: gj.predict(i.g, model(i)),
        lambda i, _: oracle.predict(i.g, i.matrix, i.noise),
    ),
    "joint": (
        lambda i, _: gj.joint(i.g, model(i)),
        lambda i, _: oracle.joint(i.g, i.matrix, i.noise),
    ),
    "update": (lambda i, seen: gj.update(i.g, model(i), i.x[..., :2], seen[..., :2]), seen_update),
    "reverse": (
        lambda i, _: gj.reverse(i.g, model(i)),
        lambda i, _: oracle.reverse(i.g, i.matrix, i.noise),
    ),
    "product": (lambda i, _: gj.product(i.g, i.other), lambda i, _: oracle.product(i.g, i.other)),
    "moments": (
        lambda i, _: (
            gj.second_moment(i.g),
            gj.expected_quadratic(i.g, i.square),
            gj.expected_quartic(i.g, i.square, i.square.mT * i.square),
        ),
        lambda i, _: (
            oracle.second_moment(i.g),
            np.trace(i.square @ oracle.second_moment(i.g)),
            oracle.expected_quartic(i.g, i.square, i.square.T * i.square),
        ),
    ),
}


def actual(name):
    return lambda inputs, observed: moments(OPERATIONS[name][0](inputs, observed))


def expected(name, inputs, observed):
    arrays = (np.asarray(x, np.float64) for x in inputs[3:])
    return each(OPERATIONS[name][1], Inputs(*map(oracle.dense, inputs[:3]), *arrays), observed)


def everything_else(inputs, observed):
    g, a = inputs.g, inputs.g.cov
    return (
        gj.sample(jax.random.key(0), g),
        gj.expected_gram(g, observed.T),
        gj.is_valid(g).astype(a.dtype),
        gj.log_prob(g, inputs.x, allow_singular=True),
        gj.Gaussian.from_samples(inputs.x),
        gj.PrecisionGaussian.from_natural(inputs.x, a),
        gj.Gaussian.from_natural(inputs.x, a, return_entropy=True),
        gj.CholeskyGaussian.from_unconstrained(inputs.x[:, :2], inputs.x[:, :3]),
        [f(a) for f in (gj.linalg.cholesky, gj.linalg.inverse, gj.linalg.logdet)],
        [f(a, [1]) for f in (gj.linalg.schur_complement, gj.linalg.block_inverse)],
        gj.linalg.solve(a, a),
    )


def random_like(seed, tree):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape), tree)


def inner(a, b):
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return sum((x * y.astype(x.dtype)).sum() for x, y in pairs)


class Differences:
    """A scalar summary of an operation, and the oracle's finite differences of it along u and v."""

    def __init__(self, name, inputs, observed):
        weights = random_like(1, expected(name, inputs, observed))
        directions = [random_like(seed, inputs) for seed in (2, 3)]
        self.u, self.v = jax.tree.map(lambda x: x.astype(inputs.x.dtype), directions)
        self.loss = lambda inputs: inner(actual(name)(inputs, observed), weights)

        def at(s, t):
            moved = jax.tree.map(
                lambda x, u, v: np.asarray(x, np.float64) + s * u + t * v, inputs, *directions
            )
            return inner(expected(name, moved, observed), weights)

        h = 1e-6
        self.first = (at(h, 0) - at(-h, 0)) / (2 * h)
        h = 2e-5
        self.second = (at(h, h) - at(h, -h) - at(-h, h) + at(-h, -h)) / (4 * h * h)

    def forward(self, function, direction):
        return lambda inputs: jax.jvp(function, (inputs,), (direction,))[1]

    def reverse(self, function, direction):
        return lambda inputs: inner(jax.grad(function)(inputs), direction)
