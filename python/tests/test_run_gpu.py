"""`cupool run` with the real frameworks and launchers."""

import os
import re
import sys
import textwrap

import pytest

from children import command_line

pytestmark = pytest.mark.gpu("torch")


def run(folder, source, *command):
    """Gives the output, and the live peak of each process in MiB."""
    (folder / "job.py").write_text(textwrap.dedent(source))
    ended = command_line("run", "--peaks", *(command or [sys.executable]), "job.py", cwd=folder)
    assert ended.returncode == 0, ended.stderr
    assert "keeps its own" not in ended.stderr
    return ended.stdout, sorted(map(float, re.findall(r"live peak ([\d.]+) MiB", ended.stderr)))


@pytest.mark.gpu("cupy", "numba")
@pytest.mark.parametrize("imports", ["torch, cupy, numba.cuda", "cupool.numba, cupy, torch, numba"])
def test_all_three_frameworks_share_the_pool_in_any_order_of_import(tmp_path, imports):
    source = f"""
        import {imports}
        assert not torch.cuda.is_initialized()
        kept = torch.empty(2**20, device="cuda"), cupy.empty(2**20), numba.cuda.device_array(2**21)
        del kept
        torch.cuda.reset_peak_memory_stats()
    """
    assert run(tmp_path, source) == ("", [4 + 8 + 16])


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        (["torch.distributed.run", "--standalone", "--nproc-per-node=2"], 2),
        pytest.param(["accelerate.commands.launch"], 1, marks=pytest.mark.gpu("accelerate")),
    ],
)
def test_a_launchers_ranks_and_their_spawned_workers_are_on_cupool(tmp_path, launcher, ranks):
    source = """
        import os, torch

        def work(size):
            os.write(1, f"{torch.cuda.get_allocator_backend()}\\n".encode())
            torch.empty(2**20 * (size or 1), device="cuda")

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
            work(2)
    """
    output, peaks = run(tmp_path, source, sys.executable, "-m", *launcher)
    assert (output, peaks) == ("cupool\n" * 2 * ranks, [4] * ranks + [8] * ranks)


def test_a_job_can_still_choose_its_device_and_its_settings_after_the_import(tmp_path):
    source = """
        import os, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:False"
        if os.fork() == 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
            os._exit(torch.cuda.is_available())
        tensor = torch.empty(2**20, device="cuda")
        print(os.wait()[1], [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()])
    """
    assert run(tmp_path, source) == ("0 [False]\n", [4])


@pytest.mark.parametrize("setting", ["expandable_segments:true", "max_split_size_mb:16", "no_such_key:1"])
def test_a_bad_setting_does_not_end_the_import(setting):
    variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}
    ended = command_line("run", sys.executable, "-c", "import torch", env=variables)
    assert ended.returncode == 0
    assert "PyTorch refuses its allocator settings" in ended.stderr


def test_a_job_that_brings_its_own_allocator_keeps_it(tmp_path):
    source = """
        import ctypes, torch
        runtime, sizes = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}"), []

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
        def give(size, device, stream):
            sizes.append(size)
            runtime.cudaMalloc(ctypes.byref(pointer := ctypes.c_void_p()), ctypes.c_size_t(max(size, 1)))
            return pointer.value

        keep = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
        own = torch._C._cuda_customAllocator(ctypes.cast(give, ctypes.c_void_p).value, keep)
        torch._C._cuda_changeCurrentAllocator(own)
        staged = torch.ones(1000).pin_memory()
        print(staged.to("cuda", non_blocking=True).sum().item(), 4000 in sizes)
    """
    assert run(tmp_path, source)[0] == "1000.0 True\n"
