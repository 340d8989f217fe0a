"""PyTorch where the backend cannot be built."""

import os
import warnings

import pytest

import cupool
from both import block
from cupool import _torch_build

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def test_without_a_compiler_pytorch_works_on_its_own_allocator_after_one_warning(tmp_path):
    os.environ.update(CUPOOL_BUILD_DIR=str(tmp_path / "builds"), CXX=str(tmp_path / "no-compiler"))
    _torch_build.BUILT = tmp_path / "not in the wheel"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cupool.torch.install()
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            assert block(1, 3).max() == 3
        cupool.torch.install()
    [warning] = caught
    assert "set CXX" in str(warning.message)
    assert len(pool.snapshot()) > 0
    assert torch.cuda.get_allocator_backend() == "native"
    assert cupool.statistics().allocations == 0
