"""A model as one file: a NumPy .npz archive of named arrays, with a version and no pickle."""

import math
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.vbpca._inputs import require_model
from gaussjax.vbpca.model import Model, Prior

FORMAT = "gaussjax.vbpca"
VERSION = 1

_MOST_INFLATED_BYTES = 2**27  # `save` does not compress, but someone else may have
_LONGEST_LABEL = 1024  # bytes

Shape = tuple[int, ...]


def save(path: str | os.PathLike[str], model: Model) -> None:
    """Write `model` to exactly `path`. A file already there stays whole until the new one is."""
    require_model("model", model)
    arrays = {name: np.asarray(leaf) for name, leaf in _named_leaves(model).items()}
    _require_sound(arrays)
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, allow_pickle=False, format=FORMAT, version=VERSION, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Model:
    """Read a model that `save` wrote; any other file raises `ValueError`.

    If it was saved in float64 and JAX has that switched off, its arrays are NumPy's.
    """
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if _label(archive, "format") != FORMAT:
                    raise ValueError("it is an archive of something else")
                if (version := _label(archive, "version")) == str(VERSION):
                    return _model_in(archive, os.fstat(file.fileno()).st_size)
        except Exception as error:  # the parsers raise a dozen kinds over damage
            raise ValueError(
                f"{path} is truncated, damaged or not a VBPCA model: {error}"
            ) from None
    raise ValueError(f"{path} has format version {version}; this gaussjax reads {VERSION}")


def _label(archive: zipfile.ZipFile, name: str) -> str | None:
    is_there = f"{name}.npy" in archive.namelist()
    if not is_there or archive.getinfo(f"{name}.npy").file_size > _LONGEST_LABEL:
        return None
    _header(archive, name)
    return str(_array(archive, name))


def _model_in(archive: zipfile.ZipFile, file_size: int) -> Model:
    """No array is read until every name, shape and size is known to be right."""
    if sum(member.file_size for member in archive.infolist()) > max(
        file_size, _MOST_INFLATED_BYTES
    ):
        raise ValueError(f"its arrays claim more than the {file_size} bytes that it has")
    layout = _layout(*(_header(archive, name)[0] for name in ("w.mean", "w.cov", "tau.rate")))
    shapes = _named_leaves(layout)
    expected = [f"{name}.npy" for name in ("format", "version", *shapes)]
    if sorted(archive.namelist()) != sorted(expected):
        raise ValueError(f"it lacks or adds {sorted(set(archive.namelist()) ^ set(expected))[:5]}")
    headers = {name: _header(archive, name) for name in shapes}
    for name, (shape, dtype) in headers.items():
        if shape != shapes[name].shape or dtype.kind != "f" or dtype.itemsize not in (4, 8):
            raise ValueError(f"{name} is {dtype} of shape {shape}")
    dtype = np.result_type(*(dtype for _, dtype in headers.values())).newbyteorder("=")
    arrays = {name: _array(archive, name).astype(dtype, copy=False) for name in shapes}
    _require_sound(arrays)
    model = jax.tree.unflatten(jax.tree.structure(layout), arrays.values())
    return jax.device_put(model) if jax.dtypes.canonicalize_dtype(dtype) == dtype else model


def _header(archive: zipfile.ZipFile, name: str) -> tuple[Shape, np.dtype]:
    """It must account for the whole member, as only reading to the end tests the checksum."""
    with archive.open(f"{name}.npy") as member:
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} is not an array as NumPy writes it")
        shape, _, dtype = npy.read_array_header_1_0(member)
        size = member.tell() + math.prod(shape) * dtype.itemsize
    if size != archive.getinfo(f"{name}.npy").file_size:
        raise ValueError(f"{name} does not hold the {dtype} of shape {shape} that it declares")
    return shape, dtype


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        return npy.read_array(member, allow_pickle=False)


def _layout(w_mean: Shape, w_cov: Shape, tau: Shape) -> Model:
    """A model of shapes alone, as these three suggest."""
    if len(w_mean) != 2 or 0 in w_mean:
        raise ValueError(f"w.mean has shape {w_mean}")
    d, q = w_mean

    def of(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.float32)

    noise, broad = of(d) if tau else of(), Gamma._of(of(), of())
    return Model(
        w=Gaussian._of(of(d, q), of(1 if w_cov[:1] == (1,) else d, q, q)),
        mu=DiagonalGaussian._of(of(d), of(d)),
        alpha=Gamma._of(of(q), of(q)),
        tau=Gamma._of(noise, noise),
        prior=Prior(of(d), noise, of(), broad, broad),
        counts=of(d),
    )


def _named_leaves(model: Model) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in leaves}


def _require_sound(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"the model's {name} is not finite in {array.dtype}")
        if name.endswith(("concentration", "rate", "scale", "precision")) and (array <= 0).any():
            raise ValueError(f"the model's {name} is not positive")
        if name in ("mu.variance", "counts") and (array < 0).any():
            raise ValueError(f"the model's {name} is negative")
    cov = arrays["w.cov"]
    deviations = np.sqrt(np.abs(np.linalg.diagonal(cov)))
    bounds = deviations[..., None] * deviations[..., None, :]
    if (np.linalg.diagonal(cov) < 0).any() or (np.abs(cov + cov.mT) > 2.1 * bounds).any():
        raise ValueError("the model's w.cov is not a covariance")
