"""CuPy's own memory classes over the simulated driver. Only its current stream is a stand-in."""

import ctypes
import gc
import importlib
import os
import threading
import warnings
import weakref

import pytest

import cupool
from simulated_gpu import Stream, machine, simulated
from simulated_torch import allocate

pytestmark = [simulated, pytest.mark.needs("cupy")]

MIB = 2**20


class Default:
    ptr = 0


streams = [Default]  # The last is the current one.


def cupy_on_cupool(**options):
    import cupy

    cupy.cuda.get_current_stream = lambda device=-1: streams[-1]
    cupool.cupy.install(**options)
    return cupy


def slowly_filled(cupy, gpu, stream):
    memory = cupy.cuda.alloc(MIB)
    gpu.keep_busy(stream), gpu.fill(stream, memory.ptr, MIB, 1)
    return memory


def test_it_needs_none_of_cupys_private_hooks():
    for name in ("cupy.cuda.stream", "cupy_backends.cuda.stream"):
        del importlib.import_module(name).__pyx_capi__
    with machine(gpus=2) as gpu:
        cupy = cupy_on_cupool()
        gpu.set_device(1)
        memory, empty = cupy.cuda.alloc(700), cupy.cuda.alloc(0)
        assert (memory.device_id, memory.mem.size, empty.ptr) == (1, 700, 0)
        assert cupool.statistics(1).live_bytes == 1024
        del memory
        assert cupool.statistics(1).live_bytes == 0


def test_memory_keeps_its_stream_alive_and_is_freed_on_it():
    with machine() as gpu:
        cupy = cupy_on_cupool()
        streams.append(Stream(gpu))
        cycle = [streams[-1], slowly_filled(cupy, gpu, streams[-1])]
        cycle.append(cycle)
        watch = weakref.ref(streams.pop())
        del cycle
        gc.collect()
        assert watch() is None
        slowly_filled(cupy, gpu, 1)


def test_a_thread_does_not_take_an_ended_threads_default_stream_for_its_own():
    with machine() as gpu:
        cupy = cupy_on_cupool()
        Default.ptr, kept = 2, []

        def replace():
            gpu.set_device(0)
            kept.clear()
            kept.append(slowly_filled(cupy, gpu, 2))

        for _ in range(3):
            thread = threading.Thread(target=replace)
            thread.start(), thread.join()
        assert cupool.statistics().allocations == 3


def test_pinned_memory_is_reused_only_after_the_stream_that_is_current_at_its_free():
    with machine() as gpu:
        cupy, reader = cupy_on_cupool(), Stream(gpu)
        memory = cupy.cuda.alloc_pinned_memory(MIB)
        assert (len(memoryview(memory)), int(memory.mem)) == (MIB, memory.ptr)
        gpu.keep_busy(reader), gpu.fill(reader, memory.ptr, MIB, 1)
        streams.append(reader)
        del memory
        gpu.fill(None, cupy.cuda.alloc_pinned_memory(MIB).ptr, MIB, 2)


def test_exhaustion_collects_cycles_and_then_raises_cupys_error():
    with machine():
        cupy = cupy_on_cupool(max_pool_size=64 * MIB)
        gc.disable()
        cycle = [cupy.cuda.alloc(48 * MIB)]
        cycle.append(cycle)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=r"48\.0 MiB live"):
            cupy.cuda.alloc(32 * MIB)
        del cycle
        assert cupy.cuda.alloc(32 * MIB).ptr


def test_no_driver_call_that_can_block_is_made_with_the_gil():
    with machine() as gpu:
        cupy = cupy_on_cupool()
        gpu.watch_gil(ctypes.pythonapi.PyGILState_Check)
        for size in (1, 100 * MIB) * 3:
            cupy.cuda.alloc(size), cupy.cuda.alloc_pinned_memory(size)
        assert (gpu.blocking_calls(True), gpu.blocking_calls(False) > 0) == (0, True)


def test_exhausted_pinned_memory_raises_what_cupys_uploads_catch():
    with machine() as gpu:
        cupy = cupy_on_cupool()
        cupy.cuda.alloc_pinned_memory(1)
        gpu.exhaust(b"cuMemAllocFromPoolAsync")
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match=r"requested 64\.0 MiB") as caught:
            cupy.cuda.alloc_pinned_memory(64 * MIB)
        assert caught.value.status == 2
        assert isinstance(caught.value, cupy.cuda.memory.OutOfMemoryError)


@pytest.mark.parametrize(
    ("gpus", "peer_access", "obstacle", "backing"),
    [
        (1, False, None, "pages"),
        (2, True, None, "pages"),
        (2, False, None, "plain"),
        (2, False, "the environment", "pages"),
        (2, False, "an earlier pool", "pages"),
    ],
)
def test_gpus_without_peer_access_get_plain_memory_or_a_warning(gpus, peer_access, obstacle, backing):
    if obstacle == "the environment":
        os.environ["CUPOOL_BACKING"] = "pages"
    with machine(gpus=gpus, peer_access=peer_access) as gpu, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        if obstacle == "an earlier pool":
            allocate(1)
        cupy = cupy_on_cupool()
        for device in [*range(gpus)] * 2:
            gpu.set_device(device)
            cupy.cuda.alloc(1)
        assert cupool.backing(0) == backing
        assert ["no peer access" in str(warning.message) for warning in seen] == [True] * bool(obstacle)
