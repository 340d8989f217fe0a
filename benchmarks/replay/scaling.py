"""Measures cupool-replay's processor time and memory on generated traces. Needs no GPU."""

import argparse
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

Event = tuple[str, int, int, int]  # Action, pointer, size, stream.


def churn(count: int, streams: int) -> Iterator[Event]:
    """Keeps 1,000 blocks of 256 B to 1 MiB live, and moves to another of `streams` every 100 events."""
    draw = random.Random(1)
    sizes = [0] * 1000
    for number in range(count // 2):
        slot, stream = draw.randrange(len(sizes)), number // 50 % streams
        if sizes[slot]:
            yield "free", slot + 1, sizes[slot], stream
        sizes[slot] = int(2 ** draw.uniform(8, 20))
        yield "allocate", slot + 1, sizes[slot], stream


def pile(count: int) -> Iterator[Event]:
    """Allocates all its blocks, and then frees them."""
    for action in ("allocate", "free"):
        for number in range(count // 2):
            yield action, number + 1, 256 * (number % 61 + 1), 0


def write(path: Path, events: Iterator[Event]) -> None:
    with path.open("w") as file:
        file.write("Thread,Time,Action,Pointer,Size,Stream\n")
        for number, (action, pointer, size, stream) in enumerate(events):
            time = f"10:00:{number // 10**6:02}.{number % 10**6:06}"
            file.write(f"4711,{time},{action},0x7f{pointer:08x}00,{size},0x55{stream:08x}0\n")


def measure(command: list[str]) -> tuple[float, float]:
    """Returns processor seconds and the peak resident mebibytes."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{command[0]} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of cupool-replay")
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        command = [
            arguments.program,
            "--simulate",
            "--quiet",
            "--report",
            f"{folder}/report.html",
            str(trace),
        ]
        for count in arguments.events:
            for name, events in (
                ("1,000 live, 4 streams", churn(count, 4)),
                ("1,000 live, a new stream every 100 events", churn(count, count)),
                ("all blocks live at once", pile(count)),
            ):
                write(trace, events)
                seconds, mebibytes = measure(command)
                print(f"{count:>12,} events, {name:<42}{seconds:8.2f} s{mebibytes:8.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
