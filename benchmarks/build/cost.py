"""Prints the CPU time and the code size of compiling cupool. Arguments go to the compiler."""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
REPETITIONS = 5
ROUND_TRIP = """#include <cupool/cupool.hpp>
void round_trip(cudaStream_t stream) {
  const cupool::device_memory_resource resource;
  resource.deallocate(stream, resource.allocate(stream, 4096), 4096);
}
"""
FILES = {
    "<cuda/memory_resource> alone": "#include <cuda/memory_resource>\n",
    "one allocation and free": ROUND_TRIP,
    "the library, once": f'#include "{ROOT}/src/cupool.cpp"\n',
}


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compile_once(source: str, output: str) -> float:
    cuda = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    command = [os.environ.get("CXX", "g++"), "-std=c++17", "-O2", *sys.argv[1:], f"-I{ROOT}/include"]
    command += [f"-I{cuda}/include", f"-I{cuda}/include/cccl"]
    command += ["-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE", "-c", "-xc++", "-", "-o", output]
    before = cpu_seconds_of_children()
    subprocess.run(command, input=source, text=True, check=True)
    return cpu_seconds_of_children() - before


def main() -> None:
    seconds: dict[str, list[float]] = {name: [] for name in FILES}
    code = {}
    with tempfile.NamedTemporaryFile(suffix=".o") as output:
        for _ in range(REPETITIONS):
            for name, source in FILES.items():
                seconds[name].append(compile_once(source, output.name))
                code[name] = int(subprocess.check_output(["size", output.name], text=True).split()[6])
    floor = statistics.median(next(iter(seconds.values())))
    for name, samples in seconds.items():
        median = statistics.median(samples)
        print(f"{name:30} {median:5.1f} s {median / floor:5.1f} x {code[name] / 1000:6.1f} KB")


if __name__ == "__main__":
    main()
