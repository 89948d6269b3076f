from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gaussjax import vbpca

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
    ],
)
def test_altered_files(tmp_path, changes, message):
    with np.load(VERSION_1) as archive:
        np.savez(tmp_path / "model.npz", **dict(archive) | changes)
    with pytest.raises(ValueError, match=message):
        vbpca.load(tmp_path / "model.npz")
