"""Native kernels touch nothing outside their buffers. A stray access here ends the process."""

import ctypes
import functools
import mmap
import threading

import jax
import llvmlite.binding as llvm
import numpy as np
import pytest

import gaussjax as gj
from gaussjax._fusion.ir.program import shape_of
from gaussjax._fusion.llvm.cpu import jit, native
from tests.compiler.routes import MACHINES, planned_for
from tests.helpers import assert_close, covariances, exhaustive
from tests.operations import actual, expected, random_inputs

LONGEST = 3 * 16  # three of the widest vectors


def guarded(array, at_end):
    """A copy with a forbidden page right after its last byte, or right before its first."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in 0, room + mmap.PAGESIZE:
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@functools.cache
def task_of(text):
    """The kernel's own function, without XLA around it, and the engine that holds it."""
    machine = jit.Host.machine(jit.host)
    code = jit.object_code(text.replace("internal void @task", "void @task"), machine)
    target = llvm.Target.from_triple(machine.triple).create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    return signature(engine.get_function_address("task")), engine


def run_guarded(kernel, arguments, at_end):
    """Results and scratch memory start as a pattern that depends on `at_end`."""
    filling = 0xFF if at_end else 0x01
    tasks, scratch_bytes, *rest = kernel.numbers.tolist()
    sizes, numbers = rest[: len(kernel.result_types)], rest[len(kernel.result_types) :]
    blank = [np.full(size, filling, np.uint8) for size in (*sizes, scratch_bytes)]
    *buffers, scratch = (guarded(x, at_end) for x in (*arguments, *blank))
    words = guarded(np.array([x.ctypes.data for x in buffers] + numbers), at_end)
    without_handler = kernel.text[: kernel.text.index("define ptr @handler")]
    for number in range(tasks):
        task_of(without_handler)[0](words.ctypes.data, number, scratch.ctypes.data)
    for copy, argument in zip(buffers, arguments, strict=False):
        np.testing.assert_array_equal(copy, argument)
    results = zip(buffers[len(arguments) :], kernel.result_types, strict=True)
    return [np.array(x.view(result.dtype)) for x, result in results]


def made_up(rng, batch, atom):
    shape, dtype = batch + shape_of(atom), atom.aval.dtype
    if dtype.kind != "f":  # indices far out of range too
        return rng.choice([0, 1, 2, -7, 2**30], shape).astype(dtype)
    is_square = len(shape) == len(batch) + 2 and shape[-1] == shape[-2]
    return (covariances(rng, batch, shape[-1]) if is_square else rng.random(shape)).astype(dtype)


def native_routes(function, *arguments):
    plans = gj.backends.explain(function, *arguments)
    return [route for plan in plans for route in plan.routes if route.tiling]


def check_bounds(function, *arguments):
    """Both placements must give the same, so all is written and no stale memory is used."""
    rng, routes = np.random.default_rng(0), native_routes(function, *arguments)
    for stage, _, tiling, *_ in routes:
        kernel = native.NativeKernel(stage, tiling)
        arrays = list(
            map(functools.partial(made_up, rng), stage.input_shapes, stage.program.inputs)
        )
        first, second = (run_guarded(kernel, arrays, at_end) for at_end in (False, True))
        for x, y in zip(first, second, strict=True):
            np.testing.assert_array_equal(x, y)
    return len(routes)


def masked(mean, cov, observed, indices):
    return gj.condition_masked(gj.Gaussian(mean, cov), 2 * mean, observed, return_log_prob=True)


def listed(mean, cov, observed, indices):
    return jax.vmap(gj.condition)(gj.Gaussian(mean, cov), indices, mean[:, :2])


def triangular(mean, cov, observed, indices):
    return gj.marginal(gj.CholeskyGaussian(mean, cov), [2, 0])


def shared_gradient(mean, cov, observed, indices):
    return jax.grad(lambda a: gj.log_prob(gj.Gaussian(mean, a), 2 * mean, observed).sum())(cov[0])


def types(batch, d, dtype):
    kinds = [((d,), dtype), ((d, d), dtype), ((d,), bool), ((2,), "int32")]
    return [jax.ShapeDtypeStruct((batch, *shape), kind) for shape, kind in kinds]


@pytest.mark.parametrize(
    ("function", "d", "dtype", "machine"),
    [
        (masked, 3, "float32", "AVX-512"),
        (masked, 17, "float32", "AVX-512"),
        (listed, 5, "float32", "AVX2"),
        (shared_gradient, 3, "float64", "AVX-512"),
        (triangular, 35, "float64", "AArch64"),
        exhaustive(listed, 33, "float64", "AVX-512"),
        exhaustive(shared_gradient, 33, "float32", "AVX2"),
    ],
)
def test_every_batch_length_stays_in_bounds(function, d, dtype, machine, x64):
    lanes = MACHINES[machine].vector_bytes // np.dtype(dtype).itemsize
    with planned_for(machine), gj.backends.use("tiled"):
        for batch in range(1, 3 * lanes + 2):
            assert check_bounds(function, *types(batch, d, dtype))


@pytest.mark.parametrize("d", [3, exhaustive(17)])
def test_every_batch_length_is_right(d):
    inputs, observed = random_inputs("covariance", LONGEST + 1, d)
    wanted = expected("condition_masked", inputs, observed)
    function = jax.jit(actual("condition_masked"))
    for batch in range(LONGEST + 2):
        given, answer = jax.tree.map(
            lambda x, n=batch: np.asarray(x)[:n], ((inputs, observed), wanted)
        )
        assert_close(function(*given), answer)


@pytest.mark.parametrize("d", [9, 12, 256])
def test_the_longest_straight_line_and_the_largest_matrices_need_little_stack(d, x64):
    """XLA's workers have at least 512 kB, on every system."""
    results = []
    with gj.backends.use("tiled"):
        routes = native_routes(masked, *types(8, d, "float64"))
    assert [route.backend for route in routes] == [gj.backends.chosen(d)]
    stage, _, tiling, *_ = routes[0]
    kernel, rng = native.NativeKernel(stage, tiling), np.random.default_rng(0)
    arrays = list(map(functools.partial(made_up, rng), stage.input_shapes, stage.program.inputs))
    wanted = run_guarded(kernel, arrays, True)
    usual = threading.stack_size(2**17)
    thread = threading.Thread(target=lambda: results.extend(run_guarded(kernel, arrays, True)))
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert_close(tuple(results), tuple(wanted), 0)
