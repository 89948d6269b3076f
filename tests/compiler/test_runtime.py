"""Native kernels among threads, processes and machines, and what happens when they fail."""

import ctypes
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax._fusion.llvm.cpu import ffi, jit, native, runtime
from tests.compiler.routes import MACHINES, planned_for
from tests.compiler.test_memory import (
    listed,
    masked,
    native_routes,
    shared_gradient,
    triangular,
    types,
)
from tests.helpers import assert_close, covariances

BATCH = 20_011  # enough for many tasks


@pytest.fixture(scope="module")
def matrices():
    return covariances(np.random.default_rng(0), (BATCH,), 6).astype("float32")


def test_calls_from_many_threads_while_others_compile(matrices):
    def job(number):
        d = 2 + number % 5
        a = (1 + number) * matrices[:, :d, :d]
        assert_close((1 + number) * gj.linalg.inverse(a), np.linalg.inv(matrices[:, :d, :d]))

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(job, range(36)))


def test_inside_scan_inside_shard_map(matrices):
    def three_inverses(a):
        return jax.lax.scan(lambda a, _: (gj.linalg.inverse(a), None), a, length=3)[0]

    a, mesh = matrices[:20_000], jax.sharding.Mesh(jax.devices(), ("batch",))
    sharded = jax.shard_map(
        three_inverses, mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch")
    )
    for function in three_inverses, sharded:
        assert "gaussjax_" in jax.jit(function).lower(a).as_text()
        assert_close(jax.jit(function)(a), np.linalg.inv(a))


PROGRAM = """
import hashlib, os, sys
if sys.argv[2] == "one core":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np, gaussjax as gj
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
rng = np.random.default_rng(0)
x, observed = rng.standard_normal((50_001, 5), "float32"), rng.random((50_001, 5)) < 0.7

@jax.jit
def slopes(cov, x, observed):
    slope = jax.grad(lambda cov: gj.log_prob(gj.Gaussian(0 * x[0], cov), x, observed).sum())
    return jax.lax.map(slope, cov)

cov = np.stack([np.eye(5) + 1] * 2)
results = {np.asarray(slopes(cov, x, observed)).tobytes() for _ in range(20)}
hits = sum("cache_hits" in event for event in events)
print(len(results), hashlib.sha256(min(results)).hexdigest(), hits)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the process's cores")
def test_a_second_process_on_one_thread_hits_the_cache_and_repeats_every_bit(tmp_path):
    def run(cores):
        command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PROGRAM, tmp_path, cores]
        return subprocess.run(command, check=True, capture_output=True, timeout=200).stdout.split()

    first, second, alone = run("all"), run("all"), run("one core")
    assert first[0] == b"1"
    assert first[:2] == second[:2] == alone[:2]
    assert (first[2], second[2]) == (b"0", b"1")


@pytest.mark.parametrize("machine", MACHINES)
def test_kernels_compile_for_each_processor(machine, x64):
    jobs = [(masked, 40, 4, "float32"), (listed, 40, 20, "float64"), (triangular, 1, 40, "float32")]
    texts = [str(runtime.module())]
    with planned_for(machine):
        for function, *sizes in [*jobs, (shared_gradient, 99, 14, "float32")]:
            routes = native_routes(function, *types(*sizes))
            texts += [native.NativeKernel(route.stage, route.tiling).text for route in routes]
    assert len(texts) > 4
    for text in texts:
        elf = jit.object_code(text, MACHINES[machine])
        assert (elf[:4], elf[18]) == (b"\x7fELF", 183 if machine == "AArch64" else 62)


@pytest.mark.parametrize("fault", ["no llvmlite", "no machine code", "too many kernels"])
def test_without_native_code_there_is_one_warning_and_the_right_answer(
    fault, matrices, monkeypatch
):
    monkeypatch.setattr(jit, "host", jit.Host())
    if fault == "no llvmlite":
        monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    else:
        assert jit.host.machine()
        monkeypatch.setattr(jit, "object_code" if fault == "no machine code" else "MOST_KERNELS", 0)
    a = matrices[:50]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.clear_caches()
        results = gj.linalg.inverse(a), gj.linalg.logdet(a)
        assert gj.backends.chosen(6) == "library"
    jax.clear_caches()
    assert ["cannot use native kernels" in str(warning.message) for warning in caught] == [True]
    assert_close(results, (np.linalg.inv(a), np.linalg.slogdet(a)[1]))


HEADER = Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"
# Older releases have these names for the same things.
RENAMED = {
    "ExecutionContext_Get": "InvokeContext_Get",
    "Extension_Base": "InternalExtension",
    "Error_GetMessage": "Error_GetDetails",
}


def header():
    text = re.sub(r"//.*|/\*(?s:.*?)\*/", "", HEADER.read_text())
    text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", r"void* \1;", text)
    return re.sub("|".join(RENAMED), lambda name: RENAMED[name[0]], text).replace("XLA_FFI_", "")


def declared(name):
    """The structure as the header has it. What is no pointer, size or structure is an enum."""
    body = re.search(rf"struct {name} {{(.*?)}}", header(), re.DOTALL)[1]
    fields = {}
    for kind, field in re.findall(r"([\w *]+?) (\w+);", body):
        kind = kind.strip()
        if "*" in kind or kind in ("size_t", "int64_t"):
            fields[field] = ctypes.c_int64
        else:
            fields[field] = declared(kind) if f"struct {kind} {{" in header() else ctypes.c_int32
    return ffi.structure(name, **fields)


def test_structures_match_the_header_of_jaxlib():
    named = [x for x in vars(ffi).values() if isinstance(x, type) and hasattr(x, "_fields_")]
    assert len(named) > 10
    for ours in [*named, *ffi.ARGUMENTS.values()]:
        theirs = declared(ours.__name__)
        for field, _ in ours._fields_:
            mine, true = getattr(ours, field), getattr(theirs, field)
            assert (mine.offset, mine.size) == (true.offset, true.size), (ours.__name__, field)
        assert ours in named or ctypes.sizeof(ours) == ctypes.sizeof(theirs)
    assert re.search(rf"Extension_Metadata = {ffi.METADATA_EXTENSION}\b", header())
    assert re.search(rf"RESOURCE_EXHAUSTED = {ffi.RESOURCE_EXHAUSTED}\b", header())
    assert re.search(rf"API_MAJOR {ffi.VERSION[0]}\b", header())
    assert int(re.search(r"API_MINOR (\d+)", header())[1]) >= ffi.VERSION[1]
