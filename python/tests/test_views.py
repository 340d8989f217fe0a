"""Views of buffers, and the reuse of their memory, on the simulated driver."""

import ctypes
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

from cupool import DeviceMemoryPool, ManagedMemoryPool, PinnedMemoryPool, _native, statistics
from simulated_gpu import LEGACY_STREAM, Stream, let_time_pass, machine, simulated
from test_buffers import SIZE, capsule_name, live, overwrite_free_memory, slowly_filled

pytestmark = simulated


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
        streams, addresses = [Stream(gpu), Stream(gpu)], set()
        for stream in streams * 20:
            addresses.add(address := _native.allocate_dedicated(0, SIZE))
            gpu.keep_busy(stream), gpu.fill(stream, address, SIZE, 1)
            _native.free_dedicated(0, address)
            assert statistics().live_bytes == 0
        assert len(addresses) < 20
        _native.empty_pool(_native.Kind.device, 0)
        assert statistics().reserved_bytes == 0


@pytest.mark.parametrize("user", ["driver_pool", "pages", "a receiver"])
def test_a_cpu_that_runs_ahead_does_not_pile_up_freed_buffers(user):
    with machine() as gpu:
        size, own, consumer = 256 * SIZE, Stream(gpu), Stream(gpu)
        pool = DeviceMemoryPool(backing="pages") if user == "pages" else DeviceMemoryPool(shareable=True)
        let_time_pass(gpu)
        for _ in range(30):
            if user == "a receiver":
                kept = pickle.loads(ForkingPickler.dumps(pool.allocate(size, own)))
                kept.set_stream(consumer)
            else:
                kept = pool.allocate(size, own).__dlpack__(stream=consumer.ptr)
            for _ in range(5):
                gpu.keep_busy(consumer)
            del kept
        peak = pool.statistics().peak_reserved_bytes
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
