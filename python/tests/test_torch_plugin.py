"""PyTorch on the plug-in, which `install` falls back to. test_torch.py and its kin run on it too."""

import warnings

import pytest

import cupool
from both import block, captured

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_compiler")]


def test_without_a_compiler_there_is_one_warning_that_says_why_and_what_is_lost():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cupool.torch.install()
        cupool.torch.install()
        assert block(1, 3).max() == 3
    [warning] = caught
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)
    for part in ("cupool", "set CXX", "cudnn.benchmark", "MemPool", "torch.multiprocessing"):
        assert part in str(warning.message)
    assert torch.cuda.get_allocator_backend() == "pluggable"
    assert cupool.statistics().allocations > 0


def test_what_a_plug_in_cannot_offer_raises_an_error():
    cupool.torch.install()
    tensor = block(1, 3)
    for feature in (
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        lambda: torch.cuda.set_per_process_memory_fraction(0.5),
        tensor.untyped_storage()._share_cuda_,
    ):
        with pytest.raises(RuntimeError, match="support"):
            feature()
    assert tensor.max() == 3


def test_a_queue_does_not_drop_a_tensor_that_the_plug_in_cannot_send():
    cupool.torch.install()
    queue = torch.multiprocessing.Queue()
    queue.put({"batch": block(1)})
    with pytest.raises(RuntimeError, match="cupool: the sender could not put a CUDA tensor"):
        queue.get(timeout=30)


def test_empty_cache_works_after_a_failed_capture():
    cupool.torch.install()
    tensors = [block(256), block(1)]
    with pytest.raises(RuntimeError, match="capture"):
        captured(tensors[1].max().item)
    del tensors[0]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 64 * 2**20
