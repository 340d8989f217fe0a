"""The PyTorch backend's engine and the package's functions, over the simulated driver."""

import csv
import os
import types

import pytest

import cupool
from cupool import _native
from simulated_gpu import LEGACY_STREAM, machine, simulated
from simulated_torch import Graph, allocate, empty_cache, engine, free, record_stream

pytestmark = simulated

MIB = 2**20
SIZE = 8 * MIB


def allocate_pinned(size):
    """As CuPy would."""
    stream = types.SimpleNamespace(ptr=0)
    cupy = types.SimpleNamespace(current_stream=lambda device: stream, UnownedMemory=None, MemoryPointer=None)
    cupy.Stream = None
    cupy.PinnedMemoryPointer = lambda memory, offset: memory
    return _native.cupy_allocators(cupy)[1](size)


def write_new_block(gpu, device, stream):
    pointer = allocate(SIZE, device, stream)
    gpu.fill(stream or LEGACY_STREAM, pointer, SIZE, 99)
    return pointer


def test_sizes_are_multiples_of_512():
    with machine():
        assert {allocate(size) % 512 for size in (1, 256, 257, 513)} == {0}
        assert (cupool.statistics().allocations, cupool.statistics().live_bytes) == (4, 5 * 512)


@pytest.mark.parametrize(
    ("environment", "virtual_memory", "expected"),
    [
        ({}, True, "pages"),
        ({}, False, "driver_pool"),
        ({"CUPOOL_BACKING": "driver_pool"}, True, "driver_pool"),
        ({"CUPOOL_CACHE": "0"}, True, "driver_pool"),
    ],
)
def test_device_memory_is_on_pages_wherever_it_can_be(environment, virtual_memory, expected):
    os.environ.update(environment)
    with machine(gpus=2, virtual_memory=virtual_memory) as gpu:
        assert cupool.backing() is None
        write_new_block(gpu, 0, None)
        assert (cupool.backing(), cupool.backing(1)) == (expected, None)
        assert cupool.statistics().reserved_bytes == (SIZE if expected == "pages" else 32 * MIB)


def test_each_device_has_its_own_pools_and_statistics_default_to_the_current_one():
    with machine(gpus=2) as gpu:
        allocate(MIB)
        allocate(2 * MIB, 1, None)
        assert gpu.device() == 0
        assert [cupool.statistics(device).live_bytes for device in (None, 0, 1)] == [MIB, MIB, 2 * MIB]
        gpu.set_device(1)
        assert cupool.statistics().live_bytes == 2 * MIB
        pinned = allocate_pinned(3 * MIB)
        assert [cupool.statistics(device, pinned=True).live_bytes for device in (0, 1)] == [0, pinned.size]


@pytest.mark.parametrize("current", [0, -1])
def test_a_free_on_the_null_stream_means_the_blocks_device_whichever_is_current(current):
    with machine(gpus=2) as gpu:
        gpu.set_device(1)
        side = gpu.create_stream()
        pointer = allocate(SIZE, 1, None)
        gpu.synchronize(LEGACY_STREAM)
        gpu.keep_busy(LEGACY_STREAM)
        gpu.fill(LEGACY_STREAM, pointer, SIZE, 1)
        gpu.set_device(current)
        free(pointer)
        assert gpu.device() == current
        gpu.set_device(1)
        write_new_block(gpu, 1, side)
        assert write_new_block(gpu, 1, None) == pointer


@pytest.mark.parametrize(
    ("used", "peer_access", "grants"), [([0, 2], True, 2), ([0, 2], False, 0), ([1], True, 0)]
)
def test_the_devices_in_use_can_reach_each_others_memory_and_no_other_can(used, peer_access, grants):
    with machine(gpus=3, peer_access=peer_access) as gpu:
        blocks = [allocate(SIZE, device, None) for device in used]
        assert gpu.calls(b"cuMemPoolSetAccess") == grants
        assert (
            sum(gpu.can_reach(device, block) for device in range(3) for block in blocks) == len(used) + grants
        )


def test_record_stream_covers_the_default_stream_of_another_device():
    with machine(gpus=2) as gpu:
        pointer = write_new_block(gpu, 0, None)
        gpu.synchronize(LEGACY_STREAM)
        gpu.set_device(1)
        allocate(SIZE, 1, None)
        gpu.keep_busy(LEGACY_STREAM)
        gpu.expect(LEGACY_STREAM, pointer, SIZE, 99)
        gpu.set_device(0)
        record_stream(pointer + 4096, 1, None)
        free(pointer)
        assert write_new_block(gpu, 0, None) != pointer


def test_record_stream_ignores_null_and_foreign_memory():
    with machine() as gpu:
        pointer = allocate(SIZE)
        for foreign in (None, 4096):
            record_stream(foreign, 0, gpu.create_stream())
        free(pointer)
        assert allocate(SIZE) == pointer


