"""A model as one file: a NumPy .npz archive of named arrays, with a version and no pickle."""

import os
import uuid
import zipfile
import zlib
from pathlib import Path

import jax
import numpy as np

from gaussjax.forms import DiagonalGaussian, Gaussian
from gaussjax.gamma import Gamma
from gaussjax.vbpca._inputs import require_model
from gaussjax.vbpca.model import Model, Prior

FORMAT = "gaussjax.vbpca"
VERSION = 1

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)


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
    """Read a model that `save` wrote."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if "format" not in archive or str(archive["format"]) != FORMAT:
                    raise ValueError("it is an archive of something else")
                arrays = dict(archive)
        except (*_DAMAGE, OSError, RuntimeError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a VBPCA model: {error}"
            ) from None
    if str(version := arrays.get("version")) != str(VERSION):
        raise ValueError(f"{path} has format version {version}; this gaussjax reads {VERSION}")
    try:
        return _assembled(arrays)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a usable VBPCA model: {error!r}") from None


def _named_leaves(model: Model) -> dict[str, jax.Array]:
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in leaves}


def _assembled(arrays: dict[str, np.ndarray]) -> Model:
    d, q = arrays["w.mean"].shape
    per_noise = (d,) if arrays["tau.rate"].ndim else ()

    def read(name: str, *shapes: tuple[int, ...]) -> jax.Array:
        if arrays[name].shape not in shapes or arrays[name].dtype.kind != "f":
            raise ValueError(f"{name} is {arrays[name].dtype} of shape {arrays[name].shape}")
        return jax.numpy.asarray(arrays[name])

    def gamma(name: str, shape: tuple[int, ...]) -> Gamma:
        return Gamma(read(f"{name}.concentration", shape), read(f"{name}.rate", shape))

    model = Model(
        w=Gaussian(read("w.mean", (d, q)), read("w.cov", (1, q, q), (d, q, q))),
        mu=DiagonalGaussian(read("mu.mean", (d,)), read("mu.variance", (d,))),
        alpha=gamma("alpha", (q,)),
        tau=gamma("tau", per_noise),
        prior=Prior(
            center=read("prior.center", (d,)),
            scale=read("prior.scale", per_noise),
            mean_precision=read("prior.mean_precision", ()),
            alpha=gamma("prior.alpha", ()),
            tau=gamma("prior.tau", ()),
        ),
        counts=read("counts", (d,)),
    )
    _require_sound(_named_leaves(model))
    return model


def _require_sound(arrays: dict) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"the model's {name} is not finite in {array.dtype}")
