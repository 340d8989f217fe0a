"""Buffers on the simulated driver, which finds every race and every use of a dead stream."""

import copy
import gc
import os
import sys
import threading
import types
import weakref

import pytest

from cupool import CudaError, DeviceMemoryPool, PinnedMemoryPool, _native
from simulated_gpu import LEGACY_STREAM, Stream, machine, simulated

pytestmark = simulated

SIZE = 2**20
PER_THREAD_STREAM = 2


def live(pool):
    return pool.statistics().live_bytes


def slowly_filled(gpu, pool, stream=None, value=1):
    buffer = pool.allocate(SIZE, stream)
    gpu.keep_busy(buffer.stream)
    gpu.fill(buffer.stream, buffer.ptr, SIZE, value)
    return buffer


def overwrite_free_memory(gpu, pool, stream):
    for buffer in [pool.allocate(SIZE, stream) for _ in range(4)]:
        gpu.fill(buffer.stream, buffer.ptr, SIZE, 99)


def capsule_name(capsule):
    return repr(capsule).split('"')[1]


def test_close_a_with_block_and_collection_each_free_it():
    with machine():
        pool = DeviceMemoryPool()
        closed, dropped = pool.allocate(SIZE), pool.allocate(SIZE)
        with pool.allocate(SIZE) as scoped:
            assert (live(pool), scoped.size, scoped.closed) == (3 * SIZE, SIZE, False)
        assert (live(pool), scoped.closed) == (2 * SIZE, True)
        closed.close(), closed.close()
        assert live(pool) == SIZE
        del dropped
        assert live(pool) == 0


def test_a_closed_buffer_refuses_every_use():
    with machine():
        buffer = PinnedMemoryPool().allocate(SIZE)
        buffer.close()
        for use in (
            lambda: buffer.ptr,
            lambda: buffer.__cuda_array_interface__,
            lambda: memoryview(buffer),
            buffer.__dlpack__,
            buffer.__enter__,
            buffer.synchronize,
        ):
            with pytest.raises(ValueError, match="closed"):
                use()
        assert repr(buffer) == f"<cupool.Buffer of {SIZE} bytes, closed>"


def test_an_empty_buffer_takes_nothing_and_has_views():
    with machine():
        pool = PinnedMemoryPool()
        with pool.allocate(0) as buffer:
            assert (buffer.size, buffer.ptr, bytes(buffer)) == (0, 0, b"")
            assert buffer.__cuda_array_interface__["data"] == (0, False)
            assert capsule_name(buffer.__dlpack__()) == "dltensor"
        assert pool.statistics().allocations == 0


def test_a_stream_is_an_integer_a_frameworks_or_has_the_protocol():
    with machine() as gpu:
        pool, handle = DeviceMemoryPool(), gpu.create_stream()
        for stream in (
            handle,
            types.SimpleNamespace(__cuda_stream__=lambda: (0, handle)),
            types.SimpleNamespace(__cuda_stream__=(0, handle)),
            types.SimpleNamespace(wait_event=None, cuda_stream=handle),
            types.SimpleNamespace(wait_event=None, ptr=handle),
        ):
            assert pool.allocate(1, stream).stream == handle
        assert [pool.allocate(1, stream).stream for stream in (None, 0, 1, 2)] == [1, 1, 1, 2]
        with pytest.raises(TypeError, match="__cuda_stream__"):
            pool.allocate(1, types.SimpleNamespace(__cuda_stream__=lambda: (1, handle)))


def test_its_own_stream_reuses_it_at_once_and_no_other_does():
    with machine() as gpu:
        pool, own, other = DeviceMemoryPool(), Stream(gpu), Stream(gpu)
        address = slowly_filled(gpu, pool, own).ptr
        overwrite_free_memory(gpu, pool, other)
        assert pool.allocate(SIZE, own).ptr == address


def test_a_buffer_keeps_its_stream_alive_even_in_a_cycle():
    with machine() as gpu:
        pool, stream = DeviceMemoryPool(), Stream(gpu)
        cycle, watch = [stream, slowly_filled(gpu, pool, stream)], weakref.ref(stream)
        cycle.append(cycle)
        del stream, cycle
        gc.collect()
        assert (live(pool), watch()) == (0, None)


