"""PyTorch's pinned tensors."""

import ctypes
import faulthandler
import os
import resource
import signal

import pytest

import cupool
from both import (
    MIB,
    block,
    captured,
    cuda_runtime,
    keep_busy,
    load_kernels,
    on_both,
    on_cupool,
    same_on_both,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

SECONDS_TO_WAIT = 30


def pinned(mebibytes, value=0):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, pin_memory=True).fill_(value)


def usurpers():
    """Returns tensors that would lie wherever pinned memory had been given up."""
    return [pinned(8, 99) for _ in range(6)]


def host_statistic(name):
    return torch.cuda.host_memory_stats()[name]


@same_on_both
def test_pinned_tensors_are_pinned_mapped_and_from_the_pool():
    downloaded = block(2, 3).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    tensors = [pinned(8, 1), torch.full((1000,), 2, dtype=torch.uint8).pin_memory(), downloaded]
    assert (cupool.statistics(pinned=True).live_bytes >= sum(t.nbytes for t in tensors)) == on_cupool()
    for value, tensor in enumerate(tensors, 1):
        assert tensor.is_pinned()
        assert tensor[100:].is_pinned()
        assert tensor.pin_memory().data_ptr() == tensor.data_ptr()
        on_device, on_host = ctypes.c_void_p(), ctypes.c_void_p(tensor.data_ptr())
        assert cuda_runtime().cudaHostGetDevicePointer(ctypes.byref(on_device), on_host, 0) == 0
        assert on_device.value == on_host.value
        assert value_of(tensor.cuda(non_blocking=True)) == value
    assert not torch.ones(1000).is_pinned()
    assert pinned(0).cuda(non_blocking=True).numel() == 0

    grown = pinned(1, 4).resize_(4 * MIB)
    assert value_of(grown[:MIB]) == 4
    return grown.is_pinned()


@same_on_both
def test_host_memory_stats_has_the_stock_keys_and_true_values():
    tensors = [pinned(size) for size in (1, 4, 64)]  # Powers of two, which neither allocator rounds.
    assert (host_statistic("active_requests.current"), host_statistic("active_bytes.current")) == (
        3,
        69 * MIB,
    )
    reserved = host_statistic("allocated_bytes.current")
    assert reserved >= 69 * MIB
    assert host_statistic("num_host_alloc") > 0
    if on_cupool():
        assert reserved == cupool.statistics(pinned=True).reserved_bytes

    del tensors
    torch._C._host_emptyCache()
    if on_cupool():  # The stock allocator does not count the free of a block that no stream used.
        assert (host_statistic("active_requests.current"), host_statistic("active_bytes.current")) == (0, 0)
    assert host_statistic("allocated_bytes.current") == 0
    assert host_statistic("allocated_bytes.peak") >= reserved
    assert host_statistic("num_host_free") > 0

    torch.cuda.reset_peak_host_memory_stats()
    torch.cuda.reset_accumulated_host_memory_stats()
    assert [host_statistic(f"allocated_bytes.{name}") for name in ("peak", "allocated", "freed")] == [0, 0, 0]
    return list(torch.cuda.host_memory_stats())


@pytest.mark.parametrize("sizes", [[65], [33] * 12], ids=["one", "dozen"])
def test_large_pinned_tensors_waste_at_most_a_tenth(sizes):
    def scenario():
        tensors = [pinned(size) for size in sizes]
        assert all(tensor.is_pinned() for tensor in tensors)
        return host_statistic("allocated_bytes.current"), cupool.statistics(pinned=True).reserved_bytes

    (stock, _), (reported, reserved) = on_both(scenario)
    assert sum(sizes) * MIB <= reported == reserved <= 1.1 * sum(sizes) * MIB
    assert reserved <= stock


@same_on_both
def test_a_freed_block_is_not_reused_while_a_copy_is_pending():
    load_kernels()
    usurpers()  # Fills the cache, since growing it could wait for the GPU.
    uploaded, downloaded = block(4), block(8, 2)
    source, target = pinned(8, 1), pinned(8)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_busy()
        uploaded.copy_(source[4 * MIB :], non_blocking=True)
        target.copy_(downloaded, non_blocking=True)
    addresses = {source.data_ptr(), target.data_ptr()}
    del source, target

    early = [pinned(8, 99), pinned(8, 99)]
    assert side.query() or not addresses & {tensor.data_ptr() for tensor in early}
    early += usurpers()
    torch.cuda.synchronize()
    assert value_of(uploaded) == 1
    assert {value_of(tensor) for tensor in early} == {99}

    del early
    torch._C._host_emptyCache()
    assert host_statistic("allocated_bytes.current") == 0


