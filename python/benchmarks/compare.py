"""Prints step time and peak reserved memory under cupool and under each framework's own allocators.

An allocator lasts as long as its process, so each gets one. They take turns on the GPU, round by round, on
the same inputs, so that a drift in the machine's speed touches all alike. Needs about 70 GiB of GPU memory.
"""

import argparse
import ctypes
import importlib
import json
import os
import statistics
import subprocess
import sys
import time

import cupool
import patterns
import workloads

# The values are for PYTORCH_ALLOC_CONF, which PyTorch reads when it is loaded.
TORCH_ALLOCATORS = {
    "default": "",
    "expandable_segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "cupool": "",
}
PATTERN_ALLOCATORS = {name: TORCH_ALLOCATORS[name] for name in ("cupool", "default", "expandable_segments")}
CUPY_ALLOCATORS = {"default": "", "cupool": ""}
STEPS_PER_ROUND = {
    "train": 5,
    "generate": 2,
    "classify": 5,
    "translate": 5,
    "graph": 10,
    "graph_pool": 1,
    "pinned": 2,
    "torch_empty": 10,
    "sort_fft": 20,
    "cupy_empty": 10,
    "cupy_small": 10,
    "cupy_large": 10,
}
NAMES = [*STEPS_PER_ROUND, *patterns.ALL]
MIB = 2**20


def graph_node_peak():
    """cudaMallocAsync's memory inside graphs, which PyTorch's statistics leave out."""
    reserved_high, value = 3, ctypes.c_uint64()
    if ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, reserved_high, ctypes.byref(value)) != 0:
        raise RuntimeError("cuDeviceGetGraphMemAttribute failed")
    return value.value


def peaks(workload, allocator):
    if workload == "pinned":
        return {"reserved": sys.modules["torch"].cuda.host_memory_stats()["allocated_bytes.peak"]}
    if allocator == "cupool":
        return {"reserved": cupool.statistics().peak_reserved_bytes}
    if workload in workloads.CUPY:
        # CuPy's pool shrinks only when memory runs out.
        return {"reserved": sys.modules["cupy"].get_default_memory_pool().total_bytes()}
    cuda = sys.modules["torch"].cuda
    reserved = max(cuda.max_memory_reserved(), cuda.memory_reserved() + graph_node_peak())
    return {"reserved": reserved, "live": cuda.memory_stats()["requested_bytes.all.peak"]}


def rounds_of(workload, allocator, synchronize, steps):
    if workload in patterns.ALL:
        run = patterns.ALL[workload]()
        while True:
            yield run()
    step = (workloads.TORCH | workloads.CUPY)[workload](full=True)
    steps = steps or STEPS_PER_ROUND[workload]
    while True:
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        seconds = (time.perf_counter() - start) / steps
        yield {"seconds": seconds, **peaks(workload, allocator)}


