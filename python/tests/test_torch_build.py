"""Building the backend for the installed PyTorch.

A small installation stands for PyTorch, and a few lines for the backend's source. The compiler is real.
"""

import dataclasses
import os
import shutil

import pytest

from children import Child
from cupool import _torch_build as build

SOURCE = """
#include <c10/cuda/CUDACachingAllocator.h>
#define EXPORT extern "C" __attribute__((visibility("default")))
EXPORT const char key[] = CUPOOL_BACKEND_KEY;
EXPORT int built_for() { return INTERFACE; }
"""


class Installation:
    def __init__(self, root):
        self.folder, self.cache, self.log = root / "site packages" / "torch", root / "cache", root / "log"
        for name in build._INTERFACE:
            self.write(self.folder / name, "#define INTERFACE 1\n")
        (self.folder / "lib").mkdir()
        for name in build._LIBRARIES:
            self.write(self.folder / f"lib/lib{name}.so", "INPUT(-lm)\n")
        self.compiler = self.write(root / "compiler", f'#!/bin/sh\necho >> "{self.log}"\nexec c++ "$@"\n')
        self.compiler.chmod(0o700)
        self.log.touch()
        self.target = build.Target(self.folder, "2.11.0+cu130")

    @staticmethod
    def write(file, text):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def load(self, **changes):
        """In a new process, since one that has loaded a library keeps it."""
        return self.start_loading(**changes).result()

    def start_loading(self, **changes):
        return Child(lambda: build.load(dataclasses.replace(self.target, **changes)).built_for())

    def compilations(self):
        return len(self.log.read_text())


@pytest.fixture
def torch(tmp_path, monkeypatch):
    made = Installation(tmp_path)
    monkeypatch.setattr(build, "SOURCES", made.write(tmp_path / "sources" / "backend.cpp", SOURCE).parent)
    monkeypatch.setenv("CUPOOL_BUILD_DIR", str(made.cache))
    monkeypatch.setenv("CXX", str(made.compiler))
    return made


def test_processes_that_start_together_compile_once_and_later_ones_need_no_compiler(torch):
    assert [child.result() for child in [torch.start_loading() for _ in range(4)]] == [1] * 4
    torch.compiler.unlink()
    assert (torch.load(), torch.compilations()) == (1, 1)


def test_a_backend_is_never_loaded_for_another_pytorch_or_source(torch):
    torch.load()
    torch.load(version="2.11.1+cu130")
    torch.load(revision="another commit")
    torch.write(torch.folder / "lib/libc10_cuda.so", "INPUT(-lm -lc)\n")
    torch.load()
    torch.write(build.SOURCES / "backend.cpp", SOURCE + "\n")
    torch.load()
    assert torch.compilations() == 5
    torch.write(torch.folder / "include/c10/cuda/CUDACachingAllocator.h", "#define INTERFACE 2\n")
    assert torch.load() == 2


def test_a_cached_file_that_is_damaged_or_another_versions_is_built_again(torch):
    torch.load()
    [first] = torch.cache.glob("*.so")
    torch.write(torch.folder / "include/c10/cuda/CUDACachingAllocator.h", "#define INTERFACE 2\n")
    torch.load()
    [second] = set(torch.cache.glob("*.so")) - {first}
    shutil.copy(first, second)
    assert torch.load() == 2
    second.write_bytes(b"")
    assert (torch.load(), torch.compilations()) == (2, 4)


def test_the_wheels_backend_serves_only_the_pytorch_that_it_was_built_for(torch, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "BUILT", tmp_path)
    build.compile_backend(torch.target, tmp_path / torch.target.file_name(torch.target.key()))
    assert (torch.load(), torch.compilations(), torch.cache.exists()) == (1, 1, False)
    torch.write(torch.folder / "include/c10/cuda/CUDACachingAllocator.h", "#define INTERFACE 2\n")
    assert (torch.load(), torch.compilations()) == (2, 2)


def test_a_cache_that_cannot_be_written_costs_only_a_compilation(torch):
    torch.cache.write_text("not a folder")
    assert (torch.load(), torch.cache.read_text()) == (1, "not a folder")


def test_the_cache_is_in_the_users_cache_folder_by_default(torch, tmp_path):
    del os.environ["CUPOOL_BUILD_DIR"]
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / "caches")
    torch.load()
    assert len(list(tmp_path.glob("caches/cupool/torch-2.11.0+cu130-*.so"))) == 1


@pytest.mark.parametrize("version", ["2.10.0", "2.17.0.dev20270101", "3.0.0", "unknown"])
def test_an_unknown_release_is_not_compiled_for(torch, version):
    with pytest.raises(build.UnavailableError, match=rf"2\.11 to 2\.16, and this is {version}"):
        build.load(dataclasses.replace(torch.target, version=version))
    assert torch.compilations() == 0


def test_each_obstacle_to_the_build_is_named_and_leaves_no_file(torch):
    torch.write(torch.folder / "include/c10/cuda/CUDACachingAllocator.h", "#error changed\n")
    with pytest.raises(build.UnavailableError, match=r"could not compile it \(.*changed"):
        build.load(torch.target)
    torch.compiler.unlink()
    with pytest.raises(build.UnavailableError, match=r"cannot be run .* set CXX"):
        build.load(torch.target)
    shutil.rmtree(torch.folder / "include")
    with pytest.raises(build.UnavailableError, match=r"No such file.*include"):
        build.load(torch.target)
    assert [file.suffix for file in torch.cache.iterdir()] == [".lock"]


def test_cudas_headers_can_come_from_a_python_package(torch):
    build.TOOLKIT = os.environ["PATH"] = os.environ["CUDA_HOME"] = str(torch.cache)
    torch.write(torch.folder.parent / "nvidia/cu13/include/cuda_runtime.h", "")
    with pytest.raises(build.UnavailableError, match="set CUDA_HOME"):
        torch.target.cuda_headers()
    complete = torch.folder.parent / "triton/backends/nvidia/include"
    for name in ("cuda_runtime.h", "crt/host_defines.h"):
        torch.write(complete / name, "")
    assert torch.target.cuda_headers() == complete
