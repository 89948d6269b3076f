"""The code that every kernel shares: it answers XLA's call, and spreads tasks over XLA's threads.

Workers take tasks from a counter, and the last to finish one completes a future. No thread ever
waits for another, so calls cannot deadlock however they nest, and no Python runs in a call.
"""

import ctypes
import mmap
from typing import Any

import numpy as np

from gaussjax._fusion.llvm.builder import Function, Module
from gaussjax._fusion.llvm.cpu import ffi
from gaussjax._fusion.llvm.cpu.ffi import Record
from gaussjax._fusion.llvm.memory import CACHE_LINE
from gaussjax._fusion.llvm.values import BYTE, INDEX, INT32, POINTER, Value

_LAUNCH = "gaussjax_launch"
_NO_MEMORY = np.frombuffer(b"gaussjax could not allocate scratch memory\0", BYTE)

# After it come the addresses of the call's buffers, then a copy of its one attribute. That is an
# array of integers: the number of tasks, the bytes of scratch memory and of each result, and
# the kernel's own.
_Job = ffi.structure(
    "Job",
    **dict.fromkeys(["api", "future", "task"], ctypes.c_void_p),
    **dict.fromkeys(
        ["tasks", "scratch_bytes", "taken", "done", "failed", "holders"], ctypes.c_int64
    ),
)
_WORD = 8
_HUGE_PAGE = 2**21


def define_handler(module: Module, task: Function) -> None:
    """Make `task(words, number, scratch)` callable by XLA; the words are those after a job."""
    code = module.function("handler", POINTER, returns="ptr", is_public=True)
    code.finish(code.call(_LAUNCH, [*code.parameters, task.address], POINTER))


def module() -> Module:
    module = Module()
    work = module.function("work", POINTER)
    _work(work)
    _launch(module.function(_LAUNCH, POINTER, POINTER, returns="ptr", is_public=True), work)
    return module


def _launch(code: Function, work: Function) -> None:
    frame, null = Record(ffi.CallFrame, code.parameters[0]), code.constant(0, POINTER)
    _answer_if_asked_for_metadata(code, frame)
    api, context = frame["api"], frame["ctx"]
    job = _new_job(code, frame)
    with code.when(
        job["tasks"] < 2
    ):  # no other thread could help, so nothing need outlive the call
        _take_tasks(code, job)
        has_failed = job["failed"] > 0
        code.call("free", [job.address])
        with code.when(has_failed):
            code.finish(_out_of_memory(code, api))
        code.finish(null)

    threads = code.on_stack(_WORD)
    threads.store(code.constant(1, INDEX))
    error, _ = ffi.call(code, api, "ThreadPool_NumThreads", ctx=context, num_threads=threads)
    _ignore(code, api, error)  # without a pool, this thread does everything
    future = ffi.call(code, api, "Future_Create", future=0)[1]["future"]
    job.update(future=future)
    frame.update(future=future)
    for _ in code.range(1, code.smaller(threads.load(INDEX), job["tasks"])):
        _add(job, "holders", 1)
        fields = {"ctx": context, "task": work.address, "data": job.address}
        error, _ = ffi.call(code, api, "ThreadPool_Schedule", **fields)
        with code.when(_is_set(error)):
            _add(job, "holders", -1)
        _ignore(code, api, error)
    code.call(work.address, [job.address])
    code.finish(null)


def _answer_if_asked_for_metadata(code: Function, frame: Record) -> None:
    extension = Record(ffi.MetadataExtension, frame["extension_start"])
    with code.when(_is_set(extension.address)):
        kind = extension["extension_base"]["type"]
        with code.when(code.binary("eq", kind, ffi.METADATA_EXTENSION)):
            metadata = Record(ffi.Metadata, extension["metadata"])
            major, minor = ffi.VERSION
            metadata["api_version"].update(major_version=major, minor_version=minor)
            metadata.update(traits=0)
            code.finish(code.constant(0, POINTER))


