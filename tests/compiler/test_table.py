"""Each primitive of the table, and random formulas, on each route against plain JAX in float64."""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gaussjax as gj
from gaussjax._fusion import gram_schmidt, rarely
from gaussjax._fusion._jax import cholesky_p
from gaussjax._fusion.ir.table import TABLE
from tests.compiler.routes import MACHINES, ROUTES, fused, in_float64, planned_for, route
from tests.helpers import TOLERANCE, assert_close, covariances, exhaustive

NATIVE = ["straight", "loops", "rows"]


def elementwise(a, b, i):
    size = jnp.abs(a) + 0.1
    return [
        *(a + b, a - b, a * b, -a, a / (size + b * b), jnp.square(a), a**3, size**-2),
        *(lax.max(a, b), lax.min(a, b), lax.clamp(-size, b, size), jnp.sign(a)),
        *(lax.sqrt(size), lax.rsqrt(size), lax.log(size), lax.exp(a), lax.asinh(b)),
        *(a < b, a <= b, a > b, a >= b, a == a.T, a != a.T, lax.is_finite(a / jnp.tril(b))),
        *((a < 0) & (b < 0), (a < 0) | (b < 0), ~(a < 0), jnp.where(a < 0, a, b)),
        (a < b).astype(a.dtype),
        jax.grad(lambda x: jnp.sum(x * x.T))(a),
    ]


def moves(a, b, i):
    zero = a.dtype.type(0)
    return [
        *(a.T, a[::-1], a[1:, ::2], a[1], a.reshape(-1), jnp.copy(a), jnp.tri(len(a)) * a),
        *(jnp.concatenate([a, b.T], 1), jnp.stack([a, b], 1), *jnp.unstack(a)[:2]),
        *jnp.split(b, [2], axis=1),
        lax.broadcast_in_dim(a[0], (2, len(a), 3), [1]),
        lax.pad(a, zero, [(1, -1, 0), (0, 2, 1)]),
        jnp.where(jnp.eye(len(a), dtype=bool), a, 2),
    ]


def folds(a, b, i):
    axes = 0, 1, None
    return [
        *(f(a, axis) for f in (jnp.sum, jnp.max, jnp.min) for axis in axes),
        *(f(a < b + 1, axis) for f in (jnp.all, jnp.any) for axis in axes),
        *(lax.cumsum(a, axis, reverse) for axis in (0, 1) for reverse in (False, True)),
    ]


def matrices(a, b, i):
    lower = jnp.tril(cholesky_p.bind(a))
    q, r = lax.linalg.qr(jnp.concatenate([a, b]), full_matrices=False)
    solves = [
        lax.linalg.triangular_solve(a, b, left_side=left, lower=is_lower, transpose_a=turned)
        for left, is_lower, turned in itertools.product([False, True], repeat=3)
    ]
    return [
        lower,
        q @ r,
        jnp.abs(r),
        *gram_schmidt(jnp.concatenate([a, b])),
        a @ b,
        b.T @ b,
        b @ a[0],
        jnp.tensordot(a, b),
        *solves,
    ]


def indexed(a, b, i):
    take = functools.partial(jnp.take, indices=i, mode="clip")
    return [
        *(take(b, axis=0), take(b, axis=1), take(b[0]), take(b > 0, axis=1)),
        jax.grad(lambda x: jnp.sum(take(x, axis=1) ** 2))(b),
        (i * i - i + lax.max(i, -i)).astype(a.dtype),
    ]


def branches(a, b, i):
    return [rarely(b[0, 0] > 1, lambda: a @ b, b), rarely(b[0, 0] > 99, lambda: a @ a, a)]


GROUPS = elementwise, moves, folds, matrices, indexed, branches


def arguments(seed, batch, d, dtype="float32"):
    rng = np.random.default_rng(seed)
    a, b = covariances(rng, (batch,), d) + np.eye(d), rng.standard_normal((batch, d, d))
    return a.astype(dtype), b.astype(dtype), rng.integers(0, d, (batch, 3), "int32")


def check(formula, arrays, name, tolerance=None):
    with route(name) as backend:
        (plan,) = gj.backends.explain(fused(formula), *arrays)
        results = fused(formula)(*arrays)
    assert set(plan.backends) <= {backend, "portable" if backend == "pallas" else backend}
    as_floats = functools.partial(jax.tree.map, lambda x: np.asarray(x, float))
    wanted = in_float64(formula, *arrays)
    assert_close(
        as_floats(results), as_floats(wanted), tolerance or TOLERANCE[arrays[0].dtype.name]
    )


def test_the_groups_cover_the_table():
    used = set()
    for group in GROUPS:
        (plan,) = gj.backends.explain(fused(group), *arguments(0, 2, 5))
        used |= {step.primitive.name for step in plan.program.steps}
    assert set(TABLE) - used <= {"empty2"}  # which only some releases of JAX emit


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("group", GROUPS)
def test_each_primitive(group, name):
    if name == "pallas" and jax.__version_info__ < (0, 11, 2):
        pytest.skip("needs JAX 0.11.2")
    check(group, arguments(0, 19, 5 if name in NATIVE else 3), name)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", NATIVE[1:])
