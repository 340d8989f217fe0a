"""Buffers and their views on the simulated driver, which finds every race and every use of a dead stream."""

import copy
import ctypes
import gc
import os
import pickle
import sys
import threading
import types
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest

from cupool import CudaError, DeviceMemoryPool, ManagedMemoryPool, PinnedMemoryPool, _native, statistics
from simulated_gpu import LEGACY_STREAM, Stream, let_time_pass, machine, simulated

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


def test_a_view_that_stays_on_the_old_stream_after_set_stream_holds_the_memory():
    with machine() as gpu:
        pool, old, new = DeviceMemoryPool(), Stream(gpu), Stream(gpu)
        with pool.allocate(SIZE, old) as buffer:
            view, address = buffer.__dlpack__(stream=old.ptr), buffer.ptr
            buffer.set_stream(new)
        gpu.keep_busy(old), gpu.fill(old, address, SIZE, 1)
        del view
        gpu.synchronize(new)
        overwrite_free_memory(gpu, pool, new)
        pool.trim()


def dlpack_view(buffer, stream):
    return buffer.__dlpack__(stream=stream.ptr)


def unordered_view(buffer, stream):
    stream.gpu.synchronize(buffer.stream)
    return buffer.__dlpack__(stream=-1)


def interface_view(buffer, stream):
    stream.gpu.synchronize(buffer.__cuda_array_interface__["stream"])
    return buffer


def recorded_use(buffer, stream):
    stream.gpu.synchronize(buffer.stream)
    buffer.record_stream(stream)
    return buffer.__dlpack__(stream=buffer.stream)


@pytest.mark.parametrize("make_view", [dlpack_view, unordered_view, interface_view, recorded_use])
@pytest.mark.parametrize("kind", [DeviceMemoryPool, PinnedMemoryPool, ManagedMemoryPool])
def test_a_view_on_another_stream_sees_the_data_and_holds_the_memory_until_its_work_ends(kind, make_view):
    with machine() as gpu:
        pool, own, consumer = kind(), Stream(gpu), Stream(gpu)
        buffer = slowly_filled(gpu, pool, own, value=5)
        address, view = buffer.ptr, make_view(buffer, consumer)
        buffer.close()
        del buffer
        assert live(pool) == SIZE
        gpu.keep_busy(consumer)
        gpu.expect(consumer, address, SIZE, 5)
        del consumer, view  # The stream is destroyed first.
        assert live(pool) == 0
        assert not gpu.is_busy(own) or make_view is dlpack_view
        overwrite_free_memory(gpu, pool, own)
        pool.trim()
        assert pool.statistics().reserved_bytes == 0


def test_a_view_on_a_peers_stream_holds_the_memory_too():
    with machine(gpus=2) as gpu:
        pool = DeviceMemoryPool(0)
        pool.enable_access_from(1)
        buffer = slowly_filled(gpu, pool)
        gpu.synchronize(LEGACY_STREAM)
        gpu.set_device(1)
        address, _ = buffer.__cuda_array_interface__["data"]
        gpu.keep_busy(LEGACY_STREAM)
        gpu.expect(LEGACY_STREAM, address, SIZE, 1)
        del buffer
        gpu.set_device(0)
        gpu.synchronize(LEGACY_STREAM)
        overwrite_free_memory(gpu, pool, None)


def test_a_view_on_its_own_stream_costs_no_event():
    with machine() as gpu:
        pool = DeviceMemoryPool()
        buffer = slowly_filled(gpu, pool)
        address, before = buffer.ptr, gpu.calls(b"cuStreamWaitEvent")
        buffer.__dlpack__(), buffer.__dlpack__(stream=1), buffer.close()
        assert (pool.allocate(SIZE).ptr, gpu.calls(b"cuStreamWaitEvent")) == (address, before)


def test_dlpack_keeps_to_its_rules():
    with machine(gpus=2) as gpu:
        gpu.set_device(1)
        buffers = [kind().allocate(8) for kind in (DeviceMemoryPool, PinnedMemoryPool, ManagedMemoryPool)]
        assert [buffer.__dlpack_device__() for buffer in buffers] == [(2, 1), (3, 0), (13, 1)]
        export = buffers[0].__dlpack__
        assert capsule_name(export(copy=False, dl_device=(2, 1))) == "dltensor"
        assert capsule_name(export(max_version=(1, 0))) == "dltensor_versioned"
        for arguments in ({"copy": True}, {"dl_device": (1, 0)}, {"dl_device": (2, 0)}):
            with pytest.raises(BufferError, match=next(iter(arguments))):
                export(**arguments)
        for stream in (0, -2):
            with pytest.raises(ValueError, match="stream"):
                export(stream=stream)


def test_the_cpu_cannot_view_device_memory():
    with machine(), pytest.raises(BufferError, match="device memory"):
        memoryview(DeviceMemoryPool().allocate(8))


HOST_VIEWS = {
    "memoryview": lambda numpy, buffer: memoryview(buffer),
    "frombuffer": lambda numpy, buffer: numpy.frombuffer(buffer, numpy.uint8),
    "asarray": lambda numpy, buffer: numpy.asarray(buffer),
    "ndarray": lambda numpy, buffer: numpy.ndarray(SIZE, numpy.uint8, buffer),
    "from_dlpack": lambda numpy, buffer: numpy.from_dlpack(buffer),
}


