"""PyTorch on cupool, outside graphs."""

import threading

import pytest

import cupool
from both import MIB, block, keep_busy
from children import run_script

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def install_and_load_kernels():
    """A kernel's first launch can wait for running work, which would hide a race."""
    cupool.torch.install()
    torch.cuda._sleep(1)
    block(1).clone()
    torch.cuda.synchronize()


def test_tensors_come_from_the_pool_with_pytorchs_alignment():
    cupool.torch.install()
    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in range(1, 3 * MIB, 9973)]
    assert {tensor.data_ptr() % 512 for tensor in tensors} == {0}
    assert cupool.statistics().allocations == len(tensors)
    assert cupool.statistics().live_bytes >= sum(tensor.numel() for tensor in tensors)
    del tensors
    assert cupool.statistics().live_bytes == 0


def test_installing_does_not_start_cuda_and_can_be_repeated():
    cupool.torch.install()
    assert not torch.cuda.is_initialized()
    tensor = block(1)
    cupool.torch.install()
    del tensor
    assert (cupool.statistics().allocations, cupool.statistics().live_bytes) == (1, 0)


def test_installing_too_late_says_what_to_do_and_changes_nothing():
    tensor = block(1, 1)
    with pytest.raises(RuntimeError, match=r"too late.*install\(\) first"):
        cupool.torch.install()
    assert (tensor + 1).max() == 2
    assert cupool.statistics().allocations == 0


def test_empty_tensors_take_no_memory_and_can_grow():
    cupool.torch.install()
    empties = [torch.empty(0, 3, device="cuda") for _ in range(3)]
    empties[0].record_stream(torch.cuda.Stream())
    assert cupool.statistics().allocations == 0
    assert torch.cat(empties).sum() == 0
    assert empties[1].resize_(5).fill_(2).sum() == 10
    empties[1].untyped_storage().resize_(0)
    del empties
    assert cupool.statistics().live_bytes == 0


@pytest.mark.parametrize("reader_is_default", [False, True])
def test_record_stream_keeps_a_tensor_for_its_reader(reader_is_default):
    install_and_load_kernels()
    owner, reader = torch.cuda.default_stream(), torch.cuda.Stream()
    if reader_is_default:
        owner, reader = reader, owner
    with torch.cuda.stream(reader):
        copy = block(8)
    with torch.cuda.stream(owner):
        source = block(8, 1)
        reader.wait_stream(owner)
        with torch.cuda.stream(reader):
            keep_busy()
            copy.copy_(source)
        source[MIB:].record_stream(reader)
        address = source.data_ptr()
        del source
        usurper = block(8, 2)
    assert usurper.data_ptr() != address
    torch.cuda.synchronize()
    assert copy.unique().tolist() == [1]


@pytest.mark.gpu("cupy")
def test_record_stream_ignores_a_tensor_over_foreign_memory():
    import cupy

    cupool.torch.install()
    own, foreign = block(1), torch.from_dlpack(cupy.ones(4))
    foreign.record_stream(torch.cuda.Stream())
    assert foreign.sum() + own.sum() == 4


def test_a_side_stream_does_not_get_memory_that_another_still_writes():
    install_and_load_kernels()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        block(8, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        mine = block(8, 2)
    torch.cuda.synchronize()
    assert mine.unique().tolist() == [2]


def test_a_thread_that_never_used_cuda_can_free_a_tensor():
    cupool.torch.install()
    tensors = [block(4)]
    thread = threading.Thread(target=tensors.clear)
    thread.start()
    thread.join()
    assert cupool.statistics().live_bytes == 0


@pytest.mark.parametrize("release", [torch.cuda.empty_cache, cupool.trim])
def test_idle_memory_is_released_on_request(release):
    cupool.torch.install()
    kept = block(1, 7)
    block(512)
    assert cupool.statistics().reserved_bytes > 512 * MIB
    release()
    assert cupool.statistics().reserved_bytes <= 64 * MIB
    assert kept.unique().tolist() == [7]


def test_exhaustion_raises_pytorchs_error_with_the_sizes_and_the_program_goes_on():
    cupool.torch.install(max_pool_size=256 * MIB)
    held = block(200)
    sizes = "requested 100.0 MiB with 200.0 MiB live, .* is 256.0 MiB.* raise max_pool_size"
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError, match=f"^CUDA out of memory. .*{sizes}"):
            block(100)
    del held
    assert block(100, 3).max() == 3


def test_a_request_beyond_any_gpu_raises_the_same_error():
    cupool.torch.install()
    with pytest.raises(torch.OutOfMemoryError, match=r"requested 1\.0 PiB"):
        torch.empty(2**50, dtype=torch.uint8, device="cuda")
    assert block(1, 3).max() == 3


def test_a_convolution_trains_on_batches_from_forked_workers():
    cupool.torch.install()
    convolution = torch.nn.Conv2d(3, 8, 3, bias=False).cuda()
    images = [torch.ones(3, 10, 10)] * 8
    for batch in torch.utils.data.DataLoader(images, batch_size=2, num_workers=2, pin_memory=True):
        convolution(batch.cuda(non_blocking=True)).sum().backward()
    assert convolution.weight.grad.unique().tolist() == [8 * 64]


def test_pytorchs_memory_counters_read_the_pool():
    cupool.torch.install()
    kept = block(2)
    block(512)
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (kept.nbytes, 514 * MIB)
    assert kept.nbytes <= torch.cuda.memory_reserved() < 514 * MIB <= torch.cuda.max_memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == kept.nbytes
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()


@pytest.mark.gpu("transformers", "accelerate")
def test_transformers_loads_a_model_straight_onto_the_gpu(tmp_path):
    from transformers import GPT2Config, GPT2Model

    cupool.torch.install()
    saved = GPT2Model(GPT2Config(n_layer=1, n_embd=64, n_head=1))
    saved.save_pretrained(tmp_path)
    loaded = GPT2Model.from_pretrained(tmp_path, device_map="cuda")
    assert cupool.statistics().live_bytes >= saved.wte.weight.nbytes
    assert torch.equal(loaded.wte.weight.cpu(), saved.wte.weight)


def test_a_program_ends_cleanly_with_tensors_and_a_graph_alive():
    script = """
        import cupool, torch
        cupool.torch.install()
        x = torch.ones(1000, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
        graph.replay()
        x.record_stream(torch.cuda.Stream())
        print(int(y.sum()))
    """
    assert run_script(script) == "2000\n"