@same_on_both
def test_a_block_pinned_in_a_capture_stays_with_the_graph_that_copies_from_it():
    def work():
        for value, target in enumerate(targets, 1):
            target.copy_(pinned(8, value), non_blocking=True)
        return pinned(8).copy_(targets[0], non_blocking=True)

    targets = [block(8), block(8)]
    graph, downloaded = captured(work)
    torch._C._host_emptyCache()
    bystanders = usurpers()
    graph.replay()
    torch.cuda.synchronize()
    assert [value_of(tensor) for tensor in (*targets, downloaded)] == [1, 2, 1]
    assert {value_of(tensor) for tensor in bystanders} == {99}


def test_a_block_pinned_before_a_capture_stays_until_the_graph_that_copies_from_it_is_gone():
    def work():
        targets[0].copy_(sources[0], non_blocking=True)
        targets[1].copy_(sources.pop(), non_blocking=True)

    cupool.torch.install()
    sources, targets = [pinned(8, 1), pinned(8, 2)], [block(8), block(8)]
    graph, _ = captured(work)
    sources.clear()
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    bystanders = usurpers()
    graph.replay()
    assert [value_of(target) for target in targets] == [1, 2]

    del graph, bystanders
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    assert cupool.statistics(pinned=True).live_bytes == 0
    assert host_statistic("active_bytes.current") == 0


@same_on_both
def test_a_data_loader_pins_its_batches():
    samples = [torch.full((2**16,), index) for index in range(64)]
    totals = []
    for options in ({}, {"num_workers": 2, "timeout": SECONDS_TO_WAIT}):
        for batch in torch.utils.data.DataLoader(samples, batch_size=4, pin_memory=True, **options):
            assert batch.is_pinned()
            totals.append(batch.cuda(non_blocking=True).sum())
    assert (cupool.statistics(pinned=True).allocations > 0) == on_cupool()
    assert (
        torch.stack(totals).tolist()
        == [2**16 * sum(range(first, first + 4)) for first in range(0, 64, 4)] * 2
    )


def test_a_forked_child_can_read_a_pinned_tensor_if_it_can_on_the_stock_allocator():
    def is_readable_in_a_fork(tensor):
        address, size = tensor.data_ptr(), tensor.nbytes
        child = os.fork()
        if child == 0:
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(SECONDS_TO_WAIT)
                os._exit(0 if ctypes.string_at(address, size) == b"\7" * size else 1)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    def scenario():
        assert is_readable_in_a_fork(torch.full((MIB,), 7, dtype=torch.uint8))
        return {size for size in (1, 65) if is_readable_in_a_fork(pinned(size, 7))}

    stock, ours = on_both(scenario)
    assert ours >= stock


def test_pinned_memory_stays_near_its_live_peak_while_sizes_grow_and_waits_for_no_kernel():
    def offload():
        load_kernels()
        side = torch.cuda.Stream()
        for mebibytes in range(8, 25, 2):
            source = block(mebibytes, mebibytes)
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(3_000_000_000 if mebibytes == 12 else 1)
            copies = [pinned(mebibytes).copy_(source, non_blocking=True) for _ in range(16)]
            assert mebibytes != 12 or not side.query()
            torch.cuda.synchronize()
            assert [value_of(copy.cuda()) for copy in copies] == [mebibytes] * 16
            del copies
        peak = host_statistic("allocated_bytes.peak")
        torch._C._host_emptyCache()
        assert host_statistic("allocated_bytes.current") <= 2 * MIB
        return peak

    stock, ours = on_both(offload)
    assert ours <= min(stock, 1.25 * 16 * 24 * MIB)


def test_a_small_pinned_tensor_does_not_keep_a_freed_backup():
    def keep_one():
        pinned(256)
        kept = pinned(4, 3)
        torch._C._host_emptyCache()
        assert value_of(kept) == 3
        return host_statistic("allocated_bytes.current")

    stock, ours = on_both(keep_one)
    assert ours <= stock