def serve(workload, allocator, steps):
    """Answers each line on standard input by running a round, and writing a line of JSON."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if workload not in workloads.CUPY:
        import torch

        patterns.load_torch()

        if workload in workloads.MODELS:
            getattr(importlib.import_module("transformers"), workloads.MODELS[workload])
        install, synchronize = cupool.torch.install, torch.cuda.synchronize
    else:
        import cupy

        install, synchronize = cupool.cupy.install, cupy.cuda.runtime.deviceSynchronize
    if allocator == "cupool":
        install()
    print("{}", file=replies)

    rounds = rounds_of(workload, allocator, synchronize, steps)
    for _ in sys.stdin:
        print(json.dumps(next(rounds)), file=replies)


class Worker:
    def __init__(self, workload, allocator, setting):
        self.name = f"{workload} under {allocator}"
        self.rounds = []
        environment = {key: value for key, value in os.environ.items() if not key.endswith("_ALLOC_CONF")}
        if setting:
            environment["PYTORCH_ALLOC_CONF"] = environment["PYTORCH_CUDA_ALLOC_CONF"] = setting
        self.process = subprocess.Popen(
            [sys.executable, __file__, workload, "--serve", allocator],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def ask(self):
        print(file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.name} ended with status {self.process.wait()}")
        return json.loads(line)


def measure(workers, rounds, *, warms_up):
    """To warm up, they run one more round first, all at once. It loads kernels, and is not timed."""
    if warms_up:
        for worker in workers:
            worker.ask()
        for worker in workers:
            worker.answer()
    for turn in range(rounds):
        first = turn % len(workers)
        for worker in workers[first:] + workers[:first]:
            worker.ask()
            worker.rounds.append(worker.answer())


def report(workload, workers):
    default = workers["default"].rounds
    live = default[-1].get("live")
    for allocator, worker in workers.items():
        seconds = [entry["seconds"] for entry in worker.rounds]
        ratios = [own / theirs["seconds"] for own, theirs in zip(seconds, default, strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        reserved = worker.rounds[-1]["reserved"]
        cells = [
            workload,
            allocator,
            f"{1000 * statistics.mean(seconds):.2f}",
            f"{middle:.3f} ({low:.2f} to {high:.2f})",
            f"{reserved / MIB:,.0f}",
            f"{reserved / default[-1]['reserved']:.3f}",
            f"{reserved / live:.3f}" if live else "",
        ]
        print("| " + " | ".join(cells) + " |", flush=True)


def report_pattern(workers):
    for row in workers["default"].rounds[0]:
        cells = [row]
        for worker in workers.values():
            (first, _), *later = (entry[row] for entry in worker.rounds)
            median = statistics.median(seconds for seconds, _ in later)
            cells.append(f"{1000 * median:,.2f} ({1000 * first:,.2f}) / {later[-1][1] / MIB:,.0f}")
        print("| " + " | ".join(cells) + " |", flush=True)


def print_heading(*columns):
    print("\n| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def allocators_of(workload):
    if workload in patterns.ALL:
        return PATTERN_ALLOCATORS
    return TORCH_ALLOCATORS if workload in workloads.TORCH else CUPY_ALLOCATORS


def run(workload, workers, rounds):
    """Says whether it could."""
    try:
        measure(list(workers.values()), rounds, warms_up=workload not in patterns.ALL)
        report_pattern(workers) if workload in patterns.ALL else report(workload, workers)
        return True
    except (RuntimeError, BrokenPipeError) as error:
        print(error, file=sys.stderr)
        return False
    finally:
        for worker in workers.values():
            worker.process.terminate()
        for worker in workers.values():
            worker.process.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--rounds", type=int, default=12, help="at least 2")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    parser.add_argument("--steps", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not set(arguments.workloads) <= set(NAMES) or arguments.rounds < 2:
        parser.error("unknown workload, or too few rounds")
    if arguments.serve:
        return serve(arguments.workloads[0], arguments.serve, arguments.steps)

    # All start together, because importing takes longer than measuring. None touches the GPU before its turn.
    everyone = {}
    for workload in arguments.workloads or NAMES:
        allocators = allocators_of(workload)
        everyone[workload] = {name: Worker(workload, name, setting) for name, setting in allocators.items()}
    for workers in everyone.values():
        for worker in workers.values():
            worker.answer()

    jobs = [name for name in everyone if name not in patterns.ALL]
    tables = [
        (
            jobs,
            [
                "Workload",
                "Allocator",
                "Mean step, ms",
                "Time ÷ default: median (quartiles)",
                "Peak reserved, MiB",
                "÷ default",
                "÷ live peak",
            ],
        ),
        (
            [name for name in everyone if name in patterns.ALL],
            ["Median ms (first round) / reserved MiB", *PATTERN_ALLOCATORS],
        ),
    ]
    done = []
    for names, columns in tables:
        if names:
            print_heading(*columns)
        done += [run(name, everyone[name], arguments.rounds) for name in names]
    return 0 if all(done) else 1


if __name__ == "__main__":
    sys.exit(main())
