"""PyTorch's CUDA graphs on cupool."""

import time

import pytest

import cupool

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

COUNT = 2**22


def filled(value):
    return torch.full((COUNT,), value, dtype=torch.int32, device="cuda")


def values(tensor):
    return tensor.unique().tolist()


def take_all_free_memory():
    """Returns tensors that would lie wherever a graph's memory had been given up."""
    time.sleep(0.1)  # The driver reports the end of a graph from a thread of its own.
    torch.cuda.empty_cache()
    return [filled(-1) for _ in range(16)]


def test_a_replay_and_later_tensors_leave_each_other_intact():
    cupool.torch.install()
    source = filled(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (source + 1) * 2 + 3
    bystanders = take_all_free_memory()
    source.fill_(5)
    graph.replay()
    assert values(result) == [15]
    assert values(torch.cat(bystanders)) == [-1]


def test_a_capture_reuses_its_temporaries():
    cupool.torch.install()
    source = filled(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source
        for _ in range(100):
            result = result + 1
    assert cupool.statistics().peak_reserved_bytes <= 8 * source.nbytes
    graph.replay()
    assert values(result) == [100]


def test_capturing_again_and_again_does_not_leak():
    cupool.torch.install()
    source = filled(1)
    for _ in range(20):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = (source + 1) * 2
        graph.replay()
    assert values(result) == [4]
    assert cupool.statistics().reserved_bytes <= 16 * source.nbytes
    del graph, result, source
    take_all_free_memory()
    torch.cuda.empty_cache()
    assert cupool.statistics().reserved_bytes == 0


@pytest.mark.parametrize("shared", [True, False])
def test_a_tensor_from_one_graph_lasts_as_long_as_another_that_uses_it(shared):
    cupool.torch.install()
    source = filled(1)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        passed = source + 1
    with torch.cuda.graph(second, pool=first.pool() if shared else None):
        result = passed.add_(1) * 2
    first.replay()
    del passed, first
    bystanders = take_all_free_memory()
    second.replay()
    assert values(torch.cat(bystanders)) == [-1]
    assert values(result) == [6]


def test_a_capture_can_fork_to_a_side_stream():
    cupool.torch.install()
    source, side = filled(1), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        shared = source + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            branch = shared * 10
        shared.record_stream(side)
        del shared
        trunk = source + 4
        torch.cuda.current_stream().wait_stream(side)
        result = trunk + branch
    graph.replay()
    assert values(result) == [25]


def test_a_capture_survives_frees_of_older_tensors_and_empty_cache():
    cupool.torch.install()
    source, older = filled(1), [filled(2) for _ in range(32)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source + 1
        older.clear()
        torch.cuda.empty_cache()
        assert cupool.statistics().live_bytes < 3 * source.nbytes
        result = result * 2
    graph.replay()
    assert values(result) == [4]


def test_graphed_callables_give_the_eager_gradients():
    cupool.torch.install()

    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)).cuda()

    eager = network()
    graphed = torch.cuda.make_graphed_callables(network(), (torch.randn(64, 256, device="cuda"),))
    bystanders = take_all_free_memory()
    batch = torch.randn(64, 256, device="cuda")
    for model in (eager, graphed):
        model(batch).square().sum().backward()
    torch.testing.assert_close(graphed[0].weight.grad, eager[0].weight.grad)
    assert values(torch.cat(bystanders)) == [-1]
