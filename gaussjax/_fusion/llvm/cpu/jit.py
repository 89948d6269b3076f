"""Compiles LLVM IR for this machine and hands it to XLA. Only this file imports llvmlite."""

import ctypes
import functools
import hashlib
import threading
import warnings
from typing import Any, NamedTuple

import jax

from gaussjax._fusion.llvm.cpu import runtime

# Code is never unloaded, since XLA may still call it. Each kernel takes a few of the 65,530
# memory mappings that Linux allows a process.
MOST_KERNELS = 4096


class Machine(NamedTuple):
    """A processor as LLVM names it, with features such as "+avx2,+fma"."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512bw") else 32 if self._has("avx") else 16

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and not self._has("avx512bw") else 32

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


class NativeCodeError(RuntimeError):
    """Native code could not be built or loaded."""


def _llvm() -> Any:
    import llvmlite.binding  # noqa: PLC0415 - slow to import, and GPU users never need it

    return llvmlite.binding


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm = _llvm()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.name, machine.features, opt=1, jit=True)


def object_code(text: str, machine: Machine) -> bytes:
    with _llvm().create_context() as context, _llvm().parse_assembly(text, context) as module:
        target = _target_machine(machine)
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        return target.emit_object(module)


class Host:
    """This process's native code. After any failure it is switched off, with one warning."""

    def __init__(self) -> None:
        self._lock, self._has_failed = threading.RLock(), False
        self._loaded: set[str] = set()

    def machine(self) -> Machine | None:
        """None if there is to be no native code."""
        with self._lock:
            try:
                return None if self._has_failed else self._started[0]
            except Exception as error:
                self._give_up(error)
                return None

    def load(self, text: str) -> str:
        """Register the `handler` in `text` as a target of XLA's foreign calls, and give its name.

        The name depends on the text alone, so it also holds in JAX's persistent cache.
        """
        name = "gaussjax_" + hashlib.sha256(text.encode()).hexdigest()[:32]
        with self._lock:
            if name not in self._loaded:
                try:
                    self._register(name, text)
                except Exception as error:
                    self._give_up(error)
                    raise NativeCodeError from error
                self._loaded.add(name)
        return name

    def _register(self, name: str, text: str) -> None:
        if len(self._loaded) >= MOST_KERNELS:
            raise MemoryError(f"this process already holds {MOST_KERNELS} kernels")
        machine, engine = self._started
        named = text.replace("@handler(", f"@{name}(")
        _link(engine, object_code(named, machine))
        handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address(name))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")

    @functools.cached_property
    def _started(self) -> tuple[Machine, Any]:
        llvm = _llvm()
        llvm.check_jit_execution()
        features = llvm.get_host_cpu_features().flatten()
        machine = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
        own = _target_machine.__wrapped__(machine)  # an engine takes its machine for itself
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), own)
        # Never freed, not even at exit, when XLA's threads may still be running a kernel.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
        _link(engine, object_code(str(runtime.module()), machine))
        return machine, engine

    def _give_up(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            message = f"gaussjax cannot use native kernels, and will run more slowly: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _link(engine: Any, code: bytes) -> None:
    engine.add_object_file(_llvm().ObjectFileRef.from_data(code))
    engine.finalize_object()


host = Host()
