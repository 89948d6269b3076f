import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

from gaussjax import vbpca
from tests.vbpca.tables import line, low_rank, mask

X = low_rank(1000, 12, 3).astype("float32")
OBSERVED = mask(X)


def assert_same_fit(found, expected):
    assert found.converged
    assert_allclose(found.elbo, expected.elbo, rtol=2e-6)
    assert_allclose(found.model.w.mean, expected.model.w.mean, atol=2e-3)
    assert_allclose(found.model.tau.mean, expected.model.tau.mean, rtol=2e-3)


def batches_of(x, observed, length=300):
    starts = range(0, len(x), length)
    return lambda: (
        (x[i : i + length], None if observed is None else observed[i : i + length]) for i in starts
    )


def sharded(tree, axis_type):
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,))
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("rows")))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("observed", [None, OBSERVED], ids=["complete", "holes"])
def test_sharded_rows_give_the_same_fit_and_exchange_only_statistics(observed, axis_type):
    x, seen = sharded((X, observed), axis_type)
    program = jax.jit(lambda x, seen: vbpca.fit(x, 5, observed=seen)).lower(x, seen).compile()
    fit = program(x, seen)
    assert_same_fit(fit, vbpca.fit(X, 5, observed=observed))
    collective = r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("
    shapes = re.findall(collective, program.as_text())
    assert shapes
    assert not any(re.search(r"\b(250|1000)\b", shape) for shape in shapes)

    filled = vbpca.impute(fit.model, x, sharded(OBSERVED, axis_type)).mean
    assert filled.sharding.is_equivalent_to(x.sharding, 2)
    assert_allclose(filled, vbpca.impute(jax.device_get(fit.model), X, OBSERVED).mean, atol=1e-4)


def test_a_stream_gives_the_same_fit_and_other_batch_lengths_compile_nothing(caplog):
    expected = vbpca.fit(X, 5, observed=OBSERVED)
    assert_same_fit(vbpca.fit_stream(batches_of(X, OBSERVED), 5), expected)
    cuts = list(itertools.pairwise([0, 300, 301, 301, 950, 1000]))
    with jax.log_compiles():
        ragged = vbpca.fit_stream(lambda: ((X[a:b], OBSERVED[a:b]) for a, b in cuts), 5)
    assert "Compiling" not in caplog.text
    assert_same_fit(ragged, expected)


def test_a_complete_stream_is_read_once():
    once = batches_of(X, None)()
    assert_same_fit(vbpca.fit_stream(lambda: once, 5), vbpca.fit(X, 5))


def test_a_stream_keeps_little_noise():
    x = low_rank(1000, 12, 3, noise=1e-4)
    assert_allclose(1 / vbpca.fit_stream(batches_of(x, None), 5).model.tau.mean, 1e-8, rtol=0.05)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, seen: (x[:, 1:], seen[:, 1:]), "batch 2: x has 11 columns, expected 12"),
        (lambda x, seen: (x + np.inf, seen), r"batch 2: x\[0, 0\]"),
    ],
)
def test_a_bad_batch_is_named_and_the_fit_resumes_from_its_checkpoint(tmp_path, spoil, message):
    sweeps, path, good = [], tmp_path / "model", batches_of(X, OBSERVED)

    def batches():
        for index, batch in enumerate(good()):
            yield spoil(*batch) if index == 2 and len(sweeps) == 3 else batch

    with pytest.raises(ValueError, match=message):
        vbpca.fit_stream(batches, 5, callback=sweeps.append, checkpoint=path)
    assert [fit.n_iter for fit in sweeps] == [1, 2, 3]
    assert_array_equal(vbpca.load(path).w.mean, sweeps[-1].model.w.mean)
    resumed, whole = vbpca.fit_stream(good, 5, start=vbpca.load(path)), vbpca.fit_stream(good, 5)
    assert_same_fit(resumed, whole)
    assert resumed.n_iter < whole.n_iter


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([(X, None)], TypeError, "function"),
        (lambda: [X], TypeError, "batch 0: expected a pair"),
        (lambda: [], ValueError, "no rows"),
        (lambda spent=iter([(X, OBSERVED)]): spent, ValueError, "fresh iterator"),  # noqa: B008
        (batches_of(line() + np.array([0, 1.7e9, 0, 0]), None, 7), ValueError, "column 1 .* erase"),
    ],
)
def test_bad_streams(batches, error, message):
    with pytest.raises(error, match=message):
        vbpca.fit_stream(batches, 5)
