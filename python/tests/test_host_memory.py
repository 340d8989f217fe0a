"""Regions, sleep and overflow under PyTorch and CuPy, on a GPU."""

import pathlib
import subprocess
import sys

import pytest

import cupool
from both import MIB, block, captured, keep_busy, runs_out_of_memory, value_of
from children import SECONDS_ALLOWED

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def test_weights_are_kept_and_a_cache_is_discarded_while_other_tensors_work():
    cupool.torch.install()
    with cupool.region("weights"):
        weights = [block(size, size) for size in (1, 3, 200)]
    with cupool.region("cache"):
        cache = block(100, 7)
    other = block(8, 9)
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        weights[0].fill_(5)
    cupool.sleep("weights")
    cupool.sleep("cache", keep=False)
    now = cupool.statistics()
    assert (now.host_bytes, now.reserved_bytes <= 32 * MIB) == (204 * MIB, True)
    assert value_of(other + 1) == 10
    with pytest.raises((ValueError, RuntimeError), match='region "cache" is asleep'), cupool.region("cache"):
        block(1)
    cupool.wake("weights")
    assert [value_of(tensor) for tensor in weights] == [5, 3, 200]
    cupool.wake()
    assert value_of(cache.fill_(4)) == 4


def test_what_pytorch_keeps_for_all_models_never_sleeps_with_one():
    """cuBLAS's workspaces, and the state of the random generator."""
    cupool.torch.install()

    def model():
        layer, inputs = torch.nn.Linear(8192, 64, device="cuda"), torch.ones(16, 8192, device="cuda")

        def step():
            return layer(inputs) + inputs @ layer.weight.T + 0 * torch.rand(64, device="cuda")

        expected = step()
        return step, expected, *captured(step)

    with torch.no_grad():
        with cupool.region("first"):
            first = model()
        cupool.sleep("first", keep=False)
        assert cupool.statistics().live_bytes > 16 * MIB > cupool.statistics().host_bytes
        assert cupool.statistics().reserved_bytes > 16 * MIB
        with cupool.region("second"):
            step, expected, graph, result = model()
        graph.replay()
        assert torch.allclose(result, expected, atol=1e-3)
        assert torch.equal(step(), expected)
    del first


def test_a_captured_training_step_goes_on_after_everything_has_slept():
    cupool.torch.install()

    def losses(sleeps):
        torch.manual_seed(0)
        layer, inputs = torch.nn.Linear(512, 512, device="cuda"), torch.randn(4096, 512, device="cuda")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

        def step():
            optimizer.zero_grad()
            loss = layer(inputs).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize(), step(), torch.cuda.synchronize()
        graph, loss = captured(step)
        seen = []
        for _ in range(3):
            graph.replay()
            if sleeps:
                cupool.sleep()
                assert cupool.statistics().reserved_bytes == 0
                cupool.wake()
            seen.append(loss.item())
        return seen

    assert losses(sleeps=True) == losses(sleeps=False)


def test_a_sleep_during_a_capture_is_refused_and_spares_it():
    cupool.torch.install()
    tensor = block(1)

    def work():
        with pytest.raises(ValueError, match="a graph capture is open"):
            cupool.sleep()
        return tensor + 1

    graph, result = captured(work)
    graph.replay()
    assert value_of(result) == 1


def test_tensors_overflow_with_one_warning_and_come_back_at_a_wake():
    cupool.torch.install(max_pool_size=256 * MIB, overflow_size=128 * MIB)
    first = block(200, 1)
    with pytest.warns(RuntimeWarning, match="overflowed into host memory") as heard:
        second, third = block(100, 2), block(20, 3)
    assert (value_of(second), second[-1:].cpu().item(), value_of(third)) == (2, 2, 3)
    assert len(heard) == 1
    assert 64 * MIB <= cupool.statistics().host_bytes <= 72 * MIB
    with runs_out_of_memory():
        block(100)
    del first
    cupool.wake()
    assert (cupool.statistics().host_bytes, value_of(second), value_of(third)) == (0, 2, 3)


@pytest.mark.gpu("cupy")
@pytest.mark.filterwarnings("ignore:cupool")
def test_cupys_arrays_and_graphs_sleep_and_overflow():
    import cupy

    cupool.cupy.install(max_pool_size=256 * MIB, overflow_size=128 * MIB)
    stream = cupy.cuda.Stream(non_blocking=True)
    with cupool.region("data"), stream:
        data = cupy.full(32 * MIB, 3, cupy.uint8)
        data * data + data  # A capture cannot compile them.
        stream.begin_capture()
        result = data * data + data
        graph = stream.end_capture()
    cupool.sleep("data")
    large = cupy.full(300 * MIB, 7, cupy.uint8)
    assert (int(large.min()), int(large.max())) == (7, 7)
    del large
    cupool.wake()
    graph.launch(stream), stream.synchronize()
    assert (int(result.min()), int(result.max())) == (12, 12)


def test_the_example_runs():
    command = [sys.executable, pathlib.Path(__file__).parents[1] / "examples/taking_turns.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS_ALLOWED - 5)
    assert (ended.returncode, ended.stderr, ended.stdout.count("the same answer")) == (0, "", 6)
