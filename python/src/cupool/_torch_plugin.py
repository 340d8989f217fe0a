"""cupool through PyTorch's plug-in interface, which needs no compiler but lacks most hooks."""

import functools
from typing import Any

from cupool import _native
from cupool._pools import PoolStatistics

LACKS = (
    "cudnn.benchmark, torch.compile's CUDA graphs, static-cache generation, MemPool, memory snapshots and "
    "most statistics, torch.accelerator's memory functions, set_per_process_memory_fraction, CUDA tensors in "
    "torch.multiprocessing, NCCL's registration hook, expandable_segments:False, "
    "and copies between GPUs without peer access will not "
    "work; graphs will not share a pool's memory, and pinned tensors stay with PyTorch"
)


def memory_stats(device: int) -> dict[str, dict[str, dict[str, int]]]:
    now = PoolStatistics(*_native.statistics(_native.Kind.device, device))
    return {
        "allocated_bytes": {"all": {"current": now.live_bytes, "peak": now.peak_live_bytes}},
        "reserved_bytes": {"all": {"current": now.reserved_bytes, "peak": now.peak_reserved_bytes}},
    }


def reset_peaks(device: int) -> None:
    _native.reset_peaks(device)


def _notice_failed_captures(torch: Any) -> None:
    """Some releases call no hook at the end of one, and `empty_cache` would then do nothing."""
    capture_end = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(capture_end)
    def end_or_fail(graph: Any) -> None:
        was_capturing = torch.cuda.is_current_stream_capturing()
        try:
            capture_end(graph)
        except RuntimeError:
            if was_capturing and not torch.cuda.is_current_stream_capturing():
                _native.torch_capture_failed(torch.cuda.current_device())
            raise

    torch.cuda.CUDAGraph.capture_end = end_or_fail


def install(torch: Any) -> bool:
    """False if PyTorch has started CUDA."""
    # PyTorch reads its environment at the first such call, and asserts that `backend` names the allocator.
    torch._C._accelerator_setAllocatorSettings("")
    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "cupool_torch_allocate", "cupool_torch_free"
    )
    for setter, hook in _native.torch_hooks().items():
        getattr(allocator.allocator(), setter)(hook)
    try:
        torch.cuda.memory.change_current_allocator(allocator)
    except RuntimeError:
        return False
    # A plug-in has no hook for these, and they would raise. Transformers needs them just to load a model.
    torch._C._cuda_memoryStats = memory_stats
    torch._C._cuda_resetPeakMemoryStats = reset_peaks
    _notice_failed_captures(torch)
    return True
