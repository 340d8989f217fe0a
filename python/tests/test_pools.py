"""The pool classes, on the simulated driver, which has several GPUs and NUMA nodes."""

import copy
import ctypes
import gc
import pickle

import pytest

import cupool
from cupool import DeviceMemoryPool, ManagedMemoryPool, PinnedMemoryPool
from simulated_gpu import Stream, machine, simulated

pytestmark = simulated

MIB = 2**20
KINDS = [DeviceMemoryPool, PinnedMemoryPool, ManagedMemoryPool]


def test_a_device_pool_is_on_the_named_device_or_the_current_one():
    with machine(gpus=2) as gpu:
        gpu.set_device(1)
        assert [DeviceMemoryPool(device).device for device in (None, 0, 1)] == [1, 0, 1]
        buffer = DeviceMemoryPool(0).allocate(1)
        assert (buffer.device, gpu.can_reach(0, buffer.ptr), gpu.can_reach(1, buffer.ptr)) == (0, True, False)
        assert gpu.device() == 1


def test_a_pinned_pool_is_on_the_named_node_or_the_nearest():
    with machine(numa_nodes="0-1"):
        assert [PinnedMemoryPool(numa_id=node).numa_id for node in (None, 0, 1)] == [0, 0, 1]


@pytest.mark.parametrize("location", [None, "host", ("device", 1), ("numa", 1)])
def test_a_managed_pool_prefers_the_named_location(location):
    with machine(gpus=2, numa_nodes="0-1"):
        assert ManagedMemoryPool.is_supported()
        assert ManagedMemoryPool(location).preferred_location == location


@pytest.mark.parametrize(
    ("kind", "name", "value", "error"),
    [
        (DeviceMemoryPool, "device", 1, ValueError),
        (DeviceMemoryPool, "device", -1, ValueError),
        (DeviceMemoryPool, "device", "cuda:0", TypeError),
        (DeviceMemoryPool, "max_pool_size", -1, ValueError),
        (DeviceMemoryPool, "max_pool_size", 1e9, TypeError),
        *[(DeviceMemoryPool, "max_pool_size", text, ValueError) for text in ("80", "0%", "101%", "\ud800%")],
        (DeviceMemoryPool, "initial_pool_size", 2**64, ValueError),
        (DeviceMemoryPool, "release_threshold", "all", TypeError),
        (DeviceMemoryPool, "shareable", "no", TypeError),
        (DeviceMemoryPool, "cache", None, TypeError),
        (DeviceMemoryPool, "backing", "paged", ValueError),
        (PinnedMemoryPool, "backing", "pages", ValueError),
        (PinnedMemoryPool, "numa_id", 3, ValueError),
        (PinnedMemoryPool, "numa_id", -1, ValueError),
        (ManagedMemoryPool, "shareable", True, ValueError),
        *[
            (ManagedMemoryPool, "preferred_location", location, ValueError)
            for location in ("gpu", 0, ("device",), ("device", 1), ("numa", 3), ("numa", -1), ("host", 0))
        ],
    ],
)
def test_a_bad_argument_is_named(kind, name, value, error):
    with machine(), pytest.raises(error, match=name):
        kind(**{name: value})


def test_properties_that_contradict_each_other_are_named():
    with machine():
        with pytest.raises(ValueError, match=r"initial_pool_size.*max_pool_size"):
            DeviceMemoryPool(initial_pool_size=64 * MIB, max_pool_size=MIB)
        with pytest.raises(ValueError, match=r"shareable.*backing"):
            DeviceMemoryPool(shareable=True, backing="plain")


def test_a_bad_argument_of_a_method_is_named():
    with machine():
        pool = DeviceMemoryPool()
        for name, call in [
            ("nbytes", lambda: pool.allocate(-1)),
            ("nbytes", lambda: pool.allocate(1.0)),
            *[("stream", lambda s=s: pool.allocate(1, s)) for s in (-1, 7, True, "0", pool.allocate(1))],
            ("keep_bytes", lambda: pool.trim(-1)),
            ("device", lambda: pool.enable_access_from(1)),
            ("device", lambda: pool.is_accessible_from(None)),
        ]:
            with pytest.raises((ValueError, TypeError), match=name):
                call()


def test_the_properties_take_effect_and_can_be_read():
    with machine():
        pool = DeviceMemoryPool(0, 128 * MIB, True, initial_pool_size=64 * MIB, release_threshold=96 * MIB)
        assert (pool.max_pool_size, pool.shareable, pool.initial_pool_size) == (128 * MIB, True, 64 * MIB)
        assert (pool.release_threshold, pool.cache, pool.backing) == (96 * MIB, True, "driver_pool")
        assert pool.statistics().reserved_bytes == 64 * MIB
        assert DeviceMemoryPool(backing="pages").backing == "pages"
        assert (pool.handle != 0, DeviceMemoryPool(backing="plain").handle) == (True, 0)

        for uncached in (DeviceMemoryPool(cache=False), pool):
            uncached.release_threshold = 0 if uncached is pool else None
            uncached.allocate(MIB)
            assert uncached.statistics().cached_bytes == 0


