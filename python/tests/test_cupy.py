"""CuPy on cupool, alone and beside PyTorch."""

import gc
import pickle
import threading

import pytest

import cupool
import parties
from children import run_script

pytestmark = pytest.mark.gpu("cupy")

MIB = 2**20


def cupy_on_cupool(**options):
    import cupy

    cupool.cupy.install(**options)
    return cupy


def slow_copier(cupy):
    """Gives a function that copies one byte on the current stream, after about half a second."""
    kernel = parties.kernel("slow_copy")
    scratch = cupy.empty(1, cupy.uint8)
    kernel((1,), (1,), (scratch, scratch, cupy.int64(0)))
    cupy.cuda.runtime.deviceSynchronize()
    return lambda source, to: kernel((1,), (1,), (cupy.uintp(source), to, cupy.int64(10**9)))


def filled(cupy, mebibytes, value):
    array = cupy.empty(mebibytes * MIB, cupy.uint8)
    array.data.memset_async(value, array.nbytes)
    return array


def test_arrays_come_from_the_pool_and_empty_ones_take_nothing():
    cupy = cupy_on_cupool()
    arrays = [cupy.empty(size, cupy.uint8) for size in (0, 1, 700, 3 * MIB + 1)]
    assert {array.data.ptr % 512 for array in arrays} == {0}
    assert cupool.statistics().allocations == 3
    assert cupy._default_memory_pool.total_bytes() == 0
    del arrays
    assert cupool.statistics().live_bytes == 0


def test_arrays_from_before_the_install_stay_valid():
    import cupy

    early = filled(cupy, 1, 7)
    cupool.cupy.install()
    assert (early.copy().get() == 7).all()
    del early
    assert cupy.get_default_memory_pool().used_bytes() == 0


def test_an_array_is_freed_on_the_stream_that_allocated_it():
    cupy = cupy_on_cupool()
    slow_copy = slow_copier(cupy)
    with cupy.cuda.Stream(non_blocking=True):
        source, copy = filled(cupy, 8, 1), filled(cupy, 1, 0)
        slow_copy(source.data.ptr, copy)
    with cupy.cuda.Stream(non_blocking=True):
        address = source.data.ptr
        del source
        assert filled(cupy, 8, 2).data.ptr != address
    cupy.cuda.runtime.deviceSynchronize()
    assert copy.get()[0] == 1


def test_a_stream_in_a_reference_cycle_outlives_its_arrays():
    cupy = cupy_on_cupool()
    stream = cupy.cuda.Stream(non_blocking=True)
    live_at_its_end = []

    class Watch:
        def __del__(self):
            live_at_its_end.append(cupool.statistics().live_bytes)

    stream.watch = Watch()
    with stream:
        cycle = [stream, filled(cupy, 1, 1)]
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    assert live_at_its_end == [0]


def test_another_thread_can_free_an_array_of_a_per_thread_stream():
    cupy = cupy_on_cupool()
    slow_copy = slow_copier(cupy)
    with cupy.cuda.Stream.ptds:
        sources, copy = [filled(cupy, 8, 1)], filled(cupy, 1, 0)
        slow_copy(sources[0].data.ptr, copy)

    def free_and_reuse():
        with cupy.cuda.Stream.ptds:
            sources.clear()
            cupy.cuda.Stream.ptds.synchronize()
            filled(cupy, 8, 2)

    thread = threading.Thread(target=free_and_reuse)
    thread.start()
    thread.join()
    cupy.cuda.runtime.deviceSynchronize()
    assert copy.get()[0] == 1


def test_a_new_thread_can_allocate_first():
    cupy, arrays = cupy_on_cupool(), []
    thread = threading.Thread(target=lambda: arrays.append(cupy.empty(MIB, cupy.uint8)))
    thread.start()
    thread.join()
    arrays[0].fill(3)
    assert (arrays[0].min(), cupool.statistics().live_bytes >= MIB) == (3, True)


def test_pinned_memory_is_pinned_and_comes_from_the_pinned_pool():
    cupy = cupy_on_cupool()
    import cupyx

    host = cupyx.empty_pinned(MIB, cupy.uint8)
    assert cupy.cuda.runtime.pointerGetAttributes(host.ctypes.data).type == cupy.cuda.runtime.memoryTypeHost
    assert cupool.statistics(pinned=True).live_bytes == MIB
    filled(cupy, 1, 9).get(out=host)
    assert (host == 9).all()
    assert cupyx.empty_pinned(0).size == 0
    del host
    cupool.trim()
    assert cupool.statistics(pinned=True).reserved_bytes == 0


def test_pinned_memory_is_not_reused_while_the_current_stream_reads_it():
    cupy = cupy_on_cupool()
    import cupyx

    slow_copy = slow_copier(cupy)
    with cupy.cuda.Stream(non_blocking=True):
        host, copy = cupyx.empty_pinned(4096, cupy.uint8), filled(cupy, 1, 0)
        host[:] = 1
        slow_copy(host.ctypes.data, copy)
        del host
        cupyx.empty_pinned(4096, cupy.uint8)[:] = 2
        assert copy.get()[0] == 1