def _new_job(code: Function, frame: Record) -> Record:
    """XLA may reuse its frame once the handler returns, so workers get a copy of what they need."""
    attribute = Record(ffi.Array, frame["attrs"]["attrs"].load(POINTER))
    numbers, arguments, results = attribute["data"], frame["args"], frame["rets"]
    size = ctypes.sizeof(_Job) + _WORD * (arguments["size"] + results["size"] + attribute["size"])
    job = Record(_Job, code.call("malloc", [size], POINTER))
    with code.when(_is_set(job.address) ^ 1):
        code.finish(_out_of_memory(code, frame["api"]))
    job.update(api=frame["api"], task=code.parameters[1], taken=0, done=0, failed=0, holders=1)
    job.update(tasks=numbers.load(INDEX), scratch_bytes=numbers.offset(_WORD).load(INDEX))
    words = _words(job)
    for count, buffers in (
        (arguments["size"], arguments["args"]),
        (results["size"], results["rets"]),
    ):
        for i in code.range(0, count):
            buffer = Record(ffi.Buffer, buffers.offset(_WORD * i).load(POINTER))
            words.offset(_WORD * i).store(buffer["data"])
        words = words.offset(_WORD * count)
    sizes, first = numbers.offset(2 * _WORD), results["size"] + 2
    for i in code.range(0, results["size"]):
        start = _words(job).offset(_WORD * (arguments["size"] + i)).load(POINTER)
        _ask_for_huge_pages(code, start, sizes.offset(_WORD * i).load(INDEX))
    for i in code.range(first, attribute["size"]):
        words.offset(_WORD * (i - first)).store(numbers.offset(_WORD * i).load(INDEX))
    return job


def _ask_for_huge_pages(code: Function, start: Value, size: Value) -> None:
    """Large results are fresh memory, whose small pages take longer to map than to fill."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with code.when(size >= 2 * _HUGE_PAGE):
            skipped = -start.cast("ptrtoint", INDEX) & (_HUGE_PAGE - 1)
            advice = code.constant(mmap.MADV_HUGEPAGE, INT32)
            code.call(
                "madvise", [start.offset(skipped), (size - skipped) & -_HUGE_PAGE, advice], INT32
            )


def _work(code: Function) -> None:
    job = Record(_Job, code.parameters[0])
    api, count = job["api"], _take_tasks(code, job)
    with code.when((count > 0) & (_add(job, "done", count) + count >= job["tasks"])):
        has_failed = job["failed"] > 0
        with code.when(has_failed):
            error = _out_of_memory(code, api)
            ffi.call(code, api, "Future_SetError", future=job["future"], error=error)
        with code.when(has_failed ^ 1):
            ffi.call(code, api, "Future_SetAvailable", future=job["future"])
    with code.when(_add(job, "holders", -1) <= 1):
        code.call("free", [job.address])


def _take_tasks(code: Function, job: Record) -> Value:
    """Run tasks until none is left, and count them."""
    count = code.on_stack(_WORD)
    count.store(code.constant(0, INDEX))
    memory = code.call("malloc", [job["scratch_bytes"] + CACHE_LINE], POINTER)
    scratch = memory.offset(-memory.cast("ptrtoint", INDEX) & (CACHE_LINE - 1))
    with code.forever() as leave_if:
        number = _add(job, "taken", 1)
        leave_if(number >= job["tasks"])
        with code.when(_is_set(memory)):
            code.call(job["task"], [_words(job), number, scratch])
        with code.when(_is_set(memory) ^ 1):
            _add(job, "failed", 1)
        count.store(count.load(INDEX) + 1)
    code.call("free", [memory])
    return count.load(INDEX)


def _words(job: Record) -> Value:
    return job.address.offset(ctypes.sizeof(_Job))


def _add(job: Record, counter: str, amount: Any) -> Value:
    """Atomically; it gives the value from before."""
    amount = job.address.code.widened(amount, INDEX, 1)
    return amount.like(f"atomicrmw add {job.address_of(counter)}, {amount} acq_rel")


def _is_set(pointer: Value) -> Value:
    return pointer.code.binary("ne", pointer, 0)


def _out_of_memory(code: Function, api: Value) -> Value:
    fields = {"message": code.table(_NO_MEMORY), "errc": ffi.RESOURCE_EXHAUSTED}
    return ffi.call(code, api, "Error_Create", **fields)[0]


def _ignore(code: Function, api: Value, error: Value) -> None:
    with code.when(_is_set(error)):
        ffi.call(code, api, "Error_Destroy", error=error)
