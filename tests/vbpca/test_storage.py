import io
import tracemalloc
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gaussjax import vbpca
from tests.vbpca.tables import line, low_rank, mask

VERSION_1 = Path(__file__).with_name("line-version-1.npz")


@pytest.fixture
def model():
    return vbpca.load(VERSION_1)


def test_a_version_1_file_still_imputes(model):
    filled = vbpca.impute(model, [[18, 0, 0, 72]], [[True, False, False, True]])
    assert_allclose(filled.mean, [[18, 36, 54, 72]], atol=0.05)


def test_a_round_trip_is_exact_and_writes_one_file(model, tmp_path):
    vbpca.save(tmp_path / "model", model)
    jax.tree.map(assert_array_equal, vbpca.load(str(tmp_path / "model")), model)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_failed_write_leaves_the_old_file(model, tmp_path, monkeypatch):
    def fail(file, **arrays):
        file.write(b"PK")
        raise OSError("disk full")

    path = tmp_path / "model"
    vbpca.save(path, model)
    with pytest.raises(ValueError, match="not finite"):
        vbpca.save(path, jax.tree.map(lambda x: x * np.nan, model))
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        vbpca.save(path, model)
    assert list(tmp_path.iterdir()) == [path]
    assert_array_equal(vbpca.load(path).w.mean, model.w.mean)


def test_truncated_and_foreign_files(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "model.npz"
    for content in [*(whole[:n] for n in range(0, len(whole), 211)), b"a,b\n1,2\n"]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not a VBPCA model"):
            vbpca.load(path)
    np.savez(path, other=np.zeros(3))
    with pytest.raises(ValueError, match="something else"):
        vbpca.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"counts": np.zeros(7)}, "counts"),
        ({"counts": np.array([{}], object)}, "damaged"),
        ({"tau.rate": -np.ones(4)}, "tau.rate is not positive"),
        ({"w.cov": -np.ones((1, 3, 3))}, "not a covariance"),
        ({"unused": np.zeros(3)}, "unused"),
    ],
)
def test_altered_files(tmp_path, changes, message):
    with np.load(VERSION_1) as archive:
        np.savez(tmp_path / "model.npz", **dict(archive) | changes)
    with pytest.raises(ValueError, match=message):
        vbpca.load(tmp_path / "model.npz")


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_no_flipped_bit_changes_the_model(model, tmp_path, stride):
    whole, path, refused = VERSION_1.read_bytes(), tmp_path / "model", 0
    for bit in range(0, 8 * len(whole), stride):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            found = vbpca.load(path)
        except ValueError:
            refused += 1
        else:
            assert all(jax.tree.leaves(jax.tree.map(np.array_equal, found, model)))
    assert refused > 4 * len(whole) // stride


def header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "head", "zeros"),
    [
        ("w.mean", header((10**6, 10**6)), 48),
        ("w.mean", b"no array", 0),
        ("counts", header((10**7,)), 4 * 10**7),
        ("format", header((10**7,)), 4 * 10**7),
        ("unused", header((10**7,)), 4 * 10**7),
        ("w.cov", header((4, 3000, 3000)), 144 * 10**6),
    ],
    ids=["declared", "no-array", "long", "long-label", "unused", "inflated"],
)
def test_a_bad_member_is_refused_before_it_is_allocated(tmp_path, name, head, zeros):
    with zipfile.ZipFile(VERSION_1) as source:
        members = {member: source.read(member) for member in source.namelist()}
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
        for member, content in (members | {f"{name}.npy": head + bytes(zeros)}).items():
            target.writestr(member, content)
    tracemalloc.start()
    with pytest.raises(ValueError, match="damaged or not a VBPCA model"):
        vbpca.load(tmp_path / "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_float64_is_loaded_whole_and_never_erased(tmp_path):
    x, observed = line() + np.array([0, 1.7e9, 0, 0]), mask(line())
    with jax.enable_x64():
        saved = jax.device_get(vbpca.fit(x, 3).model)
        vbpca.save(tmp_path / "far", saved)
        vbpca.save(tmp_path / "near", vbpca.fit(line(), 3).model)
    far, near = vbpca.load(tmp_path / "far"), vbpca.load(tmp_path / "near")
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), far, saved)
    for use in vbpca.impute, vbpca.transform, vbpca.step, lambda model, *_: vbpca.predictive(model):
        with pytest.raises(ValueError, match=r"column 1 of the model .* erase"):
            use(far, x, observed)
    assert_allclose(vbpca.impute(near, line(), observed).mean, line(), atol=0.05)


def test_an_interrupted_fit_leaves_a_checkpoint_no_worse(tmp_path):
    x, path = low_rank(300, 12, 3), tmp_path / "model"

    def interrupted(**options):
        with pytest.raises(ZeroDivisionError):
            vbpca.fit(x, observed=mask(x), checkpoint=path, callback=lambda _: 1 / 0, **options)
        return vbpca.elbo(vbpca.load(path), x, mask(x))

    first = interrupted(n_components=6)
    converged = vbpca.fit(x, 6, observed=mask(x), checkpoint=path).elbo
    assert first < converged
    for options in (
        {"n_components": 6},
        {"n_components": 1},
        {"n_components": 6, "noise": "diagonal"},
    ):
        assert_allclose(interrupted(**options), converged, rtol=1e-6)
    vbpca.fit(x, 1, observed=mask(x), checkpoint=path)
    assert vbpca.load(path).rank == 1
