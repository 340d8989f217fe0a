"""Real jobs compute the same bits on cupool as on the stock allocators."""

import hashlib
import os

import pytest

import cupool
import workloads
from children import Child

STEPS = 8


def torch_digests(workload, on_cupool):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    if on_cupool:
        cupool.torch.install()
    torch.use_deterministic_algorithms(True)
    step = workloads.TORCH[workload](full=False)
    # Clones, and no waiting, so that the host runs ahead of the GPU as it does in a real job.
    results = [tensor.clone() for _ in range(STEPS) for tensor in step()]
    assert all(tensor.isfinite().all() for tensor in results)
    assert (cupool.statistics().allocations > 100) == on_cupool
    assert cupool.backing() == ("pages" if on_cupool else None)
    return [hashlib.sha256(tensor.double().cpu().numpy().tobytes()).hexdigest() for tensor in results]


def cupy_digests(workload, on_cupool):
    import cupy

    if on_cupool:
        cupool.cupy.install()
    step = workloads.CUPY[workload](full=False)
    results = [array for _ in range(STEPS) for array in step()]
    cupy.cuda.runtime.deviceSynchronize()
    assert (cupool.statistics().allocations > len(results)) == on_cupool
    assert (cupy._default_memory_pool.total_bytes() == 0) == on_cupool
    return [hashlib.sha256(array.get().tobytes()).hexdigest() for array in results]


@pytest.mark.parametrize(
    ("digests", "workload"),
    [
        pytest.param(torch_digests, "train", marks=pytest.mark.gpu("torch", "transformers")),
        pytest.param(torch_digests, "generate", marks=pytest.mark.gpu("torch", "transformers")),
        pytest.param(torch_digests, "translate", marks=pytest.mark.gpu("torch", "transformers")),
        pytest.param(torch_digests, "graph", marks=pytest.mark.gpu("torch")),
        pytest.param(cupy_digests, "sort_fft", marks=pytest.mark.gpu("cupy")),
    ],
)
def test_results_are_those_of_the_stock_allocator(digests, workload):
    stock, ours = Child(digests, workload, False), Child(digests, workload, True)
    expected = stock.result()
    assert len(set(expected)) >= STEPS // 2, "the steps should differ"
    assert ours.result() == expected
