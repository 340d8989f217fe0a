"""cuda.core and Numba on the pool that the frameworks share."""

import gc
import os

import pytest

import cupool
import parties
from parties import CYCLES_PER_SECOND, SIZE
from test_buffers_gpu import warm_cupy

pytestmark = pytest.mark.gpu("cupy")


def live():
    return cupool.statistics().live_bytes


@pytest.mark.gpu("cuda.core")
def test_cuda_core_allocates_in_stream_order_from_cupys_pool():
    from cuda import core

    cupy, device = warm_cupy(), core.Device()
    device.set_current()
    resource, stream = cupool.cuda_core.MemoryResource(), device.create_stream()
    assert isinstance(resource, core.MemoryResource)
    buffer, copy = resource.allocate(SIZE, stream=stream), cupy.zeros(1, cupy.uint8)
    assert (buffer.size, buffer.device_id, buffer.is_device_accessible, live()) == (SIZE, 0, True, SIZE)
    buffer.fill(7, stream=stream)
    with cupy.cuda.Stream.from_external(stream):
        parties.kernel("slow_copy")((1,), (1,), (int(buffer.handle), copy, CYCLES_PER_SECOND // 2))
    address = int(buffer.handle)
    del buffer
    other = device.create_stream()
    with resource.allocate(SIZE, stream=other) as bystander:
        bystander.fill(9, stream=other)
    stream.sync()
    assert (copy.get()[0], live()) == (7, 0)

    cupool.cupy.install()
    with cupy.cuda.Stream.from_external(stream):
        assert cupy.empty(SIZE, cupy.uint8).data.ptr == address
    resource.allocate(0).close()
    with pytest.raises(ValueError, match="device 99"):
        cupool.cuda_core.MemoryResource(99)


@pytest.mark.gpu("cuda.core")
def test_cuda_core_views_a_buffer_and_lends_its_stream():
    from cuda import core
    from cuda.core import utils

    device = core.Device()
    device.set_current()
    stream = device.create_stream()
    buffer = cupool.DeviceMemoryPool().allocate(SIZE, stream)
    view = utils.StridedMemoryView.from_dlpack(buffer, stream_ptr=1)
    assert (view.ptr, view.shape, buffer.stream) == (buffer.ptr, (SIZE,), int(stream.handle))


def import_numba():
    import numpy

    vars(numpy).setdefault(
        "row_stack", numpy.vstack
    )  # numba-cuda 0.30 needs it, and NumPy 2.5 has dropped it.
    from numba import cuda

    return cuda, numpy


@pytest.mark.gpu("numba_cuda")
@pytest.mark.parametrize("chosen_by", ["install", "the environment"])
def test_numba_allocates_from_the_shared_pool_and_a_slice_keeps_its_array(chosen_by):
    if chosen_by == "the environment":
        os.environ["NUMBA_CUDA_MEMORY_MANAGER"] = "cupool.numba"
    cuda, numpy = import_numba()
    if chosen_by == "install":
        cupool.numba.install()

    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    tail = cuda.to_device(numpy.arange(1024, dtype=numpy.int32))[512:]
    gc.collect()
    double[2, 256](tail)
    assert (list(tail.copy_to_host()), live()) == (list(range(1024, 2048, 2)), 4096)
    with cuda.defer_cleanup():
        del tail
        gc.collect()
        assert live() == 4096
    cuda.device_array(1)
    gc.collect()
    cupool.numba.install()
    assert (live(), cuda.current_context().get_memory_info().free > 0) == (0, True)

    buffer = cupool.DeviceMemoryPool().allocate(8, cuda.stream())
    assert cuda.as_cuda_array(buffer).shape == (8,)


@pytest.mark.gpu("numba_cuda")
def test_a_numba_array_is_not_reused_while_any_stream_reads_it():
    cupy, (cuda, numpy) = warm_cupy(), import_numba()
    cupool.numba.install()
    cuda.device_array(8 * SIZE, numpy.uint8)
    source, copy = cuda.to_device(numpy.ones(SIZE, numpy.uint8)), cupy.zeros(1, cupy.uint8)
    cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        address = source.__cuda_array_interface__["data"][0]
        parties.kernel("slow_copy")((1,), (1,), (address, copy, CYCLES_PER_SECOND))
    del source
    gc.collect()
    assert live() == 0
    overwritten = [cuda.to_device(numpy.full(SIZE, 9, numpy.uint8)) for _ in range(4)]
    cuda.synchronize()
    assert (copy.get()[0], len(overwritten)) == (1, 4)


@pytest.mark.gpu("numba_cuda")
def test_numba_gets_ipc_handles():
    cuda, _ = import_numba()
    cupool.numba.install()
    arrays = [cuda.device_array(10) for _ in range(2)]
    assert arrays[1].get_ipc_handle() is not None


@pytest.mark.gpu("numba_cuda")
@pytest.mark.parametrize("way", ["reset", "close"])
def test_numba_gives_the_gpu_back(way):
    cuda, numpy = import_numba()
    cupool.numba.install()
    kept = cuda.device_array(64 * SIZE, numpy.uint8)
    cuda.device_array(64 * SIZE, numpy.uint8)
    cuda.current_context().reset() if way == "reset" else cuda.close()
    assert cupool.statistics(0).reserved_bytes == 0
    later = cuda.to_device(numpy.full(64 * SIZE, 3, numpy.uint8))
    del kept  # Its address may be the new array's by now.
    gc.collect()
    assert (later.copy_to_host().min(), cupool.statistics(0).live_bytes) == (3, 64 * SIZE)


@pytest.mark.gpu("numba_cuda")
def test_installing_after_numba_has_a_context_is_refused():
    cuda, _ = import_numba()
    cuda.device_array(1)
    with pytest.raises(RuntimeError, match="too late"):
        cupool.numba.install()
