"""Runs clang-tidy on C++ and CUDA sources, and remembers the ones that passed.

clang-tidy cannot read nvcc's command lines, so each unit is checked with only its definitions and
include paths. Headers are checked through the units that include them.

The sources that the build compiles together are checked together. If that has findings, each is checked
alone, and that verdict counts.
"""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These need other allocators' headers, and so are checked only where the build has them.
OPTIONAL = re.compile(r"/benchmarks/core/peers/|/rmm\.cpp$|/cuco\.cu$")
# These are checked through the two in src/parts.
IN_PARTS = re.compile(rf"{re.escape(str(ROOT))}/src/(?!parts/)")
LOCK_MISUSE = ROOT / "test/headers/lock_misuse.cpp"
# A build with CUPOOL_NO_GPU leaves these out, so the compiler's warnings come from here.
BENCHMARKS = ROOT / "benchmarks"
BACKEND = ROOT / "python/src/cupool/_backend"
MODULE = ROOT / "python/native/bindings/module.cpp"
WARNINGS = ["-Wall", "-Wextra", "-Werror"]
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)


def preprocessor_flags(command: str, directory: Path) -> list[str]:
    """The -D, -I and -isystem flags of a g++, clang++ or nvcc command."""
    flags = []
    words = iter(shlex.split(command.replace("-isystem=", "-isystem ")))
    for word in words:
        if word == "--options-file":
            flags += preprocessor_flags((directory / next(words)).read_text(), directory)
        elif word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-D", "-I")):
            flags.append(word)
    return flags


def library_flags(cuda: Path) -> list[str]:
    """What any user of the headers needs; enough for sources that other projects build."""
    return [
        f"-I{ROOT}",
        f"-I{ROOT}/include",
        f"-I{ROOT}/tools",
        f"-I{BACKEND}",
        f"-I{cuda}/include/cccl",
        f"-isystem{cuda}/include",
        "-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE",
    ]


def project_files(source: Path, flags: list[str]) -> list[Path]:
    """`source` and every file of this checkout that it may include."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith(f"-I{ROOT}")]
    found = [source]
    for file in found:
        for name in INCLUDE.findall(file.read_text()):
            for folder in [file.parent, *folders]:
                header = (folder / name).resolve()
                if header.is_file() and header not in found:
                    found.append(header)
    return found


def refuses_marked_lines(source: Path, findings: str) -> bool:
    lines = enumerate(source.read_text().splitlines(), start=1)
    refused = re.findall(rf"{source.name}:(\d+):\d+: error: .*thread-safety", findings)
    return set(map(int, refused)) == {number for number, line in lines if line.endswith("// refused")}


def settings_of(source: Path) -> list[Path]:
    files = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    return list(filter(Path.exists, files))


def stamp_name(source: Path, flags: list[str], version: str) -> str:
    inputs = [*settings_of(source), *project_files(source, flags)]
    text = "\0".join([version, *flags, *(file.read_text() for file in inputs)])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def tidy(source: Path, flags: list[str], *options: str) -> subprocess.CompletedProcess[str]:
    command = ["clang-tidy", "--quiet", *options, str(source), "--", "-std=c++17", "-Wthread-safety", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def passes_alone(source: Path, flags: list[str]) -> bool:
    result = tidy(source, flags)
    passed = refuses_marked_lines(source, result.stdout) if source == LOCK_MISUSE else result.returncode == 0
    if not passed:
        print(result.stdout + result.stderr, flush=True)
    return passed


def pass_together(sources: list[Path], flags: list[str]) -> bool:
    """Joins the texts of sources from one folder, since some checks look only at the main file."""
    first = sources[0]
    with tempfile.NamedTemporaryFile("w", suffix=first.suffix) as joined:
        # Any #undef makes readability-duplicate-include start afresh.
        joined.write("\n#undef CUPOOL_NEXT_SOURCE\n".join(source.read_text() for source in sources))
        joined.flush()
        flags = [*flags, f"-iquote{first.parent}"]
        return tidy(Path(joined.name), flags, f"--config-file={settings_of(first)[0]}").returncode == 0


def read_build(build: Path) -> tuple[dict[Path, list[str]], dict[Path, Path]]:
    """For each source that is built: its flags, and the translation unit that it is part of."""
    flags, units = {}, {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"]).resolve()
        for name in INCLUDE.findall(unit.read_text()) if unit.name.startswith("unity_") else [unit]:
            source = Path(name).resolve()
            flags[source] = preprocessor_flags(entry["command"], Path(entry["directory"]))
            units[source] = unit
    return flags, units


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--torch", type=Path, required=True, help="the newest PyTorch's folder")
    parser.add_argument("--nanobind", type=Path, required=True, help="its package's folder")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    cuda = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    known, units = read_build(args.build)

    def flags_of(source: Path) -> list[str]:
        flags = known.get(source) or library_flags(cuda)
        if source.parent == BACKEND:
            flags = [
                *flags,
                "-std=c++20",
                f"-isystem{args.torch}/include",
                '-DCUPOOL_BACKEND_KEY=""',
                *WARNINGS,
            ]
        if source == MODULE:
            flags = [*flags, f"-isystem{args.nanobind}/include", f"-isystem{sysconfig.get_path('include')}"]
        if source.suffix == ".cu":
            flags = [*flags, "-xcuda", "--cuda-host-only", f"--cuda-path={cuda}", "-nocudalib"]
            flags += ["--offload-arch=sm_90", "-Wno-unknown-cuda-version"]
            flags.append(f"-isystem{cuda}/include/cccl")  # nvcc adds this one by itself.
        if source.name == "cuco.cu":  # cuCollections asks for nvcc.
            flags += ["-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0", "-D__CUDACC_EXTENDED_LAMBDA__"]
        return [*flags, *WARNINGS] if source.is_relative_to(BENCHMARKS) else flags

    def count_failures(batch: list[Path]) -> int:
        flags = flags_of(batch[0])
        stamps = {source: args.cache / stamp_name(source, flags, version) for source in batch}
        due = [source for source in batch if not stamps[source].exists()]
        together = len(due) > 1 and len(settings_of(due[0])) == 1 and pass_together(due, flags)
        passed = [source for source in due if together or passes_alone(source, flags)]
        for source in passed:
            stamps[source].touch()
        return len(due) - len(passed)

    sources = [file.resolve() for file in args.files if file.suffix in (".cpp", ".cu")]
    if any(IN_PARTS.match(str(source)) for source in sources):
        outside = [source for source in sources if not source.is_relative_to(ROOT / "src")]
        sources = [*outside, *(ROOT / "src/parts").iterdir()]
    sources = [source for source in sources if source in known or not OPTIONAL.search(str(source))]
    batches: dict[tuple[Path, Path], list[Path]] = {}
    for source in sources:
        batches.setdefault((units.get(source, source), source.parent), []).append(source)
    slowest_first = sorted(batches.values(), key=lambda batch: (len(batch), batch[0].suffix))[::-1]
    with ThreadPoolExecutor(args.jobs) as pool:
        failures = sum(pool.map(count_failures, slowest_first))
    print(f"clang-tidy: findings in {failures} of {len(sources)} sources")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
