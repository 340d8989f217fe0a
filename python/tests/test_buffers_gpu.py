"""Buffers under the real libraries."""

import multiprocessing
import os
import pathlib
import subprocess
import sys
import threading
import time

import pytest

import cupool
import parties
from cupool import DeviceMemoryPool, ManagedMemoryPool, PinnedMemoryPool, ipc
from parties import CYCLES_PER_SECOND, PATIENCE, SIZE, fill, holds

pytestmark = pytest.mark.gpu("cupy")

KINDS = [DeviceMemoryPool, PinnedMemoryPool, ManagedMemoryPool]
EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def warm_cupy():
    """Loading a kernel can wait for the device, which would hide a race."""
    import cupy

    scratch = cupy.zeros(SIZE, cupy.uint8)
    parties.kernel("slow_copy")((1,), (1,), (scratch, scratch, 0))
    assert holds(fill(DeviceMemoryPool().allocate(SIZE), 1), 1)
    assert scratch.min() == 0
    return cupy


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_pool_serves_a_kernel_keeps_to_its_limit_and_trims(kind):
    pool = kind(max_pool_size=16 * SIZE)
    with fill(pool.allocate(SIZE), 3, seconds=0.1) as buffer:
        assert (holds(buffer, 3), pool.statistics().live_bytes) == (True, SIZE)
        with pytest.raises(cupool.OutOfMemoryError):
            pool.allocate(16 * SIZE)
    pool.trim()
    assert pool.statistics().reserved_bytes == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_janitor_thread_waits_for_nothing_and_leaves_a_capture_intact(kind):
    cupy, pool = warm_cupy(), kind(max_pool_size=32 * SIZE)
    busy, own, capturing = (cupy.cuda.Stream(non_blocking=True) for _ in range(3))
    counter, seen = cupy.zeros(1), []
    counter += 1
    with pool.allocate(16 * SIZE, own):
        fill(pool.allocate(16 * SIZE, busy), 1, seconds=2).close()
    own.synchronize()

    def tidy():
        seen.extend([pool.try_trim_to(), pool.try_allocate(32 * SIZE, own), pool.try_allocate(SIZE, own)])

    with capturing:
        capturing.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        counter += 1
        janitor = threading.Thread(target=tidy)
        janitor.start()
        janitor.join()
        capturing.end_capture()
    assert (seen[0], seen[1], seen[2].size, busy.done) == (16 * SIZE, None, SIZE, False)


def test_pools_take_their_places():
    assert (DeviceMemoryPool().device, PinnedMemoryPool(0).numa_id) == (0, 0)
    for location in (None, "host", ("device", 0), ("numa", 0)):
        assert holds(fill(ManagedMemoryPool(location).allocate(SIZE), 1), 1)


@pytest.mark.parametrize(
    ("kind", "protocol"),
    [(DeviceMemoryPool, "from_dlpack"), (ManagedMemoryPool, "from_dlpack"), *[(k, "asarray") for k in KINDS]],
)
def test_a_cupy_view_follows_the_buffers_work_and_reuse_follows_the_views_destroyed_stream(kind, protocol):
    cupy, pool = warm_cupy(), kind()
    own, copy = cupy.cuda.Stream(non_blocking=True), cupy.zeros(1, cupy.uint8)
    pool.allocate(8 * SIZE, own)
    with (
        fill(pool.allocate(SIZE, own), 5, seconds=0.3) as buffer,
        cupy.cuda.Stream(non_blocking=True) as other,
    ):
        view, address = getattr(cupy, protocol)(buffer), buffer.ptr
        assert (view.data.ptr, view.shape, view.dtype, view.min()) == (address, (SIZE,), "uint8", 5)
        parties.kernel("slow_copy")((1,), (1,), (view, copy, CYCLES_PER_SECOND))
    del buffer, other
    assert pool.statistics().live_bytes == SIZE
    del view
    assert pool.statistics().live_bytes == 0
    overwritten = [fill(pool.allocate(SIZE, own), 9) for _ in range(4)]
    own.synchronize()
    assert copy.get()[0] == 0, "the buffer's own stream was made to wait"
    cupy.cuda.runtime.deviceSynchronize()
    assert (copy.get()[0], len(overwritten)) == (5, 4)


