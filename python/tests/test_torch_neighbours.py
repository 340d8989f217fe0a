"""What other libraries and launch scripts expect of PyTorch's allocator."""

import ctypes
import os
import subprocess
import sys
import warnings

import pytest

import cupool
from both import (
    MIB,
    block,
    captured,
    cuda_runtime,
    empty,
    on_cupool,
    same_on_both,
    segment_of,
    torch,
    value_of,
)

pytestmark = pytest.mark.gpu("torch")

COUNTING_HOOK = """
#include <dlfcn.h>
#include <stddef.h>
size_t counted;
int cudaMalloc(void** block, size_t bytes) {
  int (*theirs)(void**, size_t) = dlsym(dlopen(RUNTIME, RTLD_NOW), "cudaMalloc");
  counted += bytes;
  return theirs(block, bytes);
}
"""


def has_ipc_handle(tensor):
    runtime = cuda_runtime()
    status = runtime.cudaIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_void_p(tensor.data_ptr()))
    runtime.cudaGetLastError()
    return status == 0


def reported_segments():
    return torch.cuda.memory._snapshot()["allocator_settings"]["expandable_segments"]


def output_of(program, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    start = "import torch, cupool\ncupool.torch.install()\n"
    ended = subprocess.run(
        [sys.executable, "-c", start + program], env=environment, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    return ended


@same_on_both
def test_expandable_segments_is_true_to_the_memory_and_can_be_switched_off():
    assert (reported_segments(), has_ipc_handle(block(8))) == (on_cupool(), not on_cupool())
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    buffers = [empty(512), block(8), captured(lambda: block(8))[1]]
    assert not reported_segments()
    assert all(map(has_ipc_handle, buffers))
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    assert segment_of(block(64))["is_expandable"]


@pytest.mark.parametrize("told_by", ["the environment", "torch.distributed"])
@same_on_both
def test_in_a_job_of_several_ranks_a_graphs_tensors_have_ipc_handles(told_by):
    if told_by == "the environment":
        os.environ["WORLD_SIZE"] = "2"
    else:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    graph, result = captured(lambda: block(8, 3))
    graph.replay()
    assert (has_ipc_handle(result), value_of(result)) == (True, 3)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_settings_that_cupool_ignores_give_one_warning(backend):
    settings = f"backend:{backend},max_split_size_mb:512,roundup_power2_divisions:[256:1,>:4]"
    program = f"""
torch._C._accelerator_setAllocatorSettings("{settings}")
print(torch.ones(4, device="cuda").sum().item(), torch.cuda.get_allocator_backend())
"""
    ended = output_of(program, PYTORCH_ALLOC_CONF=settings)
    assert ended.stdout == "4.0 cupool\n"
    assert ended.stderr.count("cupool: ignoring") == 1
    assert "backend, max_split_size_mb, roundup_power2_divisions" in ended.stderr


def test_settings_from_before_install_are_honoured_without_a_warning():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False,per_process_memory_fraction:0.5")
    with warnings.catch_warnings(action="error"):
        cupool.torch.install()
    assert (has_ipc_handle(block(8)), torch.cuda.get_per_process_memory_fraction()) == (True, 0.5)


def test_caching_can_be_switched_off_in_the_environment():
    program = 'print(torch.ones(4, device="cuda").sum().item(), cupool.statistics().allocations)'
    assert output_of(program, PYTORCH_NO_CUDA_MEMORY_CACHING="1").stdout == "4.0 0\n"


def test_a_hook_on_cudamalloc_sees_the_memory_of_a_mem_pool_and_of_a_graph(tmp_path):
    hook = tmp_path / "hook.so"
    command = ["cc", "-shared", "-fPIC", f'-DRUNTIME="{cuda_runtime()._name}"', "-xc", "-", "-o", hook]
    subprocess.run(command, input=COUNTING_HOOK, text=True, check=True)
    program = f"""
import ctypes
counted = ctypes.c_size_t.in_dll(ctypes.CDLL("{hook}"), "counted")
pool = torch.cuda.MemPool()
for scope in (torch.cuda.use_mem_pool(pool), torch.cuda.graph(torch.cuda.CUDAGraph())):
    before = counted.value
    with scope:
        torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    print((counted.value - before) >> 20)
"""
    assert output_of(program, LD_PRELOAD=str(hook)).stdout == "64\n64\n"


@same_on_both
def test_the_out_of_memory_error_gives_the_cards_total_and_free_memory():
    total = f"{torch.cuda.mem_get_info()[1] / 1024 / MIB:.2f}"
    with pytest.raises(
        torch.OutOfMemoryError, match=rf"GPU 0 has a total capacity of {total} GiB of which .* is free"
    ):
        empty(2**40)