@pytest.mark.parametrize("way", HOST_VIEWS)
@pytest.mark.parametrize("kind", [PinnedMemoryPool, ManagedMemoryPool])
@pytest.mark.needs("numpy")
def test_a_host_view_waits_for_the_work_and_keeps_the_memory(kind, way):
    import numpy

    with machine() as gpu:
        pool, own, other = kind(), Stream(gpu), Stream(gpu)
        buffer = slowly_filled(gpu, pool, own)
        buffer.__dlpack__(stream=other.ptr)
        gpu.keep_busy(other)
        address, view = buffer.ptr, HOST_VIEWS[way](numpy, buffer)
        assert (gpu.is_busy(own), gpu.is_busy(other), len(view)) == (False, False, SIZE)
        buffer.close()
        assert live(pool) == SIZE
        view[5] = 42
        assert ctypes.string_at(address + 5, 1) == b"*"
        del view, buffer
        assert live(pool) == 0


@pytest.mark.parametrize("way", HOST_VIEWS)
@pytest.mark.needs("numpy")
def test_reuse_waits_for_an_upload_of_a_host_view_on_any_stream(way):
    import numpy

    with machine() as gpu:
        pool, uploader = PinnedMemoryPool(), Stream(gpu)
        with pool.allocate(SIZE) as buffer:
            HOST_VIEWS[way](numpy, buffer)
            gpu.keep_busy(uploader)
            gpu.fill(uploader, buffer.ptr, SIZE, 1)
            memoryview(buffer)
            assert gpu.is_busy(uploader)
        del buffer
        overwrite_free_memory(gpu, pool, LEGACY_STREAM)


def test_memory_for_numba_is_usable_on_every_stream_and_reused_after_all():
    with machine() as gpu:
        streams = [Stream(gpu), Stream(gpu)]
        for stream in streams * 3:
            block = _native.allocate_for_any_stream(0, SIZE)
            gpu.keep_busy(stream), gpu.fill(stream, block.address, SIZE, 1)
            del block
            gpu.synchronize(LEGACY_STREAM)
        assert statistics().live_bytes == 0


@pytest.mark.parametrize("user", ["driver_pool", "pages", "numba", "a receiver"])
def test_a_cpu_that_runs_ahead_does_not_pile_up_freed_buffers(user):
    with machine() as gpu:
        size, own, consumer = 256 * SIZE, Stream(gpu), Stream(gpu)
        pool = DeviceMemoryPool(backing="pages") if user == "pages" else DeviceMemoryPool(shareable=True)
        let_time_pass(gpu)
        for _ in range(30):
            if user == "numba":
                kept = _native.allocate_for_any_stream(0, size)
            elif user == "a receiver":
                kept = pickle.loads(ForkingPickler.dumps(pool.allocate(size, own)))
                kept.set_stream(consumer)
            else:
                kept = pool.allocate(size, own).__dlpack__(stream=consumer.ptr)
            for _ in range(5):
                gpu.keep_busy(consumer)
            del kept
        peak = (statistics() if user == "numba" else pool.statistics()).peak_reserved_bytes
        assert peak <= (6 if user == "a receiver" else 3) * size


def test_a_stream_that_never_ends_does_not_hang_an_allocation():
    with machine() as gpu:
        pool, stuck = DeviceMemoryPool(), Stream(gpu)
        gpu.hold_up(stuck)
        for _ in range(3):
            pool.allocate(256 * SIZE).record_stream(stuck)
        assert (gpu.is_busy(stuck), pool.statistics().peak_reserved_bytes) == (True, 3 * 256 * SIZE)


def test_freeing_a_viewed_buffer_runs_no_python_code():
    """That would swallow a Ctrl-C."""
    with machine():
        buffers, calls = [DeviceMemoryPool().allocate(SIZE)], []
        buffers[0].record_stream(None)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        buffers.clear()
        sys.setprofile(None)
        assert calls == []


def test_a_host_buffer_with_no_stream_waits_only_once_the_gpu_may_have_it():
    with machine() as gpu:
        pool = PinnedMemoryPool()
        slowly_filled(gpu, pool)
        with pool.allocate(SIZE) as buffer, memoryview(buffer):
            assert gpu.is_busy(LEGACY_STREAM)
            gpu.fill(None, buffer.ptr, SIZE, 2)
            memoryview(buffer)
            assert not gpu.is_busy(LEGACY_STREAM)
        assert live(pool) == 0


def test_a_capture_keeps_its_temporaries_and_can_view_an_earlier_buffer():
    with machine() as gpu:
        pool, stream = DeviceMemoryPool(), Stream(gpu)
        earlier = slowly_filled(gpu, pool, value=4)
        gpu.begin_capture(stream)
        dlpack_view(earlier, stream)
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


@pytest.mark.parametrize("capturing", ["its own stream", "a framework's"])
def test_freeing_a_viewed_buffer_leaves_a_capture_intact(capturing, monkeypatch):
    with machine() as gpu:
        pool, own, other = DeviceMemoryPool(), Stream(gpu), Stream(gpu)
        buffer = pool.allocate(SIZE, own)
        buffer.record_stream(other)
        captured = own if capturing == "its own stream" else other
        if captured is other:
            cuda = types.SimpleNamespace(get_current_stream=lambda: other)
            monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
        gpu.begin_capture(captured)
        if captured is own:
            gpu.fill(own, buffer.ptr, SIZE, 1)
        buffer.close()
        assert live(pool) == SIZE
        graph = gpu.end_capture(captured)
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
