"""The backend on the memory that the environment can choose in place of pages."""

import os

import pytest

import cupool
from both import MIB, block, captured, segment_of, value_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("variable", "value", "backing"),
    [
        ("CUPOOL_BACKING", "driver_pool", "driver_pool"),
        ("CUPOOL_BACKING", "plain", "plain"),
        ("CUPOOL_CACHE", "0", "driver_pool"),
    ],
)
def test_graphs_pinned_tensors_and_statistics_work_on_every_backing(variable, value, backing):
    os.environ[variable] = value
    cupool.torch.install()
    source = torch.full((8 * MIB,), 2, dtype=torch.uint8).pin_memory().cuda(non_blocking=True)
    graph, result = captured(lambda inputs=source: (inputs + 1) * 2)
    bystander = block(64, 9)
    graph.replay()
    assert (value_of(result), value_of(bystander), cupool.backing()) == (6, 9, backing)
    assert not segment_of(result)["is_expandable"]
    assert 80 * MIB <= torch.cuda.memory_allocated() <= torch.cuda.memory_reserved()
    assert torch.cuda.memory_reserved() == cupool.statistics().reserved_bytes
    del graph, result, bystander, source
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
