"""Snapshots of PyTorch's memory, its recorded history, and PyTorch's viewer of both."""

import itertools
import pickle
import random

import pytest

from both import MIB, ORDINARY, block, captured, empty, on_cupool, own_path, same_on_both, segment_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

LIFE = ["alloc", "free_requested", "free_completed"]
GROWTH, SHRINKAGE = ("segment_alloc", "segment_map"), ("segment_free", "segment_unmap")


def record(enabled="all", **options):
    """Starts a new history. It has Python's frames only, because naming those of C++ takes seconds."""
    torch.cuda.memory._record_memory_history(None)
    torch.cuda.memory._record_memory_history(enabled, stacks="python", **options)


def history(actions=None):
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    return [event for event in events if actions is None or event["action"] in actions]


def functions(entry):
    return [frame["name"] for frame in entry.get("frames", [])]


def block_of(tensor):
    (found,) = (part for part in segment_of(tensor)["blocks"] if part["address"] == tensor.data_ptr())
    return found


def use_every_kind_of_memory(after_each_stage=lambda: None):
    """Churns on two streams, in a graph and in a `MemPool`. Returns what has to stay alive."""
    choices, live = random.Random(0), [None] * 24
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]

    def churn(steps):
        for _ in range(steps):
            live[choices.randrange(len(live))] = empty(int(2 ** choices.uniform(8, 26)))

    for stage in range(12):
        with torch.cuda.stream(streams[stage % 2]):
            churn(20)
            block(40 + 8 * stage).record_stream(streams[1 - stage % 2])
        if stage % 4 == 3:
            torch.cuda.empty_cache()
        after_each_stage()
    for _ in range(2):  # The second graph and pool replace the first.
        graph, result = captured(lambda: (block(24) + 1) * 2)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            churn(20)
        after_each_stage()
    torch.cuda.empty_cache()
    after_each_stage()
    return live, graph, result, pool


def check_snapshot_against_statistics():
    torch.cuda.synchronize()
    empty(1)  # Lets the allocator notice which streams have finished.
    segments, statistics = torch.cuda.memory_snapshot(), torch.cuda.memory_stats()
    for segment in segments:
        address = segment["address"]
        for part in segment["blocks"]:
            assert part["address"] == address
            address += part["size"]
        assert address == segment["address"] + segment["total_size"]
        live = [part for part in segment["blocks"] if part["state"] == "active_allocated"]
        assert segment["allocated_size"] == sum(part["size"] for part in live)
    for lower, upper in itertools.pairwise(sorted(segments, key=lambda segment: segment["address"])):
        assert lower["address"] + lower["total_size"] <= upper["address"]

    totals = {
        "reserved_bytes": "total_size",
        "allocated_bytes": "allocated_size",
        "active_bytes": "active_size",
        "requested_bytes": "requested_size",
    }
    for kind in ("small", "large"):
        group = [segment for segment in segments if segment["segment_type"] == kind]
        assert statistics[f"segment.{kind}_pool.current"] == len(group), kind
        for name, field in totals.items():
            total = sum(segment[field] for segment in group)
            assert statistics[f"{name}.{kind}_pool.current"] == total, (name, kind)


@same_on_both
def test_a_snapshot_adds_up_to_the_statistics():
    assert torch.cuda.memory_snapshot() == []
    _kept = use_every_kind_of_memory(check_snapshot_against_statistics)
    with torch.cuda.stream(torch.cuda.Stream()):
        ordinary = segment_of(block(128))
    assert (ordinary["segment_pool_id"], ordinary["is_expandable"]) == (ORDINARY, on_cupool())
    assert (ordinary["stream"] == 0) == on_cupool()

    snapshot = torch.cuda.memory._snapshot()
    parts = [part for segment in snapshot["segments"] for part in segment["blocks"]]
    live = sorted(part["requested_size"] for part in parts if part["state"] == "active_allocated")
    settings = snapshot["allocator_settings"]
    assert settings.pop("expandable_segments") == on_cupool()
    assert settings.pop("PYTORCH_CUDA_ALLOC_CONF") == ("expandable_segments:True" if on_cupool() else "")
    return live, sorted(snapshot), sorted(ordinary), sorted(parts[0]), settings


@same_on_both
def test_history_says_who_allocated_and_who_freed_each_tensor():
    def make():
        return [empty(1000)]

    def drop(tensors):
        tensors.clear()

    record(global_record_annotations=True)
    assert torch._C._cuda_isHistoryEnabled()
    stream = torch.cuda.Stream()
    torch.cuda.memory._set_memory_metadata("first step")
    assert torch.cuda.memory._get_memory_metadata() == "first step"
    with torch.cuda.stream(stream), torch.profiler.record_function("making"):
        tensors = make()
    address = tensors[0].data_ptr()
    assert "make" in functions(block_of(tensors[0]))
    torch.cuda.memory._set_memory_metadata("")
    drop(tensors)

    events = history(LIFE)
    assert [event["action"] for event in events] == LIFE
    places = {(event["addr"], event["size"], event["stream"]) for event in events}
    assert places == {(address, 1000, stream.cuda_stream)}
    assert [event["user_metadata"] for event in events] == ["first step", "", ""]
    assert "make" in functions(events[0])
    assert "drop" in functions(events[1])
    assert 0 < events[0]["time_us"] <= events[1]["time_us"] <= events[2]["time_us"]
    notes = torch.cuda.memory._snapshot()["external_annotations"]
    return [sorted(event) for event in events], [(note.get("name"), note.get("stage")) for note in notes]