@pytest.mark.parametrize("stream", [None, PER_THREAD_STREAM])
def test_another_thread_frees_behind_the_default_stream_of_the_buffers_thread_and_device(stream):
    with machine(gpus=2) as gpu:
        gpu.set_device(1)
        pool = PinnedMemoryPool()
        buffers = [slowly_filled(gpu, pool, stream)]

        def free_and_reuse():
            gpu.set_device(0 if stream is None else 1)
            buffers.clear()
            overwrite_free_memory(gpu, pool, stream or LEGACY_STREAM)

        thread = threading.Thread(target=free_and_reuse)
        thread.start(), thread.join()
        assert live(pool) == 0


def test_set_stream_orders_the_new_stream_and_lets_the_old_one_go():
    with machine() as gpu:
        pool, later = DeviceMemoryPool(), Stream(gpu)
        buffer = slowly_filled(gpu, pool, Stream(gpu), value=3)
        buffer.set_stream(later)
        gpu.keep_busy(later)
        gpu.expect(later, buffer.ptr, SIZE, 3)
        buffer.close()
        overwrite_free_memory(gpu, pool, Stream(gpu))


def test_a_capture_keeps_its_temporaries_and_can_view_an_earlier_buffer():
    with machine() as gpu:
        pool, stream = DeviceMemoryPool(), Stream(gpu)
        earlier = slowly_filled(gpu, pool, value=4)
        gpu.begin_capture(stream)
        earlier.__dlpack__(stream=stream.ptr)
        gpu.expect(stream, earlier.ptr, SIZE, 4)
        with pool.allocate(SIZE, stream) as scratch:
            gpu.fill(stream, scratch.ptr, SIZE, 6)
            with pytest.raises(ValueError, match="captured"):
                scratch.synchronize()
        graph = gpu.end_capture(stream)
        bystander = slowly_filled(gpu, pool, stream, value=7)
        gpu.launch(graph, stream)
        gpu.expect(stream, bystander.ptr, SIZE, 7)


def test_a_blocking_streams_capture_survives_views_of_a_buffer_on_the_legacy_stream():
    with machine() as gpu:
        buffer, stream = DeviceMemoryPool().allocate(SIZE), gpu.create_blocking_stream()
        gpu.begin_capture(stream)
        with pytest.raises(ValueError, match="before the capture"):
            buffer.__dlpack__(stream=stream)
        assert buffer.__cuda_array_interface__["stream"] == LEGACY_STREAM
        del buffer
        assert gpu.end_capture(stream)


@pytest.mark.parametrize("capturing", ["its own stream", "a framework's", "an announced one"])
def test_freeing_a_viewed_buffer_leaves_a_capture_intact(capturing, monkeypatch):
    with machine() as gpu:
        pool, own, other = DeviceMemoryPool(), Stream(gpu), Stream(gpu)
        buffer = pool.allocate(SIZE, own)
        buffer.record_stream(other)
        captured = own if capturing == "its own stream" else other
        announced = [_native.Capture(0)] if capturing == "an announced one" else []
        if capturing == "a framework's":
            cuda = types.SimpleNamespace(get_current_stream=lambda: other)
            monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
        gpu.begin_capture(captured)
        if captured is own:
            gpu.fill(own, buffer.ptr, SIZE, 1)
        buffer.close()
        assert live(pool) == SIZE
        graph = gpu.end_capture(captured)
        announced.clear()
        assert graph
        assert live(pool) == 0
        gpu.settle()
        bystander = slowly_filled(gpu, pool, own, value=7)
        gpu.launch(graph, own)
        gpu.expect(own, bystander.ptr, SIZE, 7)


def test_a_free_that_the_driver_fails_is_tried_again():
    with machine() as gpu:
        pool = DeviceMemoryPool()
        buffer = pool.allocate(SIZE)
        buffer.record_stream(Stream(gpu))
        gpu.fail_once(b"cuCtxRecordEvent")
        buffer.close()
        assert (gpu.calls(b"cuCtxRecordEvent"), live(pool)) == (1, 0)


def test_only_multiprocessing_can_pickle_it():
    with machine():
        with pytest.raises(TypeError, match="multiprocessing"):
            copy.deepcopy(DeviceMemoryPool(shareable=True).allocate(1))
        with pytest.raises(TypeError, match="shareable=True"):
            copy.copy(DeviceMemoryPool().allocate(1))


def test_a_forked_child_gets_an_error_and_leaves_the_memory_alone():
    with machine():
        pool = PinnedMemoryPool()
        buffer = pool.allocate(SIZE)
        if (child := os.fork()) == 0:
            refusals = 0
            for use in (lambda: buffer.ptr, lambda: memoryview(buffer), lambda: pool.allocate(1)):
                try:
                    use()
                except CudaError as error:
                    refusals += "forked" in str(error)
            buffer.close()
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
