"""Finds the backend for the installed PyTorch in the wheel, or else compiles it and keeps the result."""

import contextlib
import ctypes
import dataclasses
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).parent / "_backend"
BUILT = SOURCES / "built"
TOOLKIT = "/usr/local/cuda"
OLDEST, NEWEST = (2, 11), (2, 16)

# A build from source can change these without changing its version.
_INTERFACE = [
    "include/c10/core/CachingDeviceAllocator.h",
    "include/c10/cuda/CUDACachingAllocator.h",
    "include/ATen/core/CachingHostAllocator.h",
]
_LIBRARIES = ["c10", "c10_cuda", "torch_cpu"]


class UnavailableError(Exception):
    """There can be no backend here. The message completes "because"."""


@dataclasses.dataclass(frozen=True)
class Target:
    """One installation of PyTorch."""

    folder: Path
    version: str
    revision: str = ""

    @classmethod
    def of(cls, torch: Any) -> "Target":
        revision = f"{torch.version.git_version} {torch.version.cuda} {torch.version.debug}"
        return cls(Path(torch.__file__).parent, str(torch.__version__), revision)

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))

    def require_supported(self) -> None:
        if not OLDEST <= self.release <= NEWEST:
            known = " to ".join(".".join(map(str, end)) for end in (OLDEST, NEWEST))
            raise UnavailableError(f"it is made for PyTorch {known}, and this is {self.version}")

    def file_name(self, key: str) -> str:
        return f"torch-{re.sub(r'[^0-9A-Za-z.+]', '_', self.version)}-{key}.so"

    def key(self) -> str:
        """Changes with anything that the compiled backend depends on, but the C library."""
        digest = hashlib.sha256(repr((self.version, self.revision, platform.machine())).encode())
        for file in [*(self.folder / name for name in _INTERFACE), *sorted(SOURCES.glob("*.?pp"))]:
            digest.update(file.read_bytes())
        for name in _LIBRARIES:
            digest.update(str((self.folder / f"lib/lib{name}.so").stat().st_size).encode())
        return digest.hexdigest()[:32]

    def cuda_headers(self) -> Path:
        """Any CUDA 12 or later will do. PyTorch's own CUDA packages lack `crt`, but Triton's copy has it."""
        nvcc = shutil.which("nvcc")
        toolkits = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], TOOLKIT]
        packages = self.folder.parent
        for root in [
            *filter(None, toolkits),
            *packages.glob("nvidia/*"),
            packages / "triton/backends/nvidia",
        ]:
            for folder in [Path(root, "include"), *Path(root).glob("targets/*/include")]:
                if all((folder / name).is_file() for name in ("cuda_runtime.h", "crt/host_defines.h")):
                    return folder
        raise UnavailableError("CUDA's headers were not found: set CUDA_HOME to a CUDA Toolkit")

    def flags(self, key: str) -> list[str]:
        standard = "c++17" if self.release == (2, 11) else "c++20"
        headers = [f"-isystem{folder}" for folder in (self.folder / "include", self.cuda_headers())]
        return [f"-std={standard}", f'-DCUPOOL_BACKEND_KEY="{key}"', "-DNDEBUG", *headers]


def compile_backend(target: Target, output: Path, extra_flags: tuple[str, ...] = ()) -> None:
    """It needs no run path, since PyTorch has loaded its libraries by then."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, *target.flags(target.key()), "-O2", "-fPIC", "-fvisibility=hidden", "-shared"]
    command += [str(SOURCES / "backend.cpp"), "-o", str(output), f"-L{target.folder / 'lib'}"]
    command += [*(f"-l{name}" for name in _LIBRARIES), *extra_flags]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UnavailableError(
            f"the compiler {compiler[0]} cannot be run ({error.strerror}): install g++, or set CXX"
        ) from error
    except subprocess.CalledProcessError as error:
        errors = [line for line in error.stderr.splitlines() if "error" in line]
        first = errors[0] if errors else f"exit status {error.returncode}"
        raise UnavailableError(f"{compiler[0]} could not compile it ({first})") from error


def _cache_folder() -> Path:
    if chosen := os.environ.get("CUPOOL_BUILD_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cupool")


def _load_if_built_for(key: str, file: Path) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        if key.encode() in file.read_bytes():
            return ctypes.CDLL(str(file))
    return None


def _build_in(folder: Path, target: Target, name: str, key: str) -> ctypes.CDLL:
    """The ranks of a job start together. One compiles while the others wait, and none sees half a file."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = folder / name
    with file.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library := _load_if_built_for(key, file):
            return library
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            compile_backend(target, Path(scratch, name))
            os.replace(Path(scratch, name), file)
        return ctypes.CDLL(str(file))


def load(target: Target) -> ctypes.CDLL:
    """Raises `UnavailableError`."""
    target.require_supported()
    try:
        key = target.key()
        if library := _load_if_built_for(key, BUILT / target.file_name(key)):
            return library
        # Machines with other C libraries can share a cache.
        name = target.file_name(f"{key}-{''.join(platform.libc_ver())}")
        cache = _cache_folder().absolute()
        with contextlib.suppress(OSError):
            return _load_if_built_for(key, cache / name) or _build_in(cache, target, name, key)
        with tempfile.TemporaryDirectory() as for_this_run:  # The cache cannot be used.
            return _build_in(Path(for_this_run), target, name, key)
    except OSError as error:
        raise UnavailableError(f"it could not be built or loaded ({error})") from error
