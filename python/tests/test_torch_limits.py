"""Limits on PyTorch's memory, and what happens at them."""

import pytest

import cupool
from both import (
    MIB,
    UserAllocator,
    block,
    captured,
    empty,
    keep_busy,
    limit_to,
    on_cupool,
    runs_out_of_memory,
    same_on_both,
    statistic,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

LIMIT = 256


def in_mem_pool(work, user=None):
    pool = user.new_pool() if user else torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        result = work()
    return pool, result


def in_users_pool(work):
    return in_mem_pool(work, UserAllocator())


def check_that_private_pools_count():
    def fill_the_pool():
        with runs_out_of_memory():
            block(LIMIT + 64)
        return block(192)

    for in_private_pool in (captured, in_mem_pool, in_users_pool):
        owner, tensor = in_private_pool(fill_the_pool)
        size = tensor.nbytes
        assert size <= torch.cuda.memory_allocated() < size + MIB
        if on_cupool():
            assert size <= cupool.statistics().live_bytes < size + MIB

        del tensor
        with runs_out_of_memory():
            block(128)
        assert torch.cuda.memory_allocated() < MIB
        assert size <= torch.cuda.memory_reserved() <= LIMIT * MIB
        if on_cupool():
            assert cupool.statistics().live_bytes < MIB
            assert cupool.statistics().reserved_bytes == torch.cuda.memory_reserved()

        del owner
        assert value_of(block(128, 3)) == 3
        torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() <= LIMIT * MIB
    return statistic("num_ooms")


@same_on_both
def test_private_pools_count_towards_the_memory_fraction_and_the_statistics():
    limit_to(LIMIT)
    return check_that_private_pools_count()


def test_private_pools_count_towards_max_pool_size():
    cupool.torch.install(max_pool_size=LIMIT * MIB)
    check_that_private_pools_count()


@same_on_both
def test_the_memory_fraction_can_be_lowered_and_raised_while_tensors_live():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    limit_to(LIMIT)
    allowed = torch.cuda.get_per_process_memory_fraction() * torch.cuda.mem_get_info()[1]
    assert allowed == pytest.approx(LIMIT * MIB, rel=0.01)
    first = block(200, 1)
    with runs_out_of_memory():
        block(100)

    limit_to(4 * LIMIT)
    second = block(600, 2)
    limit_to(LIMIT // 2)
    with runs_out_of_memory():
        block(100)

    torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.get_per_process_memory_fraction() == 1
    assert [value_of(tensor) for tensor in (first, second, block(600, 3))] == [1, 2, 3]
    assert statistic("num_ooms") == 2


@same_on_both
def test_memory_that_is_idle_or_nearly_so_is_taken_back_before_a_request_fails():
    limit_to(LIMIT)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        block(200)
    tensor = block(210)
    with torch.cuda.stream(side):
        keep_busy()
    tensor.record_stream(side)
    del tensor
    assert value_of(block(220, 3)) == 3
    assert statistic("num_ooms") == 0
    assert torch.cuda.max_memory_reserved() <= LIMIT * MIB


@same_on_both
def test_every_observer_hears_of_a_failure_and_can_take_a_snapshot():
    reports, failures = [], []

    def report(device, size, allowed, device_free):
        reports.append((device, size, round(allowed / MIB)))

    def look_around(*_):
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        failures.extend(event for event in events if event["action"] == "oom")

    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(report)
    torch._C._cuda_attach_out_of_memory_observer(look_around)
    limit_to(LIMIT)
    held = block(200, 1)
    assert reports == []
    with runs_out_of_memory():
        block(100)

    assert reports == [(0, 100 * MIB, LIMIT)]
    (event,) = failures
    assert event["size"] == 100 * MIB
    assert event["device_free"] > 0
    assert "block" in [frame["name"] for frame in event["frames"]]
    assert value_of(held) == 1


@same_on_both
def test_an_absurd_request_raises_out_of_memory_and_the_program_goes_on():
    for size in (2**50, 2**60, 2**63 - 1):
        with runs_out_of_memory():
            empty(size)
    assert value_of(block(1, 3)) == 3


def test_a_later_install_moves_the_limit_and_the_pool_shrinks_to_it():
    cupool.torch.install(max_pool_size=256 * MIB)
    kept = block(64, 7)
    with runs_out_of_memory():
        block(1024)
    cupool.torch.install(max_pool_size="50%")
    assert len([block(512) for _ in range(8)]) == 8
    cupool.torch.install(max_pool_size=512 * MIB)
    with runs_out_of_memory():
        block(512)
    for _ in range(100):
        assert value_of(block(64, 1)) == 1
    assert (cupool.statistics().reserved_bytes <= 640 * MIB, value_of(kept)) == (True, 7)