def pass_a_block_between_graphs(gpu, shared):
    """Returns a graph that writes to a block, after the block and the graph that allocated it are gone."""
    stream = gpu.create_stream()
    with Graph(gpu, stream) as first:
        pointer = write_new_block(gpu, 0, stream)
    with Graph(gpu, stream, first.pool if shared else None) as second:
        gpu.fill(stream, pointer, SIZE, 2)
    free(pointer)
    first.destroy()
    return second


@pytest.mark.parametrize("shared", [True, False])
def test_a_block_from_one_graph_lasts_as_long_as_a_later_graph(shared):
    with machine() as gpu:
        second = pass_a_block_between_graphs(gpu, shared)
        empty_cache()
        bystander = write_new_block(gpu, 0, None)
        gpu.launch(second.handle, LEGACY_STREAM)
        gpu.expect(LEGACY_STREAM, bystander, SIZE, 99)
        free(bystander)
        second.destroy()
        empty_cache()
        assert cupool.statistics().reserved_bytes == 0


def test_exhaustion_takes_back_a_block_that_graphs_passed_once_their_launches_end():
    with machine() as gpu:
        _native.set_max_pool_size(SIZE)
        second, side = pass_a_block_between_graphs(gpu, shared=True), gpu.create_stream()
        with pytest.raises(MemoryError):
            _native.allocate(0, SIZE, 0)
        gpu.keep_busy(side)
        gpu.launch(second.handle, side)
        second.destroy()
        assert write_new_block(gpu, 0, None)


def test_a_failed_wait_for_the_device_loses_no_block_that_graphs_passed():
    with machine() as gpu:
        pass_a_block_between_graphs(gpu, shared=True).destroy()
        gpu.fail_once(b"cuCtxSynchronize")
        with pytest.raises(RuntimeError, match="cuCtxSynchronize"):
            cupool.trim()
        cupool.trim()
        assert cupool.statistics().reserved_bytes == 0


def test_a_block_from_a_capture_is_freed_without_its_stream_once_that_capture_has_ended():
    with machine() as gpu:
        body = gpu.create_stream()
        with Graph(gpu, body) as graph:
            pointer = write_new_block(gpu, 0, body)
        gpu.destroy_stream(body)
        free(pointer)
        graph.destroy()
        empty_cache()
        assert cupool.statistics().reserved_bytes == 0


def test_empty_cache_waits_until_a_capture_has_ended():
    with machine() as gpu:
        for _ in range(1000):
            free(write_new_block(gpu, 0, None))
        with Graph(gpu, gpu.create_stream()):
            empty_cache()
        assert cupool.statistics().cached_bytes >= SIZE
        empty_cache()
        assert cupool.statistics().reserved_bytes == 0


def test_trim_keeps_what_it_is_asked_to_and_covers_pinned_memory():
    with machine():
        for pointer in [allocate(64 * MIB) for _ in range(4)]:
            free(pointer)
        allocate_pinned(MIB)
        cupool.trim(128 * MIB)
        assert cupool.statistics().reserved_bytes == 128 * MIB
        assert cupool.statistics(pinned=True).reserved_bytes > 0
        cupool.trim()
        assert cupool.statistics().reserved_bytes == cupool.statistics(pinned=True).reserved_bytes == 0


def test_peaks_last_until_they_are_reset():
    with machine():
        allocate(SIZE)
        free(allocate(256 * MIB))
        empty_cache()
        assert engine().peak_bytes(False) == SIZE + 256 * MIB
        assert engine().peak_bytes(True) >= SIZE + 256 * MIB
        assert cupool.statistics().live_bytes == SIZE
        engine().reset_peaks()
        assert cupool.statistics().live_bytes == SIZE
        assert engine().peak_bytes(False) == SIZE
        assert engine().peak_bytes(True) < 256 * MIB


def test_failures_become_pythons_exceptions():
    with machine():
        _native.set_max_pool_size(SIZE)
        with pytest.raises(MemoryError, match=r"requested 16\.0 MiB with 0 B live"):
            _native.allocate(0, 2 * SIZE, 0)
        with pytest.raises(ValueError, match="device 5"):
            _native.allocate(5, SIZE, 0)


def test_the_limit_of_a_pool_in_use_can_move():
    with machine():
        _native.set_max_pool_size(SIZE)
        allocate(SIZE)
        with pytest.raises(cupool.OutOfMemoryError):
            _native.allocate(0, 512, 0)
        _native.set_max_pool_size(50.0)
        free(allocate(512))
        _native.set_max_pool_size(SIZE)
        with pytest.raises(cupool.OutOfMemoryError):
            _native.allocate(0, 512, 0)


def test_a_trace_holds_what_happened_between_its_start_and_stop(tmp_path):
    with machine():
        allocate(512)
        cupool.start_trace(tmp_path / "step.csv")
        free(allocate(SIZE))
        assert cupool.stop_trace() == [tmp_path / "step.csv"]
        allocate(512)
    lines = [line for line in (tmp_path / "step.csv").read_text().splitlines() if not line.startswith("#")]
    rows = [(row["Action"], int(row["Size"])) for row in csv.DictReader(lines)]
    assert rows == [("allocate", SIZE), ("free", SIZE)]
