"""The order of work on a sent buffer. Both ends are in one process, so the simulator sees every race."""

import ctypes
import multiprocessing
import os
import pickle
import select
import signal
import socket
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest

import cupool
from children import eventually, run_script
from cupool import DeviceMemoryPool, PinnedMemoryPool, ipc
from simulated_gpu import LEGACY_STREAM, Stream, machine, simulated
from test_buffers import SIZE, overwrite_free_memory, slowly_filled

pytestmark = simulated


def by_pickle(buffer):
    pickled = ForkingPickler.dumps(buffer)
    return lambda: pickle.loads(pickled)


def by_channel(buffer):
    sender, receiver = ipc.channel_pair()
    sender.send(buffer)
    return receiver.receive


each_way = pytest.mark.parametrize("send", [by_pickle, by_channel])


def comes_back(gpu, pool):
    def is_back():
        gpu.settle(), pool.trim()
        return pool.statistics().reserved_bytes == 0

    return eventually(is_back)


@each_way
@pytest.mark.parametrize("kind", [DeviceMemoryPool, PinnedMemoryPool])
def test_the_receiver_follows_the_senders_work_and_reuse_follows_the_receivers(kind, send):
    with machine() as gpu:
        pool = kind(shareable=True)
        receive = send(slowly_filled(gpu, pool, Stream(gpu), value=8))  # The buffer and its stream both end.
        overwrite_free_memory(gpu, pool, Stream(gpu))
        with receive() as buffer:
            assert (buffer.size, buffer.stream) == (SIZE, LEGACY_STREAM)
            assert buffer.is_host_accessible == (kind is PinnedMemoryPool)
            gpu.expect(LEGACY_STREAM, buffer.ptr, SIZE, 8)
            reader = Stream(gpu)
            buffer.__dlpack__(stream=reader.ptr)
            gpu.hold_up(reader)
            gpu.expect(reader, buffer.ptr, SIZE, 8)
        for _ in range(5):
            gpu.settle(), pool.statistics(), threading.Event().wait(0.03)
        overwrite_free_memory(gpu, pool, Stream(gpu))
        gpu.synchronize(reader)
        assert comes_back(gpu, pool)


@each_way
def test_the_receiver_follows_what_a_view_wrote_on_another_stream(send):
    with machine() as gpu:
        buffer, writer = DeviceMemoryPool(shareable=True).allocate(SIZE), Stream(gpu)
        buffer.__dlpack__(stream=writer.ptr)
        gpu.keep_busy(writer)
        gpu.fill(writer, buffer.ptr, SIZE, 2)
        received = send(buffer)()
        gpu.expect(received.stream, received.ptr, SIZE, 2)


def test_the_receiver_does_not_wait_for_what_was_queued_after_the_pickling():
    with machine() as gpu:
        stream = Stream(gpu)
        receive = by_pickle(slowly_filled(gpu, DeviceMemoryPool(shareable=True), stream))
        gpu.hold_up(stream)
        receive().synchronize()
        assert gpu.is_busy(stream)


def test_a_buffer_that_is_sent_on_follows_the_middle_process_and_outlasts_its_hold():
    with machine() as gpu:
        pool = DeviceMemoryPool(shareable=True)
        by_pickle(pool.allocate(1))()
        with by_pickle(slowly_filled(gpu, pool))() as middle:
            middle.set_stream(Stream(gpu))
            gpu.keep_busy(middle.stream)
            gpu.fill(middle.stream, middle.ptr, SIZE, 3)
            receive = by_pickle(middle)
        gpu.settle(), pool.trim()
        overwrite_free_memory(gpu, pool, Stream(gpu))
        with receive() as last:
            gpu.expect(last.stream, last.ptr, SIZE, 3)
        assert comes_back(gpu, pool)


def test_a_buffer_arrives_on_its_own_gpu_whichever_is_current():
    with machine(gpus=2) as gpu:
        gpu.set_device(1)
        buffer = slowly_filled(gpu, DeviceMemoryPool(shareable=True))
        gpu.hold_up(LEGACY_STREAM), gpu.fill(LEGACY_STREAM, buffer.ptr, SIZE, 1)
        receive = by_pickle(buffer)
        gpu.set_device(0)
        buffer = receive()
        assert (buffer.device, gpu.device()) == (1, 0)
        gpu.set_device(1)
        gpu.expect(LEGACY_STREAM, buffer.ptr, SIZE, 1)
        assert gpu.calls(b"cuMemPoolSetAccess") == 0


@each_way
def test_a_capturing_stream_is_refused_and_its_capture_goes_on(send):
    with machine() as gpu:
        stream = Stream(gpu)
        buffer = DeviceMemoryPool(shareable=True).allocate(SIZE, stream)
        gpu.begin_capture(stream)
        with pytest.raises(ValueError, match="captured"):
            send(buffer)
        assert gpu.end_capture(stream)


@each_way
def test_no_driver_call_that_can_block_is_made_with_the_gil(send):
    with machine() as gpu:
        buffer = DeviceMemoryPool(shareable=True).allocate(SIZE)
        gpu.watch_gil(ctypes.pythonapi.PyGILState_Check)
        send(buffer)().close(), buffer.close()
        assert (gpu.blocking_calls(True), gpu.blocking_calls(False) > 0) == (0, True)


as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs to change its user")
OTHER_USER = 12345


@as_root
def test_a_buffer_of_another_user_is_refused():
    with machine() as gpu:
        pool = DeviceMemoryPool(shareable=True)
        os.seteuid(OTHER_USER)  # A socket keeps the user that began to listen on it.
        receive = by_pickle(pool.allocate(SIZE))
        os.seteuid(0)
        with pytest.raises(cupool.SharingError, match="not trusted"):
            receive()
        assert gpu.mapped_segments() == 0