def test_an_upload_goes_on_without_pinned_memory_when_that_runs_out():
    cupy = cupy_on_cupool()
    import numpy

    from cupool import _cupy_memory

    def exhausted(size):
        """The host's own limit kills the process. test_cupy_simulated.py gets this error from a pool."""
        raise _cupy_memory.PinnedOutOfMemoryError("cupool: out of memory")

    cupy.cuda.set_pinned_memory_allocator(exhausted)
    with pytest.warns(cupy._util.PerformanceWarning, match="synchronous transfer"):
        assert cupy.asarray(numpy.arange(5)).sum().item() == 10


def test_a_captured_graph_keeps_its_temporaries():
    cupy = cupy_on_cupool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = filled(cupy, 8, 1)
        source + source + source  # Compiles the kernel.
        stream.begin_capture()
        result = source + source + source
        graph = stream.end_capture()
        cupool.trim()
        bystanders = [filled(cupy, 8, 9) for _ in range(8)]
        graph.launch()
        assert (result.get() == 3).all()
        assert all((array.get() == 9).all() for array in bystanders)


def test_exhaustion_raises_cupys_error_with_the_sizes_and_the_program_goes_on():
    cupy = cupy_on_cupool(max_pool_size=256 * MIB)
    cycle = [filled(cupy, 200, 1)]
    cycle.append(cycle)
    sizes = "requested 100.0 MiB with 200.0 MiB live"
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match=sizes) as caught:
        filled(cupy, 100, 2)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    gc.disable()
    del cycle
    assert filled(cupy, 100, 2)[-1:].get() == 2


@pytest.mark.gpu("torch")
def test_both_frameworks_share_one_pool():
    import torch

    cupool.torch.install(max_pool_size=256 * MIB)
    cupy = cupy_on_cupool()
    tensor = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")
    address = tensor.data_ptr()
    with pytest.raises(MemoryError):
        filled(cupy, 200, 1)
    del tensor
    array = filled(cupy, 200, 1)
    assert array.data.ptr == address
    assert cupool.statistics().live_bytes == 200 * MIB
    assert torch.from_dlpack(array).max() == 1


def test_a_program_ends_cleanly_with_arrays_alive():
    script = """
        import cupool, cupy, cupyx
        cupool.cupy.install()
        host = cupyx.zeros_pinned(1000)
        with cupy.cuda.Stream():
            device = cupy.asarray(host)
            print(device.get().sum())
    """
    assert run_script(script) == "0.0\n"


def test_an_array_that_a_second_stream_reads_after_its_free_goes_to_no_third():
    cupy = cupy_on_cupool()
    copy_slowly = slow_copier(cupy)
    own, side, third = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    with own:
        source, copy = filled(cupy, 256, 1), filled(cupy, 1, 0)
    own.synchronize()
    with side:
        copy_slowly(source.data.ptr, copy)
    del source
    with third:
        usurpers = [filled(cupy, 256, 2) for _ in range(2)]
    cupy.cuda.runtime.deviceSynchronize()
    assert copy.get()[0] == 1
    with third:
        usurpers.append(filled(cupy, 256, 2))
    assert cupool.statistics().reserved_bytes < 800 * MIB


def test_a_replay_spoils_no_array_with_its_streams_scratch_that_was_freed():
    cupy = cupy_on_cupool()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        scratch = filled(cupy, 128, 1)
        stream.begin_capture()
        scratch.data.memset_async(5, scratch.nbytes)
        graph = stream.end_capture()
    del scratch
    stream.synchronize()
    victims = [filled(cupy, 128, 0) for _ in range(2)]
    graph.launch()
    assert [victim.get().max() for victim in victims] == [0, 0]


def test_a_miss_on_another_thread_leaves_a_capture_intact():
    cupy = cupy_on_cupool()
    stream, other = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    result = filled(cupy, 1, 0)
    stream.begin_capture()
    filled(cupy, 256, 1)

    def allocate():
        with other:
            filled(cupy, 256, 2)

    thread = threading.Thread(target=allocate)
    thread.start(), thread.join()
    result.data.memset_async(7, result.nbytes, stream)
    stream.end_capture().launch()
    assert result.get().min() == 7


def test_an_array_can_outlive_its_external_stream():
    cupy = cupy_on_cupool()
    handle = cupy.cuda.runtime.streamCreate()
    with cupy.cuda.ExternalStream(handle):
        array = filled(cupy, 64, 1)
    cupy.cuda.runtime.streamDestroy(handle)
    del array
    cupool.trim()
    assert cupool.statistics().reserved_bytes == 0


def test_the_default_pool_answers_for_cupool(monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(128 * MIB))
    cupy = cupy_on_cupool()
    pool = cupy.get_default_memory_pool()
    kept, _ = filled(cupy, 32, 1), filled(cupy, 64, 1).nbytes
    assert (pool.used_bytes(), pool.free_bytes(), pool.get_limit()) == (32 * MIB, 64 * MIB, 128 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        filled(cupy, 128, 1)
    pool.set_limit(size=0)
    filled(cupy, 128, 1)
    pool.free_all_blocks()
    assert pool.total_bytes() == cupool.statistics().reserved_bytes == kept.nbytes

    cupy.cuda.alloc_pinned_memory(MIB)
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert cupool.statistics(pinned=True).reserved_bytes == 0


@pytest.mark.gpu("cuda.bindings")
def test_without_pytorch_no_library_can_export_an_arrays_first_page():
    from cuda.bindings import driver

    array = filled(cupy_on_cupool(), 64, 1)
    types = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES
    assert [int(part) for part in driver.cuPointerGetAttribute(types, array.data.ptr)] == [0, 0]
