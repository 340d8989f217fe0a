"""What extensions and debugging tools use of PyTorch's allocator: raw memory, foreign streams, tracing."""

import ctypes

import pytest

from both import (
    MIB,
    block,
    cuda_runtime,
    empty,
    keep_busy,
    load_kernels,
    same_on_both,
    statistic,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

STREAM_NON_BLOCKING = 1


def tensor_at(address, size):
    return empty(0).set_(
        torch._C._construct_storage_from_data_pointer(address, torch.device("cuda", 0), size)
    )


@same_on_both
def test_raw_memory_is_usable_counted_and_freed_only_once():
    for stream in (None, torch.cuda.Stream()):
        address = torch.cuda.caching_allocator_alloc(32 * MIB, stream=stream)
        assert (address % 512, torch.cuda.memory_allocated()) == (0, 32 * MIB)
        assert value_of(tensor_at(address, 32 * MIB).fill_(7)) == 7
        torch.cuda.caching_allocator_delete(address)
        assert torch.cuda.memory_allocated() == 0
        with pytest.raises(RuntimeError):
            torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.caching_allocator_alloc(0) == 0
    torch.cuda.caching_allocator_delete(0)
    return statistic("allocation.all.allocated"), statistic("allocation.all.freed")


@same_on_both
def test_with_caching_off_tensors_bypass_the_allocator_and_outlive_the_switch():
    cached = block(32, 1)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.caching_allocator_enable(False)
    uncached = block(256, 2)
    uncached.record_stream(torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(MIB))
    assert (statistic("allocation.all.allocated"), torch.cuda.memory_reserved()) == (1, reserved)
    assert value_of(cached) == 1
    del cached
    assert torch.cuda.memory_allocated() == 0

    torch.cuda.caching_allocator_enable(True)
    cached = block(32, 3)
    assert (value_of(uncached), value_of(cached)) == (2, 3)
    del uncached
    assert torch.cuda.memory_allocated() == cached.nbytes


@same_on_both
def test_a_tensor_can_be_freed_after_its_stream_is_destroyed():
    load_kernels()
    runtime, handle, other = cuda_runtime(), ctypes.c_void_p(), torch.cuda.Stream()
    assert runtime.cudaStreamCreateWithFlags(ctypes.byref(handle), STREAM_NON_BLOCKING) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensors = [block(size) for size in (1, 8, 64)]
        keep_busy()
        for index in range(len(tensors)):
            tensors[index].fill_(1)
    assert runtime.cudaStreamDestroy(handle) == 0
    del tensors

    with torch.cuda.stream(other):
        successors = [block(size, 2) for size in (1, 8, 64)]
    torch.cuda.synchronize()
    assert [value_of(tensor) for tensor in successors] == [2, 2, 2]
    del successors
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@same_on_both
def test_tracing_callbacks_hear_of_each_allocation_and_free():
    from torch.cuda import _gpu_trace

    allocated, freed = [], []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(allocated.append)
    _gpu_trace.register_callback_for_memory_deallocation(freed.append)
    tensors = [empty(1000), empty(0), empty(32 * MIB)]
    raw = torch.cuda.caching_allocator_alloc(1000)
    small, large = tensors[0].data_ptr(), tensors[2].data_ptr()
    assert (allocated, freed) == ([small, large, raw], [])
    torch.cuda.caching_allocator_delete(raw)
    while tensors:
        tensors.pop()
    assert freed == [raw, large, small]


@same_on_both
def test_the_sanitizer_finds_a_race_and_does_not_mistake_reuse_for_one():
    from torch.cuda import _sanitizer

    _sanitizer.enable_cuda_sanitizer()
    side = torch.cuda.Stream()
    for stream in [side, torch.cuda.default_stream()] * 3:
        with torch.cuda.stream(stream):
            block(32)
        torch.cuda.empty_cache()
    tensor = block(32)
    with torch.cuda.stream(side), pytest.raises(_sanitizer.CUDASanitizerErrors):
        tensor.add_(1)
    _sanitizer.cuda_sanitizer.disable()
