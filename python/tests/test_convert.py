"""`cupool convert`. Where `cupool-replay` is installed, it reads the results."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import re
import resource
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from children import command_line, run_script
from cupool._arguments import size_text

MIB = 2**20
with_replay = pytest.mark.skipif(not shutil.which("cupool-replay"), reason="needs cupool-replay in PATH")


def event(action, address, mebibytes, stream=0):
    entry = {"action": action, "addr": address * MIB, "size": mebibytes * MIB, "stream": stream, "frames": []}
    return entry | {"time_us": 86_400_000_001}


def segment(address, *blocks, device=0, **more):
    """A block is its size in MiB and its state."""
    return {
        "device": device,
        "address": address * MIB,
        "total_size": sum(size for size, _ in blocks) * MIB,
        "stream": 0x77,
        "blocks": [{"size": n * MIB, "requested_size": n * MIB - 1, "state": state} for n, state in blocks],
        **more,
    }


HISTORY = [
    event("free_completed", 100, 10),  # From before the history, which lacks even its request.
    event("segment_alloc", 200, 50),
    event("alloc", 200, 30, stream=0x55),
    event("free_requested", 200, 30, stream=0x55),
    event("alloc", 100, 5),
    event("free_completed", 200, 30, stream=0x55),
    {"action": "oom", "size": 900 * MIB, "stream": 0, "device_free": 1, "time_us": 86_400_000_001},
    event("segment_free", 200, 50),
    event("snapshot", 0, 0),
]
SEGMENTS = [segment(100, (5, "active_allocated"), (5, "inactive"), (7, "active_allocated"))]
SNAPSHOT = {"segments": SEGMENTS, "device_traces": [HISTORY]}
TRACE = f"""\
Thread,Time,Action,Pointer,Size,Stream,Scope
0,00:00:00.000001,allocate,0x6400000,{10 * MIB},0x0,"/before the history"
0,00:00:00.000001,allocate,0x6e00000,{7 * MIB - 1},0x77,"/before the history"
0,00:00:00.000001,free,0x6400000,{10 * MIB},0x0,
0,00:00:00.000001,allocate,0xc800000,{30 * MIB},0x55,
0,00:00:00.000001,allocate,0x6400000,{5 * MIB},0x0,
0,00:00:00.000001,free,0xc800000,{30 * MIB},0x55,
0,00:00:00.000001,allocate failure,0x0,{900 * MIB},0x0,
"""


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TZ", "UTC")


def convert(snapshot, *flags):
    Path("job.pickle").write_bytes(snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot))
    return command_line("convert", *flags, "job.pickle")


def refusal(snapshot, *flags):
    ended = convert(snapshot, *flags)
    assert (ended.returncode, ended.stdout) == (1, "")
    [line] = ended.stderr.splitlines()
    assert line.startswith("cupool: cannot convert 'job.pickle': ")
    return line


def replay(trace):
    command = ["cupool-replay", "--simulate", "--backing", "pages", "--json", "-q", "-"]
    ended = subprocess.run(command, input=trace, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    return json.loads(ended.stdout)


def test_the_trace_begins_with_the_blocks_from_before_the_history():
    ended = convert(SNAPSHOT)
    assert (ended.returncode, ended.stdout) == (0, TRACE)
    assert "5 events, after 2 blocks of 17.0 MiB" in ended.stderr
    assert "For a live peak of 42.0 MiB, the job reserved 67.0 MiB" in ended.stderr
    assert "Graphs" not in ended.stderr


@with_replay
def test_the_replay_reads_it_whole_and_names_the_snapshot_itself():
    assert replay(convert(SNAPSHOT).stdout)["trace"]["live_peak_bytes"] == 42 * MIB - 1
    ended = subprocess.run(["cupool-replay", "--simulate", "job.pickle"], capture_output=True, text=True)
    assert "cupool convert" in ended.stderr


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, bz2.compress])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_compressed_snapshot_or_a_pipe_gives_the_same(pack, protocol):
    data = pack(pickle.dumps(SNAPSHOT, protocol))
    assert convert(data).stdout == TRACE
    assert command_line("convert", "-", input=data, text=False).stdout.decode() == TRACE


def test_a_history_without_completed_frees_uses_the_requested_ones():
    history = [entry for entry in HISTORY if entry["action"] != "free_completed"]
    trace = convert(SNAPSHOT | {"device_traces": [history]}).stdout
    assert [row.split(",")[2] for row in trace.splitlines()[2:5]] == ["allocate", "free", "allocate"]


def test_graph_pools_are_pointed_out():
    segments = [*SEGMENTS, segment(900, (20, "inactive"), segment_pool_id=(0, 1))]
    assert "Graphs and MemPools have 20.0 MiB" in convert(SNAPSHOT | {"segments": segments}).stderr


def test_of_several_devices_one_must_be_chosen():
    segments = [segment(500, (9, "active_allocated")), *({**one, "device": 2} for one in SEGMENTS)]
    snapshot = {"segments": segments, "device_traces": [[event("alloc", 1, 1)], [], HISTORY]}
    assert "devices 0, 2, and a trace is of one. Choose it with --device" in refusal(snapshot)
    assert "no history for device 1, only for devices 0, 2" in refusal(snapshot, "--device", "1")
    assert convert(snapshot, "--device", "2").stdout == TRACE
    snapshot["device_traces"][0] = [event("snapshot", 0, 0)]
    assert convert(snapshot).stdout == TRACE


@pytest.mark.parametrize(
    ("snapshot", "message"),
    [
        (SNAPSHOT | {"device_traces": [[], [event("snapshot", 0, 0)]]}, "no history of allocations. Call"),
        (SEGMENTS, "no history of allocations. Call torch.cuda.memory._record_memory_history()"),
        (SNAPSHOT | {"device_traces": [[event("alloc", 1, 1)] * 2]}, "lacks frees"),
        ({"weights": 1}, "not a PyTorch memory snapshot: it lacks 'segments'"),
        (SNAPSHOT | {"device_traces": [[event("alloc", 1, 1, "0\n=cmd")]]}, r"its stream is '0\n=cmd'"),
        (SNAPSHOT | {"device_traces": [[event("alloc", 1, -1)]]}, "its size is -1048576"),
        (pickle.dumps(SNAPSHOT)[:-20], "damaged or cut short"),
        (gzip.compress(pickle.dumps(SNAPSHOT))[:-8] + bytes(8), "damaged or cut short"),
        (gzip.compress(pickle.dumps(SNAPSHOT))[:20], "damaged or cut short"),
        (b"", "it is empty"),
        (b'\n{"traceEvents": []}', "it is JSON, such as a profiler's trace"),
        (b"PK\3\4", "zip archive"),
        (TRACE.encode(), "a trace already"),
        (b"hello", "not a binary pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_usable_snapshot_is_refused_with_the_cause(snapshot, message):
    assert message in refusal(snapshot)


def test_a_file_that_cannot_be_read_or_written_is_an_error():
    assert "No such file" in command_line("convert", "absent.pickle").stderr
    convert(SNAPSHOT)
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "cupool", "convert", "job.pickle"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode != 0
    assert "cannot write the trace" in ended.stderr


def test_its_worker_ends_with_it():
    """The worker has the pipes open, and waits for more input."""
    command, pipe = [sys.executable, "-m", "cupool", "convert", "-"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as running:
        running.stdin.write(b"\x80\x04" + b"N0" * MIB)  # More than a pipe holds, so the worker has begun.
        running.terminate()
        assert select.select([running.stdout], [], [], 20)[0]


class Intruder:
    def __reduce__(self):
        return os.mkdir, ("intruder",)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_with_code_runs_none(protocol):
    message = refusal(pickle.dumps(SNAPSHOT | {"more": Intruder()}, protocol))
    assert not Path("intruder").exists()
    assert "'posix.mkdir', and so could run code" in message


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x04Nr\x00\x00\x00\x10.",  # A memo of 4 GiB.
        b"\x80\x04}N" + b"2\x86" * 60 + b"Ns.",  # A key of 2^60 parts.
        b"\x80\x04}N" + b"\x85" * 10**6 + b"Ns.",  # A key that is deeper than the stack.
        pickle.dumps({"segments": [], "device_traces": [[{"action": ""}] * 10**5] * 10**5}),
        bz2.compress(b"\x80\x04") + bz2.compress(b"}" * 10**6) * 40,
    ],
    ids=["memory", "time", "stack", "repeats", "compressed"],
)
def test_a_small_pickle_that_asks_for_too_much_is_stopped(data):
    """To the newest Pythons, the first two are cheap, and only no snapshots."""
    assert re.search("far more memory or time|not a PyTorch memory snapshot", refusal(data))
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 < 1200 * MIB


@with_replay
@pytest.mark.gpu("torch")
@pytest.mark.parametrize("allocator", ["default", "expandable_segments", "cupool"])
def test_a_real_snapshot_gives_pytorchs_own_peaks(allocator):
    source = f"""
        import os, torch
        if {allocator == "cupool"}:
            import cupool
            cupool.torch.install()
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:{allocator != "default"}"
        layers = (torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8))
        model, early = torch.nn.Sequential(*layers), torch.empty(50 << 20, device="cuda")
        torch.cuda.memory._record_memory_history(stacks="python")
        for rows in range(1000, 9000, 1000):
            batch = torch.ones(rows, 2048, device="cuda")
            batch.record_stream(torch.cuda.Stream())
            model(batch).sum().backward()
        del early, batch
        torch.cuda.empty_cache()
        torch.cuda.memory._dump_snapshot("job.pickle")
        print(torch.cuda.memory_stats()["requested_bytes.all.peak"], torch.cuda.max_memory_reserved())
    """
    live, reserved = map(int, run_script(source, env=os.environ | {"PYTHONWARNINGS": "ignore"}).split())
    ended = command_line("convert", "job.pickle")
    assert replay(ended.stdout)["trace"]["live_peak_bytes"] == live
    assert f"the job reserved {size_text(reserved)}" in ended.stderr
