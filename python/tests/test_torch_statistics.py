"""PyTorch's memory statistics, and the profiler's."""

import json
import random

import pytest

from both import (
    MIB,
    block,
    empty,
    keep_busy,
    limit_to,
    load_kernels,
    on_both,
    own_path,
    runs_out_of_memory,
    same_on_both,
    segment_of,
    statistic,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

ALIGNMENT = 512
EXACT = ("allocation.", "requested_bytes.")  # What does not depend on where blocks are placed.


def churn():
    """Returns the survivors of many tensors, from one byte to 32 MiB."""
    sizes, live = random.Random(0), [None] * 40
    for _ in range(400):
        live[sizes.randrange(len(live))] = empty(int(2 ** sizes.uniform(0, 25)))
    return [tensor for tensor in live if tensor is not None] + [empty(MIB), empty(MIB + 1)]


def starting_with(prefixes, statistics):
    return {name: value for name, value in statistics.items() if name.startswith(prefixes)}


def counters(statistics):
    """The names that have a current, a peak, an allocated and a freed value."""
    return [name.removesuffix(".current") for name in statistics if name.endswith(".current")]


def test_memory_stats_has_the_stock_keys_and_true_values():
    def scenario():
        assert {torch.cuda.memory_allocated(), torch.cuda.memory_reserved()} == {0}
        tensors = churn()
        torch.cuda.empty_cache()
        now = torch.cuda.memory_stats()
        for name in counters(now):
            assert now[f"{name}.current"] == now[f"{name}.allocated"] - now[f"{name}.freed"], name
            assert 0 <= now[f"{name}.current"] <= now[f"{name}.peak"], name
            if name.endswith(".all"):
                parts = (now[name.replace(".all", f".{part}_pool.current")] for part in ("small", "large"))
                assert now[f"{name}.current"] == sum(parts), name
        assert now["allocation.all.current"] == len(tensors)
        assert now["reserved_bytes.all.peak"] >= now["allocated_bytes.all.peak"]
        assert now["num_device_alloc"] > 0
        assert now["num_device_free"] > 0
        return dict(now), [tensor.nbytes for tensor in tensors]

    (stock, _), (ours, sizes) = on_both(scenario)
    assert list(ours) == list(stock)
    assert starting_with((*EXACT, "active."), ours) == starting_with((*EXACT, "active."), stock)
    assert ours["requested_bytes.all.current"] == sum(sizes)
    assert ours["allocated_bytes.all.current"] == sum(size + -size % ALIGNMENT for size in sizes)
    for name, value in starting_with("allocated_bytes.", ours).items():
        assert value <= stock[name], name


@same_on_both
def test_a_block_that_waits_for_a_stream_is_active_but_not_allocated():
    def read():
        now = torch.cuda.memory_stats()
        names = "allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"
        return [now[f"{name}.all.current"] for name in names]

    load_kernels()
    tensor, reader = block(8), torch.cuda.Stream()
    address = segment_of(tensor)["address"]
    with torch.cuda.stream(reader):
        keep_busy()
    tensor.record_stream(reader)
    del tensor
    waiting, segments = read(), torch.cuda.memory_snapshot()
    assert waiting == [0, 0, 1, 8 * MIB, 8 * MIB]
    (segment,) = (segment for segment in segments if segment["address"] == address)
    assert (segment["allocated_size"], segment["active_size"]) == (0, 8 * MIB)

    torch.cuda.empty_cache()
    assert read() == [0] * 5
    return [part["state"] for part in segment["blocks"] if part["state"] != "inactive"]


@same_on_both
def test_inactive_split_bytes_is_what_empty_cache_cannot_release():
    tensors = churn()
    block(256)
    stuck, active = statistic("inactive_split_bytes.all.current"), statistic("active_bytes.all.current")
    assert 0 < stuck < torch.cuda.memory_reserved() - active
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == active + stuck
    assert statistic("inactive_split_bytes.all.current") == stuck

    del tensors
    assert statistic("inactive_split_bytes.all.current") == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@same_on_both
def test_each_reset_clears_its_own_values_and_no_others():
    tensors = churn()
    limit_to(1024)
    with runs_out_of_memory():
        block(2048)
    before = torch.cuda.memory_stats()
    assert before["num_ooms"] == 1

    torch.cuda.reset_peak_memory_stats()
    expected = before | {f"{name}.peak": before[f"{name}.current"] for name in counters(before)}
    assert torch.cuda.memory_stats() == expected != before

    torch.cuda.reset_accumulated_memory_stats()
    expected |= {name: 0 for name in before if name.endswith((".allocated", ".freed")) or "num_" in name}
    assert torch.cuda.memory_stats() == expected

    tensors.append(block(2))
    return starting_with(EXACT, torch.cuda.memory_stats())


@same_on_both
def test_memory_summary_has_the_stock_rows_and_counts():
    tensors = churn()
    rows = [[cell.strip() for cell in line.split("|")] for line in torch.cuda.memory_summary().splitlines()]
    cells = {row[1]: row[2:-1] for row in rows}
    assert cells["Allocations"][0] == str(len(tensors))
    return list(cells), cells["Allocations"], cells["Requested memory"]


@same_on_both
def test_torch_accelerator_reads_and_controls_the_same_allocator():
    accelerator = torch.accelerator
    kept = block(32)
    block(256)
    assert (accelerator.memory_allocated(), accelerator.max_memory_allocated()) == (kept.nbytes, 288 * MIB)
    assert accelerator.memory_reserved() == torch.cuda.memory_reserved() >= 288 * MIB
    assert accelerator.memory_stats().items() <= torch.cuda.memory_stats().items()

    accelerator.empty_cache()
    assert accelerator.memory_reserved() < 128 * MIB < accelerator.max_memory_reserved()
    accelerator.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == kept.nbytes
    accelerator.reset_accumulated_memory_stats()
    assert statistic("allocation.all.allocated") == 0

    free, total = accelerator.get_memory_info()
    assert 0 < free < total == torch.cuda.mem_get_info()[1]
    return list(accelerator.memory_stats())


@same_on_both
def test_the_profiler_sees_allocations_frees_and_failures(tmp_path):
    limit_to(256)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tensors = [empty(1000), empty(32 * MIB)]
        small, large = (tensor.data_ptr() for tensor in tensors)
        tensors.pop()
        with runs_out_of_memory():
            empty(512 * MIB)
        tensors.pop()
    path = own_path(tmp_path)
    profile.export_chrome_trace(str(path))
    events = sorted(json.loads(path.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))

    def on_the_gpu(name):
        reports = [event["args"] for event in events if event.get("name") == name]
        return [report for report in reports if report["Device Type"] == torch.autograd.DeviceType.CUDA.value]

    reports = on_the_gpu("[memory]")
    assert [(report["Addr"], report["Bytes"], report["Total Allocated"]) for report in reports] == [
        (small, 1024, 1024),
        (large, 32 * MIB, 32 * MIB + 1024),
        (large, -32 * MIB, 1024),
        (small, -1024, 0),
    ]
    assert all(report["Total Reserved"] >= report["Total Allocated"] for report in reports)
    assert [report["Bytes"] for report in on_the_gpu("[OutOfMemory]")] == [512 * MIB]
    return {row.key: row.self_device_memory_usage for row in profile.key_averages() if "empty" in row.key}