@same_on_both
def test_history_keeps_only_what_was_asked_for():
    def churn():
        for size in range(1, 21):
            empty(size)

    anchor = empty(1)  # Holds a segment, so that the others need none.
    assert (history(), functions(block_of(anchor))) == ([], [])

    record(max_entries=6)
    churn()
    assert [(event["size"], event["action"]) for event in history()] == [*itertools.product((19, 20), LIFE)]

    record(skip_actions=["free_requested"])
    churn()
    assert [event["action"] for event in history(LIFE)] == ["alloc", "free_completed"] * 20
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    assert history(LIFE) == []

    frames = {}
    for context in (None, "state", "alloc", "all"):
        record(context=context)
        tensor = empty(1)
        in_state = "empty" in functions(block_of(tensor))
        del tensor
        frames[context] = in_state, ["empty" in functions(event) for event in history(LIFE)]
    assert frames[None] == (False, [False, False, False])
    assert frames["all"] == (True, [True, False, False])

    record(None)
    churn()
    assert (torch._C._cuda_isHistoryEnabled(), history()) == (False, [])
    return frames


@same_on_both
def test_history_names_fixed_segments_and_pages_differently():
    def segment_actions():
        return [action for action, _ in itertools.groupby(e["action"] for e in history(GROWTH + SHRINKAGE))]

    record()
    block(64)
    torch.cuda.empty_cache()
    expected = ["segment_map", "segment_unmap"] if on_cupool() else ["segment_alloc", "segment_free"]
    assert segment_actions() == expected

    record()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(4)
    del pool
    assert segment_actions() == ["segment_alloc", "segment_free"]
    return [(event["action"], event["size"]) for event in history()[:5]]


@same_on_both
def test_undoing_the_history_never_leaves_a_live_block_outside_the_segments():
    record()
    _kept = use_every_kind_of_memory()
    snapshot = torch.cuda.memory._snapshot()
    segments, events = snapshot["segments"], snapshot["device_traces"][0]
    spans = [(segment["address"], segment["address"] + segment["total_size"]) for segment in segments]
    parts = [part for segment in segments for part in segment["blocks"]]
    live = {part["address"]: part["requested_size"] for part in parts if part["state"] != "inactive"}

    def covered(start, size):
        return sum(max(0, min(high, start + size) - max(low, start)) for low, high in spans)

    for event in reversed(events):
        action, start, size = event["action"], event.get("addr"), event["size"]
        if action == "alloc":
            assert live.pop(start) == size, event
        elif action == "free_completed":
            assert start not in live, event
            live[start] = size
        elif action in GROWTH:
            assert covered(start, size) == size, event
            below = [(low, min(high, start)) for low, high in spans if low < start]
            spans = below + [(max(low, start + size), high) for low, high in spans if high > start + size]
        elif action in SHRINKAGE:
            assert covered(start, size) == 0, event
            spans.append((start, start + size))
        assert all(covered(*extent) == extent[1] for extent in live.items()), event

    assert (spans, live) == ([], {})
    assert any(event["action"] in SHRINKAGE for event in events)
    return [event["size"] for event in events if event["action"] == "alloc"]


@same_on_both
def test_pytorchs_viewer_opens_a_dumped_snapshot(tmp_path):
    from torch.cuda import _memory_viz as viewer

    record()
    _kept = use_every_kind_of_memory(), empty(123 * MIB)
    torch.cuda.memory._dump_snapshot(own_path(tmp_path))
    snapshot = pickle.loads(own_path(tmp_path).read_bytes())

    summary = viewer.segsum(snapshot)
    assert f"total_reserved: {viewer.Bytes(torch.cuda.memory_reserved())}" in summary
    assert ":123.0MiB]" in viewer.trace(snapshot)
    for plot in (viewer.trace_plot, viewer.segment_plot):
        assert "snapshot.pickle" in plot(snapshot)
    return [line for line in summary.splitlines() if line.startswith("total_allocated")]


@same_on_both
def test_growth_and_empty_cache_are_in_the_history_with_their_stacks():
    def grow():
        empty(64 * MIB)

    def shrink():
        torch.cuda.empty_cache()

    record()
    grow()
    shrink()
    for actions, caller in ((GROWTH, "grow"), (SHRINKAGE, "shrink")):
        events = history(actions)
        assert sum(event["size"] for event in events) >= 64 * MIB
        assert all(caller in functions(event) for event in events), events
