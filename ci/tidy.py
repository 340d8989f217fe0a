"""Runs clang-tidy on C++ and CUDA sources, and remembers the ones that passed.

clang-tidy cannot read nvcc's command lines, so each unit is checked with only its definitions and
include paths. Headers are checked through the units that include them.
"""

import argparse
import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These need other allocators' headers, and so are checked only where the build has them.
OPTIONAL = re.compile(r"/benchmarks/core/peers/|/rmm\.cpp$")
LOCK_MISUSE = ROOT / "test/headers/lock_misuse.cpp"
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
        f"-I{ROOT}/include",
        f"-I{ROOT}/tools",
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


def check(source: Path, flags: list[str], cache: Path, version: str) -> bool:
    settings = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    inputs = [*filter(Path.exists, settings), *project_files(source, flags)]
    text = "\0".join([version, *flags, *(file.read_text() for file in inputs)])
    stamp = cache / hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()
    if stamp.exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", "-std=c++17", "-Wthread-safety", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if not (refuses_marked_lines(source, result.stdout) if source == LOCK_MISUSE else result.returncode == 0):
        print(result.stdout + result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    cuda = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent
    version = subprocess.check_output(["clang-tidy", "--version"], text=True)
    known = {
        Path(entry["file"]).resolve(): preprocessor_flags(entry["command"], Path(entry["directory"]))
        for entry in json.loads((args.build / "compile_commands.json").read_text())
    }

    def check_source(source: Path) -> bool:
        flags = known.get(source) or library_flags(cuda)
        if source.suffix == ".cu":
            flags = [*flags, "-xcuda", "--cuda-host-only", f"--cuda-path={cuda}", "-nocudalib"]
            flags += ["--offload-arch=sm_90", "-Wno-unknown-cuda-version"]
            flags.append(f"-isystem{cuda}/include/cccl")  # nvcc adds this one by itself.
        return check(source, flags, args.cache, version)

    sources = [file.resolve() for file in args.files if file.suffix in (".cpp", ".cu")]
    sources = [source for source in sources if source in known or not OPTIONAL.search(str(source))]
    with ThreadPoolExecutor(args.jobs) as pool:
        failures = list(pool.map(check_source, sources)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(sources)} sources")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
