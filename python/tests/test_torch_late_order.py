"""Programs that count on PyTorch's allocator giving a freed block only to its own stream."""

import threading
import time

import pytest

from both import MIB, block, empty, keep_busy, load_kernels, on_cupool, same_on_both, torch, value_of

pytestmark = pytest.mark.gpu("torch")


@pytest.mark.parametrize("size", [4096, 256 * MIB])
@pytest.mark.parametrize("own_stream", ["default", "another"])
@same_on_both
def test_a_tensor_that_a_second_stream_reads_after_its_free_goes_to_no_third(size, own_stream):
    load_kernels()
    own = torch.cuda.current_stream() if own_stream == "default" else torch.cuda.Stream()
    side, third = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(own):
        source, copy = empty(size).fill_(1), empty(size).fill_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            keep_busy()
            copy.copy_(source)
        del source
        other_class = empty(64 * MIB if size < MIB else 512).fill_(3)
        time.sleep(0.01)
        with torch.cuda.stream(third):
            usurpers = [empty(size).fill_(2) for _ in range(4)]
        own.wait_stream(side)
        torch.cuda.synchronize()
        assert [value_of(tensor) for tensor in (copy, other_class, *usurpers)] == [1, 3, 2, 2, 2, 2]


@pytest.mark.parametrize("waits", ["the CPU", "the next stream"])
@same_on_both
def test_streams_that_take_turns_share_what_has_finished_on_cupool(waits):
    load_kernels()
    last = torch.cuda.current_stream()
    for _ in range(6):
        stream = torch.cuda.Stream()
        last.synchronize() if waits == "the CPU" else stream.wait_stream(last)
        with torch.cuda.stream(last := stream):
            torch.cuda._sleep(10_000_000)
            block(1024, 1)
    # A miss never waits, and its fence lies behind the new turn's first kernel. So two turns need their own.
    assert torch.cuda.max_memory_reserved() < 2100 * MIB or waits != "the CPU" or not on_cupool()


@pytest.mark.parametrize("size", [4096, 128 * MIB])
@same_on_both
def test_a_replay_spoils_no_tensor_with_its_streams_scratch_that_was_freed(size):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        scratch = empty(size).fill_(1)
    with torch.cuda.graph(graph, stream=side):
        scratch.fill_(5)
    del scratch
    with torch.cuda.stream(side):
        empty(size // 2), empty(2 * size)
    torch.cuda.synchronize()
    victims = [empty(size).fill_(0) for _ in range(6)]
    graph.replay()
    assert {value_of(victim) for victim in victims} == {0}


@same_on_both
def test_frees_race_with_another_threads_captures_on_their_stream():
    load_kernels()
    stream, total = torch.cuda.Stream(), torch.zeros(1, device="cuda")
    with torch.cuda.stream(stream):
        tensors = [empty(512 * (1 + index % 7)) for index in range(10_000)]
    for index in range(0, len(tensors), 2):
        if on_cupool():  # Only cupool promises this for recorded streams too.
            tensors[index] = empty(512)
            tensors[index].record_stream(stream)
    torch.cuda.synchronize()

    def free_all():
        while tensors:
            del tensors[-4:]
            time.sleep(0)

    freeing, replays = threading.Thread(target=free_all), 0
    freeing.start()
    with torch.cuda.stream(stream):
        while freeing.is_alive() or replays < 10:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            total += 1
            graph.capture_end()
            graph.replay()
            replays += 1
        assert total.item() == replays