@pytest.mark.parametrize("backing", ["driver_pool", "pages"])
def test_a_cpu_that_runs_ahead_does_not_pile_up_viewed_buffers(backing):
    cupy, pool, size = warm_cupy(), DeviceMemoryPool(backing=backing), 32 * SIZE
    own, copy = cupy.cuda.Stream(non_blocking=True), cupy.zeros(1, cupy.uint8)
    for _ in range(40):
        view = cupy.from_dlpack(pool.allocate(size, own))
        parties.kernel("slow_copy")((1,), (1,), (view, copy, CYCLES_PER_SECOND // 100))
        del view
    assert pool.statistics().peak_reserved_bytes <= 8 * size


def test_dlpack_does_not_make_the_host_wait():
    cupy = warm_cupy()
    own = cupy.cuda.Stream(non_blocking=True)
    view = cupy.from_dlpack(fill(DeviceMemoryPool().allocate(SIZE, own), 2, seconds=1))
    assert not own.done
    assert view.min() == 2


@pytest.mark.gpu("torch")
def test_pytorch_views_each_kind_and_lends_its_streams():
    import torch

    warm_cupy()
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    for kind, make_view, place in [
        (DeviceMemoryPool, torch.from_dlpack, "cuda"),
        (DeviceMemoryPool, lambda buffer: torch.as_tensor(buffer, device="cuda"), "cuda"),
        (PinnedMemoryPool, torch.from_dlpack, "cpu"),
        (PinnedMemoryPool, lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8), "cpu"),
        (ManagedMemoryPool, lambda buffer: torch.as_tensor(buffer, device="cuda"), "cuda"),
    ]:
        pool = kind()
        torch.ones(SIZE, dtype=torch.uint8, device="cuda").min().item()
        with torch.cuda.stream(other):
            with fill(pool.allocate(SIZE, stream), 6, seconds=0.2) as buffer:
                tensor = make_view(buffer)
                assert (buffer.stream, tensor.data_ptr()) == (stream.cuda_stream, buffer.ptr)
            del buffer
            assert (tensor.min().item(), tensor.device.type, pool.statistics().live_bytes) == (6, place, SIZE)
        del tensor
        assert pool.statistics().live_bytes == 0


@pytest.mark.gpu("jax")
def test_jax_views_a_buffer():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax.numpy

    with fill(DeviceMemoryPool().allocate(SIZE), 4, seconds=0.2) as buffer:
        array = jax.numpy.from_dlpack(buffer)
    assert (array.shape, array.min()) == ((SIZE,), 4)


@pytest.mark.gpu("torch")
@pytest.mark.parametrize("framework", ["cupy", "torch", "torch, freeing on another thread"])
def test_a_view_that_ends_during_a_capture_leaves_it_intact(framework):
    import torch

    cupy, pool = warm_cupy(), DeviceMemoryPool()
    views, stream = [cupy.asarray(pool.allocate(SIZE))], cupy.cuda.Stream(non_blocking=True)
    counter = torch.zeros(1, device="cuda") + 1
    if framework == "cupy":
        with stream:
            stream.begin_capture()
            views.clear()
            stream.end_capture()
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            counter += 1
            thread = threading.Thread(target=views.clear)
            (thread.start(), thread.join()) if "thread" in framework else views.clear()
        graph.replay()
        assert counter.item() == 2
    assert pool.statistics().live_bytes == 0


@pytest.mark.parametrize("blocking", [True, False])
def test_a_capture_can_allocate_and_view_buffers(blocking):
    cupy, pool = warm_cupy(), DeviceMemoryPool()
    stream, result = cupy.cuda.Stream(non_blocking=not blocking), cupy.zeros(SIZE, cupy.uint8)
    cupy.add(result, result, result)
    earlier = fill(pool.allocate(SIZE, cupy.cuda.Stream(non_blocking=True)), 2, seconds=0.2)
    on_legacy = pool.allocate(1)
    with stream:
        stream.begin_capture()
        with fill(pool.allocate(SIZE, stream), 3) as scratch:
            cupy.add(cupy.from_dlpack(scratch), cupy.from_dlpack(earlier), result)
        assert on_legacy.__cuda_array_interface__["stream"] == 1
        del on_legacy
        graph = stream.end_capture()
        bystander = fill(pool.allocate(SIZE, stream), 7)
        graph.launch()
        assert (result.min(), result.max(), holds(bystander, 7)) == (5, 5, True)


def test_a_wait_for_the_gpu_lets_other_threads_run():
    warm_cupy()
    buffer, pauses = fill(PinnedMemoryPool().allocate(SIZE), 1, seconds=1), 0
    waiter = threading.Thread(target=memoryview, args=[buffer])
    waiter.start()
    while waiter.is_alive():
        time.sleep(0.001)
        pauses += 1
    assert pauses > 10


@pytest.mark.parametrize("kind", [DeviceMemoryPool, PinnedMemoryPool])
def test_a_channel_orders_both_ends(kind):
    cupy, (sender, receiver) = warm_cupy(), ipc.channel_pair()
    with fill(kind(shareable=True).allocate(SIZE), 8, seconds=0.3) as buffer:
        sender.send(buffer, b"eight")
    with receiver.receive(cupy.cuda.Stream(non_blocking=True)) as buffer:
        assert (holds(buffer, 8), buffer.metadata) == (True, b"eight")
    sender.wait_released(timeout=PATIENCE)


def test_a_sender_that_dies_during_its_work_gives_an_error_in_place_of_a_hung_stream():
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    sender = spawn.Process(target=parties.send_and_idle, args=[theirs, 1, 10.0])
    sender.start()
    buffer = ours.recv()
    sender.kill()
    for use in (buffer.synchronize, buffer.__dlpack__, lambda: buffer.__cuda_array_interface__):
        with pytest.raises(cupool.SharingError, match="died"):
            use()


@pytest.mark.parametrize("python_is", ["exporter", "importer"])
def test_python_and_cpp_share_one_channel(python_is, tmp_path):
    """The peers are the programs of examples/ipc."""
    import struct

    import cupy

    peer = EXAMPLES.parents[1] / "build/release/bin"
    peer /= "ipc_importer" if python_is == "exporter" else "ipc_exporter"
    if not peer.exists():
        pytest.skip(f"needs {peer}, which ci/test builds")

    def frame(number):
        return ((cupy.arange(1024 * 256) + number) % 1024).astype(cupy.float32)

    with subprocess.Popen([peer, tmp_path / "s"], stdout=subprocess.PIPE, text=True) as process:
        if python_is == "exporter":
            pool = DeviceMemoryPool(shareable=True)
            with ipc.Listener(tmp_path / "s") as listener, listener.accept(timeout=PATIENCE) as channel:
                for number in range(50):
                    with pool.allocate(2**20) as buffer:
                        cupy.from_dlpack(buffer).view(cupy.float32)[:] = frame(number)
                        channel.send(buffer, struct.pack("3i", number, 1024, 256))
                channel.wait_released(timeout=PATIENCE)
            assert "checked 50 frames, 0 wrong" in process.stdout.read()
        else:
            with ipc.connect(tmp_path / "s", timeout=PATIENCE) as channel:
                for number in range(500):
                    with channel.receive(timeout=PATIENCE) as buffer:
                        assert buffer.metadata == struct.pack("3i", number, 1024, 256)
                        assert (cupy.from_dlpack(buffer).view(cupy.float32) == frame(number)).all()
                assert "sent 500 frames" in process.stdout.read()
    assert process.returncode == 0


def test_the_example_runs():
    command = [sys.executable, EXAMPLES / "producer_consumer.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "checked 500 frames, 0 wrong pixels" in ended.stdout