@pytest.mark.parametrize("kind", KINDS)
def test_statistics_follow_the_buffers_and_a_trim_releases_the_rest(kind):
    with machine():
        pool = kind()
        kept, address = pool.allocate(MIB), pool.allocate(64 * MIB).ptr
        now = pool.statistics()
        assert (now.live_bytes, now.peak_live_bytes, now.allocations) == (MIB, 65 * MIB, 2)
        assert (pool.owns(kept.ptr + 5), pool.owns(address)) == (True, False)
        kept.close()
        pool.trim()
        pool.reset_peaks()
        now = pool.statistics()
        assert (now.reserved_bytes, now.peak_reserved_bytes, now.peak_live_bytes) == (0, 0, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_full_pool_raises_memory_error_with_the_sizes_and_goes_on(kind):
    with machine():
        pool = kind(max_pool_size=64 * MIB)
        with pool.allocate(48 * MIB), pytest.raises(MemoryError, match=r"requested 32\.0 MiB with 48\.0 MiB"):
            pool.allocate(32 * MIB)
        assert pool.allocate(32 * MIB).size == 32 * MIB


@pytest.mark.parametrize("kind", KINDS)
def test_a_limit_moves_and_can_be_a_percentage(kind):
    with machine():
        pool = kind(max_pool_size="0.078125%")  # Of 80 GiB.
        assert pool.max_pool_size == 64 * MIB
        pool.set_max_pool_size(128 * MIB)
        with pool.allocate(100 * MIB):
            pool.set_max_pool_size(MIB)
            with pytest.raises(cupool.OutOfMemoryError):
                pool.allocate(1)
            pool.set_max_pool_size("50%")
            assert (pool.max_pool_size, pool.allocate(1).size) == (40960 * MIB, 1)
        pool.set_max_pool_size(None)
        assert pool.max_pool_size is None


@pytest.mark.parametrize("kind", KINDS)
def test_try_allocate_and_try_trim_to_wait_for_nothing(kind):
    with machine() as gpu:
        pool, busy, other = kind(max_pool_size=64 * MIB), Stream(gpu), Stream(gpu)
        with pool.try_allocate(64 * MIB, busy):
            gpu.keep_busy(busy)
            assert pool.try_allocate(1, other) is None
        assert (pool.try_allocate(64 * MIB, other), pool.try_allocate(64 * MIB)) == (None, None)
        assert (pool.try_trim_to(), gpu.is_busy(busy)) == (64 * MIB, True)
        assert pool.try_allocate(0).size == 0
        gpu.synchronize(busy)
        assert pool.try_trim_to() == 0
        assert pool.try_allocate(32 * MIB, other).stream == other.ptr


def test_peer_access_is_granted_and_revoked():
    with machine(gpus=3) as gpu:
        pool = DeviceMemoryPool(0)
        buffer = pool.allocate(MIB)
        pool.enable_access_from([1, 2], read_only=True)
        pool.disable_access_from(2)
        assert [pool.is_accessible_from(device) for device in range(3)] == [True, True, False]
        assert [gpu.can_reach(device, buffer.ptr) for device in range(3)] == [True, True, False]


def test_a_missing_feature_raises_cuda_error_with_its_code():
    with machine(gpus=2, peer_access=False):
        with pytest.raises(cupool.CudaError, match="no peer access") as caught:
            DeviceMemoryPool(0).enable_access_from(1)
        assert pickle.loads(pickle.dumps(caught.value)).code == 801


def test_a_buffer_outlives_its_pool_object():
    with machine() as gpu:
        buffer = DeviceMemoryPool().allocate(MIB)
        gc.collect()
        gpu.fill(buffer.stream, buffer.ptr, MIB, 1)
        assert gpu.calls(b"cuMemPoolDestroy") == 0
        buffer.close()
        gpu.synchronize(1)
        DeviceMemoryPool().trim()
        assert gpu.calls(b"cuMemPoolDestroy") == 2


def test_a_pool_cannot_be_pickled():
    with machine(), pytest.raises(TypeError, match="send its buffers"):
        copy.copy(DeviceMemoryPool(shareable=True))


@pytest.mark.parametrize("kind", KINDS)
def test_no_driver_call_that_can_block_is_made_with_the_gil(kind):
    with machine() as gpu:
        stream, other = Stream(gpu), Stream(gpu)
        gpu.watch_gil(ctypes.pythonapi.PyGILState_Check)
        pool = kind()
        for size in (1, 100 * MIB) * 3:
            with pool.allocate(size, stream) as buffer:
                buffer.__dlpack__(stream=other.ptr)
                buffer.set_stream(other)
                buffer.synchronize()
            pool.allocate(size)
        pool.statistics(), pool.trim(), pool.reset_peaks()
        del pool, buffer
        assert (gpu.blocking_calls(True), gpu.blocking_calls(False) > 20) == (0, True)
