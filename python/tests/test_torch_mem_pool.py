"""`torch.cuda.MemPool`, with and without an allocator of the user's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from both import (
    MIB,
    ORDINARY,
    UserAllocator,
    block,
    captured,
    empty,
    keep_busy,
    limit_to,
    load_kernels,
    pool_of,
    runs_out_of_memory,
    same_on_both,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

SECONDS_TO_WAIT = 30


def segment_sizes(pool):
    return sorted(segment["total_size"] / MIB for segment in pool.snapshot())


def block_in(pool, mebibytes, value=0):
    with torch.cuda.use_mem_pool(pool):
        return block(mebibytes, value)


@same_on_both
def test_a_pool_keeps_fixed_segments_to_itself_until_it_is_destroyed():
    pool = torch.cuda.MemPool()
    assert (pool.use_count(), pool.snapshot()) == (1, [])
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        tensors = [empty(size) for size in (1000, MIB, 4 * MIB, 4 * MIB, 33 * MIB)]
    assert pool.use_count() == 1
    assert segment_sizes(pool) == [2, 20, 34]
    assert {pool_of(tensor) for tensor in tensors} == {pool.id}
    fields = "total_size", "requested_size", "segment_type", "is_expandable", "stream"
    segments = sorted([segment[field] for field in fields] for segment in pool.snapshot())

    address = tensors[-1].data_ptr()
    del tensors
    torch.cuda.empty_cache()
    assert pool_of(block(33)) == ORDINARY
    assert block_in(pool, 33).data_ptr() == address
    assert segment_sizes(pool) == [2, 20, 34]

    identity, reserved = pool.id, torch.cuda.memory_reserved()
    del pool
    assert torch.cuda.memory_snapshot(identity) == []
    assert torch.cuda.memory_reserved() == reserved - 56 * MIB
    return segments


@same_on_both
def test_the_innermost_pool_serves():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer):
        tensors = [block(1), block_in(inner, 1), block(1)]
    tensors.append(block(1))
    assert [pool_of(tensor) for tensor in tensors] == [outer.id, inner.id, outer.id, ORDINARY]


@same_on_both
def test_a_pool_serves_only_the_thread_that_entered_it():
    pools = [torch.cuda.MemPool() for _ in range(4)]
    everyone = threading.Barrier(len(pools) + 1, timeout=SECONDS_TO_WAIT)

    def allocate_with_the_others():
        everyone.wait()
        tensors = [block(1) for _ in range(20)]
        torch.cuda.empty_cache()
        everyone.wait()
        return tensors

    def allocate_in(pool):
        with torch.cuda.use_mem_pool(pool):
            return allocate_with_the_others()

    with ThreadPoolExecutor(len(pools)) as threads:
        pending = threads.map(allocate_in, pools, timeout=SECONDS_TO_WAIT)
        groups = [allocate_with_the_others(), *pending]
    owners = [{pool_of(tensor) for tensor in group} for group in groups]
    assert owners == [{ORDINARY}, *({pool.id} for pool in pools)]
    return [segment_sizes(pool) for pool in pools]


@same_on_both
def test_a_pool_does_not_reuse_a_block_that_another_stream_still_reads():
    load_kernels()
    pool, reader, copy = torch.cuda.MemPool(), torch.cuda.Stream(), block(32)
    source = block_in(pool, 32, 1)
    reader.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(reader):
        keep_busy()
        copy.copy_(source)
    source.record_stream(reader)
    del source
    usurper = block_in(pool, 32, 2)
    torch.cuda.synchronize()
    assert (value_of(copy), value_of(usurper)) == (1, 2)


@same_on_both
def test_only_a_pool_marked_use_on_oom_lends_its_idle_memory():
    limit_to(200)
    miser = torch.cuda.MemPool()
    block_in(miser, 128)
    with runs_out_of_memory():
        block(100)
    del miser

    lender = torch.cuda.MemPool(use_on_oom=True)
    block_in(lender, 128)
    assert pool_of(block(1)) == ORDINARY, "it lends only as a last resort"
    borrower = block(100, 5)
    assert (pool_of(borrower), value_of(borrower)) == (lender.id, 5)
    with runs_out_of_memory():
        block(100)
    del borrower
    assert pool_of(block_in(lender, 128)) == lender.id
    assert segment_sizes(lender) == [128]

    del lender
    assert pool_of(block(160)) == ORDINARY


@same_on_both
def test_a_pool_marked_no_split_gives_each_tensor_a_segment():
    pool = torch.cuda.MemPool(no_split=True)
    tensors = [block_in(pool, size) for size in (1, 1, 4, 4)]
    assert segment_sizes(pool) == [2, 2, 20, 20]
    assert {tensor.data_ptr() for tensor in tensors} == {segment["address"] for segment in pool.snapshot()}
    del tensors
    assert pool_of(block_in(pool, 6)) == pool.id
    assert segment_sizes(pool) == [2, 2, 20, 20]


@same_on_both
def test_a_graph_can_be_captured_into_a_pool():
    source, user, sizes = block(32, 1), UserAllocator(), []
    for pool in (torch.cuda.MemPool(), user.new_pool()):
        graph, result = captured(lambda: (source + 1) * 2, pool.id)
        assert (pool.use_count(), pool_of(result)) == (2, pool.id)
        torch.cuda.empty_cache()
        bystander = block(64, 99)
        graph.replay()
        assert (value_of(result), value_of(bystander)) == (4, 99)
        del graph, result
        assert pool.use_count() == 1
        sizes.append(segment_sizes(pool))
    del pool
    assert [size for _, size in user.given] == [32 * MIB] * 2
    assert sorted(user.returned) == sorted(user.given)
    return sizes


@same_on_both
def test_a_users_allocator_supplies_every_segment_and_gets_each_back():
    user = UserAllocator()
    pool = user.new_pool()
    tensors = [block_in(pool, size, size) for size in (1, 1, 1, 4, 4, 33)]
    assert [value_of(tensor) for tensor in tensors] == [1, 1, 1, 4, 4, 33]
    assert [size / MIB for _, size in user.given] == [2, 2, 20, 34]
    assert {(segment["address"], segment["total_size"]) for segment in pool.snapshot()} == set(user.given)

    survivor = tensors.pop()
    del tensors
    torch.cuda.empty_cache()
    assert user.returned == []
    del pool
    assert sorted(user.returned) == sorted(user.given[:-1])
    assert value_of(survivor) == 33
    del survivor
    torch.cuda.empty_cache()
    assert sorted(user.returned) == sorted(user.given)
    assert torch.cuda.memory_reserved() == 0


@same_on_both
def test_a_users_allocator_that_refuses_raises_out_of_memory():
    user = UserAllocator(allocate=lambda pointer, size: 1)
    pool = user.new_pool()
    with runs_out_of_memory():
        block_in(pool, 8)
    assert (pool.use_count(), pool.snapshot(), user.returned) == (1, [], [])
    assert value_of(block(8, 3)) == 3
