"""The private pools of PyTorch's CUDA graphs: sharing, lifetime and checkpoints."""

import functools
import gc

import pytest

import cupool
from both import (
    MIB,
    ORDINARY,
    block,
    captured,
    empty,
    keep_busy,
    load_kernels,
    on_both,
    on_cupool,
    pool_of,
    same_on_both,
    segment_of,
    statistic,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def reserved_by(pool):
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool))


def live_in(pool, addresses):
    return torch._C._cuda_checkPoolLiveAllocations(0, pool, set(addresses))


def take_all_free_memory():
    """Returns tensors that would lie wherever a graph's memory had been given up."""
    torch.cuda.empty_cache()
    return [block(32, 99) for _ in range(8)]


@pytest.mark.parametrize("sizes", [[32] * 32, range(2, 66, 2)], ids=["equal", "growing"])
def test_graphs_that_share_a_pool_take_no_more_than_on_the_stock_allocator(sizes):
    def scenario():
        source, target = block(max(sizes), 1), block(max(sizes))
        pool = torch.cuda.graph_pool_handle()

        def work(index):
            size = sizes[index] * MIB
            target[:size].copy_((source[:size] + index) * 2)

        graphs = [captured(functools.partial(work, index), pool)[0] for index in range(len(sizes))]
        reserved = torch.cuda.memory_reserved()
        assert reserved_by(pool) >= 2 * source.nbytes
        bystanders = take_all_free_memory()
        for index, graph in enumerate(graphs):
            graph.replay()
            assert value_of(target[: sizes[index] * MIB]) == (1 + index) * 2
        assert {value_of(tensor) for tensor in bystanders} == {99}
        return reserved

    stock, ours = on_both(scenario)
    assert ours <= 1.1 * stock


@same_on_both
def test_a_pool_lasts_until_its_last_graph_and_its_last_tensor_are_gone():
    source = block(32, 1)
    first, passed = captured(lambda: (source + 1) * 2)
    pool = first.pool()
    second, result = captured(lambda passed=passed: (passed + 1) * 2, pool)
    assert (pool_of(source), pool_of(passed), pool_of(result)) == (ORDINARY, pool, pool)
    assert segment_of(result)["is_expandable"] == on_cupool()
    size = reserved_by(pool)

    first.replay()
    del first, passed
    bystanders = take_all_free_memory()
    assert reserved_by(pool) == size
    second.replay()
    assert value_of(result) == 10

    second.reset()
    bystanders += take_all_free_memory()
    assert result.nbytes <= reserved_by(pool) < size
    assert value_of(result) == 10
    assert {value_of(tensor) for tensor in bystanders} == {99}

    del result, bystanders
    torch.cuda.empty_cache()
    assert reserved_by(pool) == 0
    assert torch.cuda.memory_reserved() < 2 * source.nbytes
    return statistic("allocation.all.current")


@same_on_both
def test_a_replay_finishes_in_the_memory_of_a_graph_that_is_destroyed_meanwhile():
    def work():
        temporary = block(32, 1)
        keep_busy()
        target.copy_(temporary.add_(1))

    load_kernels()
    target, side = block(32), torch.cuda.Stream()
    graph, _ = captured(work)
    graph.replay()
    del graph
    with torch.cuda.stream(side):
        bystanders = [block(32, 99), *take_all_free_memory()]
    torch.cuda.synchronize()
    assert value_of(target) == 2
    assert {value_of(tensor) for tensor in bystanders} == {99}


@same_on_both
def test_record_stream_keeps_a_tensor_through_a_capture_and_no_longer():
    source, side = block(8, 1), torch.cuda.Stream()
    older = [block(8)]
    older[0].record_stream(side)

    def work():
        older.clear()
        shared = source + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            branch = shared * 10
        shared.record_stream(side)
        address = shared.data_ptr()
        del shared
        trunk = source + 4
        assert trunk.data_ptr() != address
        torch.cuda.current_stream().wait_stream(side)
        return trunk + branch, branch

    graph, (result, branch) = captured(work)
    assert pool_of(branch) == graph.pool()
    graph.replay()
    assert value_of(result) == 25
    torch.cuda.empty_cache()
    assert statistic("active.all.current") == statistic("allocation.all.current")
    return statistic("allocation.all.current")


@same_on_both
def test_a_checkpoint_brings_back_the_blocks_that_were_live_and_frees_the_others():
    sizes, device = (1, 8, 24), torch.device("cuda", 0)
    first, tensors = captured(lambda: [block(size, size) for size in sizes])
    pool, addresses = first.pool(), [tensor.data_ptr() for tensor in tensors]
    assert live_in(pool, addresses)
    assert not live_in(pool, addresses[1:])
    checkpoint = torch._C._cuda_getCheckpointState(0, pool)
    del tensors
    assert live_in(pool, [])
    assert not live_in(pool, addresses)

    _second, stale = captured(lambda: [block(8), block(40)], pool)
    storages = [
        torch._C._construct_storage_from_data_pointer(address, device, size * MIB)
        for address, size in zip(addresses, sizes, strict=True)
    ]
    to_disown = [tensor.untyped_storage()._cdata for tensor in stale]
    to_own = [storage._cdata for storage in storages[:2]]
    torch._C._cuda_setCheckpointPoolState(0, checkpoint, to_disown, to_own)
    del stale
    assert live_in(pool, addresses)
    assert [torch._C._has_Standard_Deleter(storage._cdata) for storage in storages] == [True, True, False]
    counts = [statistic("allocation.all.current"), statistic("requested_bytes.all.current")]

    third, later = captured(lambda: [block(size, 99) for size in sizes], pool)
    first.replay()
    third.replay()
    assert tuple(value_of(empty(0).set_(storage)) for storage in storages) == sizes

    del later, storages
    assert live_in(pool, addresses[2:])
    torch.cuda.caching_allocator_delete(addresses[2])
    assert live_in(pool, [])
    return [*counts, statistic("allocation.all.current")]


def test_empty_cache_releases_memory_after_a_failed_capture():
    cupool.torch.install()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        block(8)
        with pytest.raises(RuntimeError, match="captur"):
            stream.synchronize()
        with pytest.raises(RuntimeError, match="captur"):
            graph.capture_end()

    def check_that_memory_comes_and_goes():
        with torch.cuda.stream(stream):
            tensor = block(512, 1)
            assert (value_of(tensor), pool_of(tensor)) == (1, ORDINARY)
        tensor.record_stream(torch.cuda.default_stream())
        del tensor
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= 64 * MIB

    check_that_memory_comes_and_goes()
    del graph
    gc.collect()
    check_that_memory_comes_and_goes()


@pytest.mark.parametrize("joins", [True, False])
def test_a_capture_reuses_a_recorded_tensor_only_after_a_join(joins):
    def fork_and_join():
        torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
        side, total = torch.cuda.Stream(), torch.zeros(4 * MIB, device="cuda")

        def work():
            main = torch.cuda.current_stream()
            for value in range(16):
                part = torch.full_like(total, value)
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    torch.cuda._sleep(2_000_000)
                    total.add_(part)
                part.record_stream(side)
                del part
                if joins:
                    main.wait_stream(side)
                    total.add_(0)
            main.wait_stream(side)

        graph, _ = captured(work)
        graph.replay()
        assert value_of(total) == sum(range(16))
        return torch.cuda.memory_reserved()

    stock, ours = on_both(fork_and_join)
    assert not joins or ours <= stock
