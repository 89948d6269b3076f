"""Each back end against the oracle, on both sides of every threshold and with partial tiles."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from tests import oracle
from tests.helpers import (
    FORMS,
    TOLERANCE,
    assert_close,
    covariances,
    each,
    exhaustive,
    random_gaussian,
)
from tests.operations import (
    OPERATIONS,
    Differences,
    actual,
    everything_else,
    expected,
    random_inputs,
)

ON_CPU = jax.default_backend() == "cpu"
needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")
PALLAS = pytest.param("pallas", marks=needs_pallas)
PARTIAL_TILE = 131

pytestmark = [
    pytest.mark.accelerator,
    pytest.mark.filterwarnings("error:the 'pallas' back end failed"),
]


def check_conditioning(d, batch, dtype, masked=False):
    rng = np.random.default_rng(d)
    g = random_gaussian(rng, "covariance", (batch,), d, dtype)
    x = rng.standard_normal((batch, d)).astype(dtype)
    if masked:
        observed = rng.random((batch, d)) < 0.5
        result = gj.condition_masked(
            g, np.where(observed, x, np.nan), observed, return_log_prob=True
        )
    else:
        given = rng.permutation(d)[: (d + 1) // 2]
        observed = np.isin(np.arange(d), given)[None]
        result = jax.jit(lambda g, x: gj.condition(g, given, x[:, given], return_log_prob=True))(
            g, x
        )

    def textbook(g, x, seen):
        posterior = oracle.condition_masked(g, x, seen)
        log_prob = oracle.log_prob(oracle.seen(g, seen), x[seen])
        return posterior if masked else oracle.seen(posterior, ~seen), log_prob

    assert_close(result, each(textbook, oracle.dense(g), x, observed), TOLERANCE[dtype])
    np.testing.assert_array_equal(result[0].cov, result[0].cov.mT)


@pytest.mark.parametrize("d", [1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 200])
@pytest.mark.parametrize("batch", [15, PARTIAL_TILE])
def test_default_choice_at_every_size(d, batch):
    check_conditioning(d, batch, "float32")


@pytest.mark.parametrize(("d", "batch"), [(4, 1), (5, 15), (5, 16), (32, 16), (33, 63), (33, 64)])
def test_masks_around_the_thresholds_in_float64(d, batch, x64):
    check_conditioning(d, batch, "float64", masked=True)


@pytest.mark.parametrize(
    ("d", "batch", "dtype", "masked"),
    [
        (3, 5, "float64", True),
        (4, PARTIAL_TILE, "float32", True),
        (8, PARTIAL_TILE, "float32", False),
    ],
)
@pytest.mark.parametrize("backend", ["portable", PALLAS])
def test_accelerator_back_ends(backend, d, batch, dtype, masked):
    with gj.backends.use(backend), jax.enable_x64(dtype == "float64"):
        check_conditioning(d, batch, dtype, masked)


def test_portable_back_end_by_slabs():
    with gj.backends.use("portable"):
        check_conditioning(11, 7, "float32", masked=True)


@needs_pallas
def test_pallas_in_blocks():
    a = covariances(np.random.default_rng(0), (3,), 35)
    with gj.backends.use("pallas"):
        assert_close(gj.linalg.solve(a, a[..., :2] + 1), np.linalg.solve(a, a[..., :2] + 1))
        products = re.findall(r"dot_general.*", lowered(gj.linalg.inverse, a, platform="cuda"))
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize(
    ("backend", "form", "name"),
    [
        *(("library", "covariance", name) for name in OPERATIONS),
        *(("library", form, "condition_masked") for form in FORMS[1:4]),
        ("library", "cholesky", "update"),
        ("portable", "cholesky", "condition"),
        ("portable", "covariance", "update"),
        pytest.param("pallas", "covariance", "condition", marks=needs_pallas),
    ],
)
def test_values_and_gradients_on_request(backend, form, name):
    inputs, observed = random_inputs(form, 5, d=3)
    d = Differences(name, inputs, observed)
    with gj.backends.use(backend):
        both = jax.jit(lambda x: (actual(name)(x, observed), d.reverse(d.loss, d.u)(x)))
        value, slope = both(inputs)
    assert_close(value, expected(name, inputs, observed))
    assert_close(slope, d.first, 2e-4)


@pytest.mark.parametrize(
    ("backend", "form", "batch"),
    [
        (None, "covariance", 2),
        (None, "covariance", 3),
        (None, "cholesky", 3),
        ("portable", "covariance", 3),
    ],
)
def test_gradients_of_a_shared_matrix_under_a_few_masks(backend, form, batch):
    inputs, observed = random_inputs(form, batch, d=3, shared=True)
    d = Differences("condition_masked", inputs, ~observed)
    with gj.backends.use(backend):
        assert_close(jax.jit(d.reverse(d.loss, d.u))(inputs), d.first, 2e-4)


THREADED_BATCH = 4 * 8192 + 77
on_cpu_only = pytest.mark.skipif(not ON_CPU, reason="concerns the CPU's kernels")


def repeated(tree, batch):
    """The examples over and over; what is shared stays shared."""
    return jax.tree.map(lambda x: np.resize(x, (batch, *x.shape[1:])) if len(x) > 1 else x, tree)


@pytest.mark.parametrize(
    ("name", "form", "d", "dtype", "shared"),
    [
        ("log_prob", "covariance", 1, "float32", False),
        ("log_prob", "covariance", 12, "float32", False),
        ("log_prob", "cholesky", 5, "float32", True),
        ("log_prob_masked", "covariance", 5, "float64", False),
        ("entropy", "precision", 3, "float32", False),
        ("kl", "diagonal", 7, "float32", False),
        ("condition", "covariance", 4, "float32", False),
        ("affine", "cholesky", 3, "float32", False),
    ],
)
def test_a_batch_that_threads_share(name, form, d, dtype, shared):
    with jax.enable_x64(dtype == "float64"):
        few = random_inputs(form, 7, d, dtype, shared)
        many = repeated(few, THREADED_BATCH)
        wanted = repeated(expected(name, *few), THREADED_BATCH)
        assert_close(actual(name)(*many), wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("bad", [[[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, 0], [0, np.inf]]])
def test_a_large_batch_names_its_bad_element(bad):
    cov = np.tile(np.eye(2), (THREADED_BATCH, 1, 1))
    cov[-2] = bad
    g = gj.Gaussian(np.zeros(2), cov)
    with pytest.raises(gj.NotPositiveDefiniteError, match=f"index {THREADED_BATCH - 2}"):
        gj.log_prob(g, np.ones(2))
    assert np.flatnonzero(~gj.is_valid(g)).tolist() == [THREADED_BATCH - 2]


def test_in_a_large_batch_only_the_bad_element_is_nan():
    cov = np.tile(np.eye(4), (THREADED_BATCH, 1, 1))
    cov[-2, 1, 1] = -1
    run = jax.jit(lambda g: gj.condition(g, [1, 3], np.ones(2), return_log_prob=True))
    for leaf in jax.tree.leaves(run(gj.Gaussian(np.zeros(4), cov))):
        assert np.isnan(leaf[-2]).all()
        assert np.isfinite(np.delete(leaf, -2, axis=0)).all()


def test_a_large_sharded_batch():
    few = random_inputs("covariance", 7, d=3)
    batch = jax.device_count() * THREADED_BATCH
    wanted = repeated(expected("log_prob", *few), batch)
    explicit = jax.make_mesh((jax.device_count(),), ("batch",))
    for mesh in explicit, jax.sharding.Mesh(jax.devices(), ("batch",)):
        many = jax.device_put(repeated(few, batch), jax.NamedSharding(mesh, jax.P("batch")))
        assert_close(jax.jit(actual("log_prob"))(*many), wanted)


@on_cpu_only
def test_stages_with_large_temporaries_run_in_chunks():
    a = covariances(np.random.default_rng(0), (7,), 50).astype("float32")
    g = repeated(gj.Gaussian(np.zeros((7, 50)), a), 9001)
    density = functools.partial(gj.log_prob, x=np.ones(50), allow_singular=True)
    assert gj.backends.explain(density, g)[0].chunk
    wanted = each(lambda cov: oracle.log_prob((np.zeros(50), cov), np.ones(50)), a.astype(float))
    assert_close(density(g), repeated(wanted, 9001))


@pytest.mark.parametrize(("d", "batch"), [(7, 20), (8, 20), (19, 20), (71, 2)])
def test_the_inverse_by_halves(d, batch):
    a = covariances(np.random.default_rng(0), (batch,), d)
    inverse = gj.linalg.inverse(a)
    assert_close(inverse, np.linalg.inv(a))
    np.testing.assert_array_equal(inverse, inverse.mT)


@pytest.mark.parametrize("name", ["affine", "predict", "moments", "product"])
def test_only_the_symmetric_part_counts_and_has_a_gradient(name):
    inputs, observed = random_inputs("covariance", 3)
    skew = 5e-4 * (inputs.square - inputs.square.mT)
    skewed = inputs._replace(g=gj.Gaussian(inputs.g.mean, inputs.g.cov + skew))
    assert_close(jax.jit(actual(name))(skewed, observed), expected(name, inputs, observed))
    slope = jax.jit(jax.grad(Differences(name, inputs, observed).loss))(skewed).g.cov
    assert_close(slope, slope.mT, 1e-6)


def test_triangularisation_by_a_loop():
    inputs, observed = random_inputs("cholesky", 70, d=10)
    for name in "condition", "condition_masked":
        assert_close(actual(name)(inputs, observed), expected(name, inputs, observed))


@pytest.mark.parametrize("condition_number", [1e1, 1e3, 1e5])
@pytest.mark.parametrize(("d", "batch"), [(4, 300), (8, 300), (24, 300), (70, 70), (160, 20)])
@pytest.mark.parametrize("seed", [0, 1])
def test_float32_error_is_within_three_times_lapacks(d, batch, condition_number, seed):
    scipy_linalg = pytest.importorskip("scipy.linalg")
    rng, k = np.random.default_rng(seed), d // 2
    basis = np.linalg.qr(rng.standard_normal((batch, d, d))).Q
    cov = ((basis * np.geomspace(1, 1 / condition_number, d)) @ basis.mT).astype("float32")
    cov, x = (cov + cov.mT) / 2, rng.standard_normal((batch, d)).astype("float32")

    def lapack(cov, x):
        lower = scipy_linalg.cholesky(cov, lower=True)
        solved = scipy_linalg.solve_triangular(lower, x, lower=True)
        w = scipy_linalg.solve_triangular(lower[:k, :k], cov[:k, k:], lower=True)
        inverse = scipy_linalg.cho_solve((lower, True), np.eye(d, dtype=cov.dtype))
        logdet = 2 * np.log(np.diag(lower)).sum()
        return w.T @ solved[:k], cov[k:, k:] - w.T @ w, solved @ solved, inverse, logdet

    g = gj.Gaussian(np.zeros(d, "float32"), cov)
    posterior = gj.condition(g, range(k), x[:, :k])
    ours = posterior.mean, posterior.cov, gj.mahalanobis_squared(g, x)
    ours += g.precision, gj.linalg.logdet(cov)
    exact = each(lapack, cov.astype(float), x.astype(float))
    for mine, theirs, truth in zip(ours, each(lapack, cov, x), exact, strict=True):
        assert theirs.dtype == np.float32
        size = np.linalg.norm(truth.reshape(batch, -1), axis=1)
        errors = [
            np.linalg.norm((y - truth).reshape(batch, -1), axis=1) / size for y in (mine, theirs)
        ]
        assert errors[0].mean() <= 3 * errors[1].mean()


def lowered(function, *arguments, platform):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("form", "d"),
    [("covariance", 3), ("covariance", 20), *(exhaustive(form, 20) for form in FORMS[1:])],
)
def test_lowers_for_accelerators_at_the_highest_precision(form, d):
    inputs, observed = random_inputs(form, 3, d=d)

    def loss(inputs):
        results = [actual(name)(inputs, observed) for name in OPERATIONS]
        return sum(x.sum() for x in jax.tree.leaves((results, everything_else(inputs, observed))))

    traced = jax.jit(jax.value_and_grad(loss)).trace(inputs)
    for platform in ("cuda", "tpu") if form == "covariance" else ("cuda",):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("d", [4, 12, 32])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_loop_reaches_an_accelerator(platform, d):
    a = jax.ShapeDtypeStruct((100_000, d, d), "float32")
    assert "while" not in lowered(gj.linalg.inverse, a, platform=platform)
    with gj.backends.use("tiled"), pytest.raises(ValueError, match="only on a CPU"):
        lowered(gj.linalg.inverse, a, platform=platform)


@needs_pallas
def test_pallas_lowers_to_one_kernel_each_way():
    def loss(mean, cov):
        return gj.log_prob(gj.Gaussian(mean, cov), 2 * mean).sum()

    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((1000, 8), (1000, 8, 8))]
    with gj.backends.use("pallas"):
        text = lowered(jax.value_and_grad(loss, (0, 1)), *shapes, platform="cuda")
    assert len(re.findall(r"custom_call @mosaic_gpu", text)) == 2


@needs_pallas
@pytest.mark.parametrize("form", ["covariance", "cholesky"])
def test_pallas_lowers_every_operation_for_cuda(form):
    """The interpreter accepts operations that Mosaic does not."""
    inputs, observed = random_inputs(form, 3, d=3)

    def everything(inputs):
        results = [actual(name)(inputs, observed) for name in OPERATIONS]
        slope = jax.grad(lambda x: actual("condition_masked")(x, observed)[0][1].sum())(inputs)
        return results, slope, everything_else(inputs, observed)

    with gj.backends.use("pallas"):
        text = lowered(everything, inputs, platform="cuda")
    assert text.count("custom_call @mosaic_gpu") >= len(OPERATIONS)


def test_a_broken_pallas_falls_back_to_the_portable_back_end(monkeypatch):
    monkeypatch.setattr(gj._fusion.pallas, "pallas_modules", None)
    a = covariances(np.random.default_rng(0), (11,), 2)
    with gj.backends.use("pallas"), pytest.warns(UserWarning, match="using 'portable'"):
        assert_close(gj.linalg.inverse(a), np.linalg.inv(a))


def test_the_choice_can_be_seen_and_overridden():
    assert gj.backends.chosen(8, platform="cpu") == "tiled"
    assert gj.backends.chosen(2000, platform="cpu") == "library"
    assert (
        gj.backends.chosen(8, platform="cuda")
        == gj.backends.chosen(8, platform="tpu")
        == "portable"
    )
    assert gj.backends.chosen(100, "float64", platform="cuda") == "library"
    a = jnp.ones((100, 8, 8))
    assert "lapack" not in lowered(gj.linalg.logdet, a, platform="cpu")
    with gj.backends.use("library"):
        assert gj.backends.chosen(8, platform="cpu") == "library"
        assert "lapack" in lowered(gj.linalg.logdet, a, platform="cpu")
    with pytest.raises(ValueError, match="unknown back end 'fast'"):
        gj.backends.use("fast")


def test_explain_gives_the_plan_of_each_kernel():
    def loss(cov, x):
        return gj.log_prob(gj.Gaussian(np.zeros(6), cov), x).sum()

    arguments = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((6, 6), (5000, 6))]
    (plan,) = gj.backends.explain(loss, *arguments, platform="cpu")
    shared, per_row = repr(plan).splitlines()[1:]
    assert shared.strip().startswith("tiled: batch (1,)")
    assert per_row.strip().startswith("tiled: batch (5000,)")
    assert "sums over" in repr(gj.backends.explain(jax.grad(loss), *arguments, platform="cpu"))
    assert "tiled" not in repr(gj.backends.explain(loss, *arguments, platform="tpu"))
    with gj.backends.use("library"):
        assert set(gj.backends.explain(loss, *arguments)[0].backends) == {"library"}
    g = gj.Gaussian(np.zeros((9, 3)), np.eye(3))
    assert len(gj.backends.explain(gj.condition, g, [2, 0], np.ones(2))) == 1


@pytest.mark.skipif(ON_CPU, reason="needs an accelerator with 40 GB")
@pytest.mark.parametrize("backend", [None, PALLAS])
def test_the_last_rows_of_more_than_two_billion_entries(backend):
    batch = 2**25 + 77
    cov = covariances(np.random.default_rng(0), (), 8).astype("float32")
    scale = 1 + (jnp.arange(batch) % 1021).astype("float32")
    g = gj.Gaussian(jnp.zeros(8), jax.jit(lambda: scale[:, None, None] * cov)())
    with gj.backends.use(backend):
        result = gj.condition(g, range(4), jnp.ones((batch, 4)))[-200:]
    mean, unit_cov = oracle.condition((np.zeros(8), cov), range(4), np.ones(4))
    assert_close(result, (mean[None], np.asarray(scale[-200:])[:, None, None] * unit_cov))