@as_root
@pytest.mark.parametrize("user", [0, OTHER_USER])
def test_a_sender_hangs_up_on_another_user(user):
    with machine():
        server, _ = cupool._native.offer(DeviceMemoryPool(shareable=True).allocate(1)._block)
        if (child := os.fork()) == 0:
            os.setuid(user)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as visitor:
                visitor.connect(f"\0cupool-offers-1-{server}")
                os._exit(len(select.select([visitor], [], [], 10 if user else 0.5)[0]))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (user != 0)


def test_a_buffer_that_cannot_be_mapped_comes_back_and_does_not_hold_up_its_senders_exit():
    with machine() as gpu:
        pool = DeviceMemoryPool(shareable=True)
        receive = by_pickle(pool.allocate(SIZE))
        gpu.fail_next_import()
        with pytest.raises(cupool.CudaError, match="cuMemPoolImportPointer"):
            receive()
        assert comes_back(gpu, pool)
        assert eventually(lambda: not cupool._native.has_work_under_way())


def test_a_pool_that_is_full_of_closed_buffers_waits_for_the_queue_or_names_them():
    class Slow:
        def __reduce__(self):
            pickled.wait()
            return int, ()

    with machine():
        pool, queue, pickled = DeviceMemoryPool(0, SIZE, True), multiprocessing.Queue(), threading.Event()
        queue.put(Slow())
        with pool.allocate(SIZE) as closed:
            pass
        with pytest.raises(MemoryError, match="Closed buffers"):
            pool.allocate(SIZE)
        threading.Timer(0.1, pickled.set).start()
        assert (pool.allocate(SIZE).size, closed.closed) == (SIZE, True)


def test_a_channel_carries_metadata_and_counts_what_is_out(tmp_path):
    with machine() as gpu, ipc.Listener(tmp_path / "s") as listener, ipc.connect(tmp_path / "s") as sender:
        receiver, pool, stream = listener.accept(), DeviceMemoryPool(shareable=True), Stream(gpu)
        sender.send(slowly_filled(gpu, pool), b"a\0b"), sender.send(pool.allocate(0), bytearray(b"end"))
        first, last = receiver.receive(stream), receiver.receive()
        gpu.expect(stream, first.ptr, SIZE, 1)
        assert (first.metadata, last.metadata, last.size, sender.outstanding()) == (b"a\0b", b"end", 0, 2)
        with pytest.raises(TimeoutError, match="2 buffers"):
            sender.wait_released(timeout=0.01)
        for send_on in (receiver.send, ForkingPickler.dumps):
            with pytest.raises(ValueError, match="received over a channel"):
                send_on(first)
        first.close(), last.close(), gpu.synchronize(stream), gpu.settle()
        sender.wait_released(timeout=10)
        sender.close()
        with pytest.raises(cupool.SharingError) as caught:
            receiver.receive()
        assert pickle.loads(pickle.dumps(caught.value)).code == "peer_closed"
    assert not (tmp_path / "s").exists()


def test_a_channel_names_what_is_wrong(tmp_path):
    with machine(), ipc.Listener(tmp_path / "s") as listener:
        (channel, _), buffer = ipc.channel_pair(), DeviceMemoryPool(shareable=True).allocate(1)
        for error, text, call in [
            (TypeError, "buffer", lambda: channel.send(b"bytes")),
            (TypeError, "metadata", lambda: channel.send(buffer, "text")),
            (ValueError, "metadata", lambda: channel.send(buffer, bytes(1025))),
            (ValueError, "shareable=True", lambda: channel.send(DeviceMemoryPool().allocate(1))),
            (ValueError, "timeout", lambda: channel.receive(timeout=-1)),
            (TimeoutError, "no buffer", lambda: channel.receive(timeout=0.15)),
            (TimeoutError, "nobody", lambda: listener.accept(timeout=0)),
            (TimeoutError, "missing", lambda: ipc.connect(tmp_path / "missing", timeout=0)),
            (cupool.SharingError, "live socket", lambda: ipc.Listener(tmp_path / "s")),
            (cupool.SharingError, "trusted", lambda: ipc.connect(tmp_path / "s", trusted_users=[])),
            (ValueError, "SEQPACKET", lambda: ipc.Channel.adopt(socket.socket(socket.AF_UNIX).detach())),
        ]:
            with pytest.raises(error, match=text):
                call()


def test_a_waiting_channel_lets_threads_run_and_notices_signals_and_its_close():
    with machine():
        first, second = ipc.channel_pair()
        adopted = ipc.Channel.adopt(os.dup(second.fileno()))
        threading.Timer(0.1, first.send, [DeviceMemoryPool(shareable=True).allocate(5)]).start()
        assert adopted.receive().size == 5
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            adopted.receive()
        threading.Timer(0.1, adopted.close).start()
        with pytest.raises(ValueError, match="closed"):
            adopted.receive()


def test_a_program_ends_cleanly_with_buffers_views_offers_and_a_waiting_thread():
    script = """
        import multiprocessing, threading, time
        import cupool, simulated_gpu

        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        simulated_gpu.let_time_pass(simulated_gpu.start())
        pool, slow = cupool.PinnedMemoryPool(shareable=True), Slow()
        first, second = cupool.ipc.channel_pair()
        threading.Thread(target=second.receive, daemon=True).start()
        view, queue = memoryview(pool.allocate(8)), multiprocessing.Queue()
        queue.put(pool.allocate(8)), queue.put(pool.allocate(8))
        received = queue.get()
        print(received.size)
    """
    folders = [os.path.dirname(__file__), *sys.path]
    assert run_script(script, env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)}) == "8\n"
