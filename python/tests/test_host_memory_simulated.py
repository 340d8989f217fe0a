"""Regions, sleep and overflow as Python sees them, over the simulated driver."""

import contextlib
import gc
import os
import threading
import warnings

import pytest

import cupool
from cupool import _frameworks, _native
from simulated_gpu import LEGACY_STREAM, machine, simulated
from simulated_torch import allocate, free
from test_cupy_simulated import cupy_on_cupool

pytestmark = simulated

MIB = 2**20


def filled(gpu, mebibytes, value):
    pointer = allocate(mebibytes * MIB)
    gpu.fill(LEGACY_STREAM, pointer, mebibytes * MIB, value)
    return pointer


def test_regions_nest_end_at_an_exception_and_cover_only_their_thread():
    with machine() as gpu:
        with cupool.region("outer"):
            with contextlib.suppress(KeyError), cupool.region("inner"):
                filled(gpu, 8, 1)
                raise KeyError
            outer = filled(gpu, 16, 2)
            other = threading.Thread(target=lambda: (gpu.set_device(0), allocate(32 * MIB)))
            other.start(), other.join()
        filled(gpu, 64, 3)
        for tag, asleep in (("inner", 8), ("outer", 24), (None, 120)):
            cupool.sleep(tag)
            assert cupool.statistics().host_bytes == asleep * MIB
        cupool.wake()
        assert cupool.statistics().host_bytes == 0
        gpu.expect(LEGACY_STREAM, outer, 16 * MIB, 2)


def test_bad_tags_and_flags_are_refused_and_nothing_sleeps():
    with machine() as gpu:
        cupool.sleep(), cupool.wake()  # There is no pool yet.
        with cupool.region("weights"):
            filled(gpu, 8, 1)
        with pytest.raises(
            ValueError, match=r"no region has had the tag 'wieghts'; the tags are \['weights'\]"
        ):
            cupool.sleep("weights", "wieghts")
        with pytest.raises(TypeError, match="each tag must be a string or None"):
            cupool.wake(["weights"])
        with pytest.raises(TypeError, match="keep must be True or False"):
            cupool.sleep(keep="no")
        for tag, error in ((7, TypeError), ("", ValueError), ("a\0b", ValueError), ("\ud800", ValueError)):
            with pytest.raises(error, match="a region's tag"), cupool.region(tag):
                pass
        assert cupool.statistics().reserved_bytes == 8 * MIB


def test_a_sleep_warns_of_what_stays_on_the_gpu():
    with machine():
        _native.allocate_dedicated(0, 8 * MIB)
        with pytest.warns(RuntimeWarning, match="8.0 MiB stay on the GPU"):
            cupool.sleep()


def test_a_pool_of_ones_own_sleeps_and_wakes():
    with machine() as gpu:
        pool = cupool.DeviceMemoryPool(backing="pages")
        buffer = pool.allocate(8 * MIB)
        gpu.fill(LEGACY_STREAM, buffer.ptr, 8 * MIB, 5)
        pool.sleep()
        now = pool.statistics()
        assert (pool.is_asleep(), now.reserved_bytes, now.host_bytes, now.peak_live_bytes) == (
            True,
            0,
            8 * MIB,
            8 * MIB,
        )
        with pytest.raises(ValueError, match="the pool is asleep"):
            pool.allocate(1)
        pool.wake(keep_backups=True)
        gpu.expect(LEGACY_STREAM, buffer.ptr, 8 * MIB, 5)
        pool.sleep(keep=False)
        assert pool.statistics().host_bytes == 0
        with pytest.raises(ValueError, match="only a pool on pages can"):
            cupool.DeviceMemoryPool().sleep()


def test_overflow_warns_once_in_a_process():
    with machine(), warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        pool = cupool.DeviceMemoryPool(max_pool_size=16 * MIB, overflow_size=16 * MIB)
        assert (pool.backing, pool.overflow_size) == ("pages", 16 * MIB)
        buffers = [pool.allocate(16 * MIB)]
        assert not heard
        buffers += [pool.allocate(4 * MIB) for _ in range(4)]
        assert pool.statistics().host_bytes == 16 * MIB
        assert ["overflowed into host memory" in str(one.message) for one in heard] == [True]


@pytest.mark.filterwarnings("ignore:cupool")
def test_the_frameworks_overflow_as_the_environment_says_unless_install_says_otherwise():
    os.environ["CUPOOL_OVERFLOW_SIZE"] = "16MiB"
    with machine() as gpu:
        _frameworks.set_sizes(16 * MIB, None)
        free(filled(gpu, 32, 1))
        address = _native.allocate_dedicated(0, 24 * MIB)
        assert cupool.statistics().host_bytes == 8 * MIB
        gpu.keep_busy(LEGACY_STREAM), gpu.fill(LEGACY_STREAM, address, 24 * MIB, 2)
        _native.free_dedicated(0, address)
        assert cupool.statistics().live_bytes == 0
        _frameworks.set_sizes(None, 0)
        with pytest.raises(cupool.OutOfMemoryError):
            _native.allocate(0, 32 * MIB, 0)
        with pytest.raises(ValueError, match="overflow_size must be"):
            _frameworks.set_sizes(None, "much")
        os.environ["CUPOOL_BACKING"] = "plain"
        with pytest.raises(ValueError, match="overflow_size needs the backing pages"):
            _frameworks.set_sizes(None, MIB)


@pytest.mark.needs("cupy")
def test_cupys_arrays_have_tags():
    with machine() as gpu:
        cupy = cupy_on_cupool(max_pool_size=32 * MIB)
        with cupool.region("data"):
            kept, dropped = cupy.cuda.alloc(8 * MIB), cupy.cuda.alloc(8 * MIB)
            with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
                cupy.cuda.alloc(24 * MIB)
        gpu.fill(LEGACY_STREAM, kept.ptr, 8 * MIB, 5)
        cupool.sleep("data")
        del dropped
        assert cupool.statistics().host_bytes == 8 * MIB
        cupy.cuda.alloc(32 * MIB)
        cupool.wake("data")
        gpu.expect(LEGACY_STREAM, kept.ptr, 8 * MIB, 5)


@pytest.mark.needs("cupy")
@pytest.mark.filterwarnings("ignore:cupool")
def test_cupy_collects_its_garbage_before_it_overflows():
    with machine():
        cupy = cupy_on_cupool(max_pool_size=32 * MIB, overflow_size=32 * MIB)
        gc.disable()
        cycle = [cupy.cuda.alloc(24 * MIB)]
        cycle.append(cycle)
        del cycle
        arrays = [cupy.cuda.alloc(24 * MIB)]
        assert cupool.statistics().host_bytes == 0
        with cupool.region("data"):
            arrays.append(cupy.cuda.alloc(24 * MIB))
        assert cupool.statistics().host_bytes == 16 * MIB