@pytest.mark.parametrize("group", GROUPS)
def test_each_primitive_at_each_vector_width_in_float64(group, name, machine, x64):
    a, b, i = arguments(1, 21, 19, "float64")
    with planned_for(machine):
        check(group, (a, b, i), name)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_over_their_whole_range(name, dtype, x64):
    info = np.finfo(dtype)
    sizes = np.geomspace(float(info.tiny) * 4, float(info.max) / 4, 2000)
    near = np.concatenate(
        [np.linspace(0.5, 2, 1000), np.linspace(2, 0.99 * -np.log(info.tiny), 996)]
    )
    x = np.concatenate([sizes, near, [0, 1, np.inf, np.nan]])
    x = np.concatenate([x, -x]).astype(dtype).reshape(-1, 2, 4)
    for ours, theirs in (jnp.log, np.log), (jnp.exp, np.exp), (jnp.arcsinh, np.arcsinh):
        with route(name), np.errstate(all="ignore"):
            wanted = theirs(x.astype(np.longdouble)).astype(dtype)
            np.testing.assert_allclose(fused(ours)(x), wanted, 4 * info.eps, info.tiny)


@pytest.mark.parametrize("name", NATIVE)
def test_nan_survives_extremes_and_products_with_zero(name):
    x = np.where(np.eye(4, dtype=bool), np.nan, 1).astype("float32")[None].repeat(3, 0)
    with route(name):
        results = fused(lambda x: [x.max(0), x.min(1), jnp.maximum(2, x)[0, 0], 0 * x[1, 1]])(x)
    assert all(np.isnan(result).all() for result in results)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, i: lax.linalg.triangular_solve(a, b, lower=True, unit_diagonal=True),
        lambda a, b, i: lax.reshape(b, (b.size,), dimensions=(1, 0)),
        lambda a, b, i: jnp.tanh(a @ b) @ a,
        lambda a, b, i: (10 * b).astype(jnp.int32).astype(a.dtype),
        lambda a, b, i: jnp.take(b, i + 3, axis=0, fill_value=7),
    ],
)
def test_what_the_table_lacks_goes_to_the_library(formula):
    arrays = arguments(2, 19, 5)
    assert "library" in gj.backends.explain(fused(formula), *arrays)[0].backends
    assert_close(fused(formula)(*arrays), in_float64(formula, *arrays))


def random_formula(seed):
    """A chain of steps on square matrices that keeps their entries near one."""

    def formula(a, b, i):
        rng, d = random.Random(seed), len(a)
        lower = jnp.tril(cholesky_p.bind(a))
        steps = [
            lambda x, y, k: x @ y.T / d,
            lambda x, y, k: x.T @ x / d,
            lambda x, y, k: 0.5 * (x + y.T),
            lambda x, y, k: jnp.arcsinh(x * y),
            lambda x, y, k: jnp.where(b > 0, x, y[::-1]),
            lambda x, y, k: jnp.concatenate([x[k:], y[:k]]),
            lambda x, y, k: jnp.concatenate([x[:, :k], y.T[:, k:]], axis=1),
            lambda x, y, k: jnp.pad(x[:k, :k] @ y[:k] / k, ((d - k, 0), (0, 0))),
            lambda x, y, k: x - y.mean(k % 2, keepdims=True),
            lambda x, y, k: jnp.outer(x[k], y[:, k]) / 2,
            lambda x, y, k: jnp.triu(x, 1) + jnp.cumsum(y, k % 2) / d,
            lambda x, y, k: lax.linalg.triangular_solve(
                lower, x, left_side=k % 2 == 0, lower=True, transpose_a=k % 3 == 0
            ),
            lambda x, y, k: x + jnp.take(y, i, k % 2, mode="clip").mean(k % 2, keepdims=True),
        ]
        values = [a, b, lower]
        for _ in range(9):
            x, y = rng.choice(values[-3:]), rng.choice(values)
            values.append(rng.choice(steps)(x, y, rng.randrange(1, d)))
        return values[-1], values[-2][1:, 0], values[-3].mean()

    return formula


@pytest.mark.parametrize("seed", [*range(12), *map(exhaustive, range(12, 48))])
def test_random_formulas_with_shared_arguments_and_their_gradients(seed):
    rng = random.Random(seed)
    name = NATIVE[seed % 3]
    d = rng.randrange(2, 7 if name == "straight" else 36)
    arrays = list(arguments(seed, rng.randrange(2, 70), d))
    shared = rng.randrange(4)
    arrays[shared : shared + 1] = [x[:1] for x in arrays[shared : shared + 1]]
    formula = random_formula(seed)

    def slopes(batched, a, b, i):
        def loss(a, b):
            return sum(jnp.sum(jnp.sin(x)) for x in batched((a + a.mT) / 2, b, i))

        return jax.grad(loss, (0, 1))(a, b)

    def mapped(*arrays):
        return jax.vmap(formula)(*expanded(arrays))

    def expanded(arrays):
        batch = max(map(len, (a, b, i)))
        return [jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays]

    a, b, i = arrays
    with planned_for(rng.choice(list(MACHINES))):
        check(formula, arrays, name)
        with route(name):
            ours = jax.jit(functools.partial(slopes, lambda *xs: expanded(fused(formula)(*xs))))(
                a, b, i
            )
    with jax.enable_x64():
        wanted = jax.jit(functools.partial(slopes, mapped))(a.astype(float), b.astype(float), i)
        assert_close(jax.device_get(ours), jax.device_get(wanted), 1e-4)
