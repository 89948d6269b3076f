"""The libraries that users would otherwise write against, behind one small interface."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits


class Peer:
    """Batched linear algebra by Cholesky factors and triangular solves."""

    name: str
    xp: Any
    differentiates = True

    def formulas(self, case: Any) -> list[Callable[..., Any]]:
        """The ways in which this peer can do the job of a `Case`."""
        can_do = self.differentiates or not case.gradient
        return [functools.partial(case.by_hand, self)] if can_do else []

    def cholesky(self, a: Any) -> Any:
        return self.xp.linalg.cholesky(a)

    def solve_lower(self, lower: Any, b: Any, transpose: bool = False) -> Any:
        raise NotImplementedError

    def halves(self, a: Any, b: Any) -> tuple[Any, Any, Callable[[], Any]]:
        """U and V with UᵀV = bᵀa⁻¹b, and a function that gives log det a."""
        lower = self.cholesky(a)
        whitened = self.solve_lower(lower, b)
        return whitened, whitened, lambda: self.logdet(lower)

    def solve(self, a: Any, b: Any) -> tuple[Any, Callable[[], Any]]:
        lower = self.cholesky(a)
        x = self.solve_lower(lower, self.solve_lower(lower, b), transpose=True)
        return x, lambda: self.logdet(lower)

    def inverse(self, a: Any) -> Any:
        root = self.halves(a, self.xp.broadcast_to(self.eye(a), a.shape))[0]
        return root.mT @ root

    def logdet(self, lower: Any) -> Any:
        return 2 * self.xp.log(abs(lower.diagonal(0, -2, -1))).sum(-1)

    def triangularise(self, rows: Any) -> Any:
        return self.xp.linalg.qr(rows.mT, mode="r").mT

    def eye(self, a: Any) -> Any:
        return self.xp.eye(a.shape[-1], dtype=a.dtype)

    def normal(self, like: Any) -> Any:
        raise NotImplementedError

    def variants(self, function: Callable[..., Any], arrays: Any, gradient: bool) -> list[Any]:
        """Calls without arguments, one for each setting worth trying."""
        raise NotImplementedError

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)


class StockJax(Peer):
    name, xp = "JAX", jnp

    def cholesky(self, a: Any) -> Any:
        return jax.lax.linalg.cholesky(a, symmetrize_input=False)

    def solve_lower(self, lower: Any, b: Any, transpose: bool = False) -> Any:
        return jax.lax.linalg.triangular_solve(
            lower, b, left_side=True, lower=True, transpose_a=transpose
        )

    def normal(self, like: Any) -> Any:
        return jax.random.normal(jax.random.key(0), like.shape, like.dtype)

    def variants(self, function: Callable[..., Any], arrays: Any, gradient: bool) -> list[Any]:
        def exact(*arrays: Any) -> Any:
            with jax.default_matmul_precision("highest"):
                return function(*arrays)

        compiled = jax.jit(jax.value_and_grad(exact, (0, 1)) if gradient else exact)
        on_device = jax.device_put(arrays)
        return [lambda: compiled(*on_device)]


class Elimination(StockJax):
    """Plain `jnp` without LAPACK: one rank-one update of the whole batch for each given value."""

    name = "jnp"

    def formulas(self, case: Any) -> list[Callable[..., Any]]:
        return list(case.by_elimination)


class NumPy(Peer):
    """It has no batched triangular solve, so one LU solve is its quickest route."""

    name, xp, differentiates = "NumPy", np, False

    def solve_lower(self, lower: Any, b: Any, transpose: bool = False) -> Any:
        return np.linalg.solve(lower.mT if transpose else lower, b)

    def halves(self, a: Any, b: Any) -> tuple[Any, Any, Callable[[], Any]]:
        return b, *self.solve(a, b)

    def solve(self, a: Any, b: Any) -> tuple[Any, Callable[[], Any]]:
        return np.linalg.solve(a, b), lambda: np.linalg.slogdet(a).logabsdet

    def inverse(self, a: Any) -> Any:
        return np.linalg.inv(a)

    def normal(self, like: Any) -> Any:
        return np.random.default_rng(0).standard_normal(like.shape, like.dtype)

    def variants(self, function: Callable[..., Any], arrays: Any, gradient: bool) -> list[Any]:
        def on_one_thread() -> Any:
            with threadpool_limits(1, "blas"):
                return function(*arrays)

        return [lambda: function(*arrays), on_one_thread]


class PyTorch(Peer):
    name = "PyTorch"

    def __init__(self) -> None:
        self.xp = importlib.import_module("torch")
        self.device = "cuda" if self.xp.cuda.is_available() else "cpu"
        self.threads = self.xp.get_num_threads()

    def cholesky(self, a: Any) -> Any:
        return self.xp.linalg.cholesky_ex(a).L  # `cholesky` would wait for a GPU to check it

    def solve_lower(self, lower: Any, b: Any, transpose: bool = False) -> Any:
        triangle = lower.mT if transpose else lower
        return self.xp.linalg.solve_triangular(triangle, b, upper=transpose)

    def triangularise(self, rows: Any) -> Any:
        return self.xp.linalg.qr(rows.mT, mode="r").R.mT

    def eye(self, a: Any) -> Any:
        return self.xp.eye(a.shape[-1], dtype=a.dtype, device=a.device)

    def normal(self, like: Any) -> Any:
        return self.xp.randn_like(like)

    def variants(self, function: Callable[..., Any], arrays: Any, gradient: bool) -> list[Any]:
        tensors = [self.xp.tensor(x, device=self.device) for x in arrays]
        for tensor in tensors[:2]:
            tensor.requires_grad_(gradient)

        def call(threads: int) -> Any:
            self.xp.set_num_threads(threads)
            result = function(*tensors)
            if gradient:
                result = result, self.xp.autograd.grad(result, tensors[:2])
            if self.device == "cuda":
                self.xp.cuda.synchronize()
            return result

        settings = {1, self.threads} if self.device == "cpu" else {self.threads}
        return [functools.partial(call, threads) for threads in settings]

    def to_numpy(self, x: Any) -> np.ndarray:
        return x.detach().cpu().numpy()


def installed() -> list[Peer]:
    torch = [PyTorch()] if importlib.util.find_spec("torch") else []
    return [StockJax(), Elimination(), NumPy(), *torch]
