"""Buffers through multiprocessing, between real processes."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from multiprocessing.reduction import ForkingPickler

import pytest

import cupool
import parties
from children import eventually
from cupool import DeviceMemoryPool, PinnedMemoryPool, _carriers
from parties import PATIENCE, SIZE, comes_back, everywhere, fill, holds, is_out

pytestmark = everywhere

spawn = multiprocessing.get_context("spawn")
each_start = pytest.mark.parametrize("start", ["spawn", "forkserver"])
on_pages = pytest.param(functools.partial(DeviceMemoryPool, backing="pages"), id="pages")
each_kind = pytest.mark.parametrize("kind", [DeviceMemoryPool, PinnedMemoryPool, on_pages])


def shareable(driver, kind=DeviceMemoryPool):
    parties.use(driver)
    return kind(shareable=True)


@contextlib.contextmanager
def running(target, *arguments, context=spawn):
    process = context.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def executor(start="spawn"):
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(start), parties.ready)


@each_start
@each_kind
def test_a_queue_carries_buffers_that_are_closed_at_once_with_their_work_still_queued(driver, kind, start):
    pool, context = shareable(driver, kind), multiprocessing.get_context(start)
    queue, verdicts, kept = context.Queue(), context.Queue(), []
    with running(parties.check_queue, queue, range(1, 9), verdicts, context=context):
        for value in range(1, 9):
            with fill(pool.allocate(SIZE), value, seconds=0.1) as buffer:
                queue.put(buffer)
            kept.append(buffer)
            fill(pool.allocate(SIZE), 99)
        assert verdicts.get(timeout=PATIENCE) == [True] * 8
    assert comes_back(pool)


@each_start
@each_kind
def test_a_pipe_carries_a_buffer_and_the_sender_does_not_wait_for_its_work(driver, kind, start):
    pool, context = shareable(driver, kind), multiprocessing.get_context(start)
    ours, theirs = context.Pipe()
    with running(parties.check_pipe, theirs, 7, context=context):
        ours.recv()
        ours.send(fill(pool.allocate(SIZE), 7, seconds=2))
        if driver == "real":
            import cupy

            assert not cupy.cuda.Stream.null.done
        assert ours.recv()
    assert comes_back(pool)


@each_start
@each_kind
def test_a_process_argument_carries_a_buffer(driver, kind, start):
    pool, context = shareable(driver, kind), multiprocessing.get_context(start)
    buffer = fill(pool.allocate(SIZE), 3)
    with running(parties.check_argument, buffer, 3, context=context) as process:
        buffer.close()
        process.join(PATIENCE)
        assert process.exitcode == 0
    assert comes_back(pool)


@each_start
@each_kind
def test_an_executor_changes_a_buffer_in_place_and_returns_it(driver, kind, start):
    pool = shareable(driver, kind)
    with executor(start) as workers:
        with fill(pool.allocate(SIZE), 1) as buffer:
            future = workers.submit(parties.refill, buffer, 1, 2)
        assert holds(future.result(), 2)
        original = fill(pool.allocate(SIZE), 3)
        workers.submit(parties.refill, original, 3, 4).result()
        assert holds(original, 4)
    del future, original
    assert comes_back(pool)


def test_a_buffer_on_pages_is_sent_on_by_its_receiver(driver):
    pool = shareable(driver, functools.partial(DeviceMemoryPool, backing="pages"))
    with executor() as workers:
        for value in (1, 2):
            with workers.submit(parties.echo, fill(pool.allocate(SIZE), value)).result() as back:
                assert holds(back, value)
        assert comes_back(pool)


def test_a_workers_buffer_passes_through_its_parent_to_another_worker(driver):
    parties.use(driver)
    with executor() as maker, executor() as checker:
        with maker.submit(parties.make, 5, 0.2).result() as buffer:
            future = checker.submit(parties.refill, buffer, 5, 6)
        assert holds(future.result(), 6)


def test_a_process_pool_takes_buffers_that_are_closed_at_once(driver):
    pool = shareable(driver)
    with spawn.Pool(1, parties.ready) as workers:
        workers.apply_async(int, [parties.Slow()])
        with fill(pool.allocate(SIZE), 1) as buffer:
            result = workers.apply_async(parties.holds, [buffer, 1])
        assert result.get(PATIENCE)
    assert comes_back(pool)


def test_a_closed_buffer_waits_only_for_the_queue_that_has_it(driver):
    pool, queue = shareable(driver), spawn.Queue()
    with fill(pool.allocate(SIZE), 1) as buffer:
        queue.put([parties.Slow(), buffer]), queue.put(buffer)
    assert pool.statistics().live_bytes == SIZE
    assert [holds(queue.get()[1], 1), holds(queue.get(), 1)] == [True, True]
    assert comes_back(pool)
    with pool.allocate(SIZE) as later:
        pass
    assert (pool.statistics().live_bytes, later.closed) == (0, True)


def test_a_receiver_that_closes_a_buffer_while_it_feeds_a_queue_gives_it_back(driver):
    pool, queue, replies = shareable(driver), spawn.Queue(), spawn.Queue()
    with running(parties.close_and_idle, queue, replies):
        queue.put(pool.allocate(SIZE))
        replies.get(timeout=PATIENCE)
        assert comes_back(pool)


def test_a_closed_buffer_waits_for_an_executors_backlog_but_not_for_its_running_tasks(driver):
    pool = shareable(driver)
    with executor() as workers:
        for _ in range(4):
            workers.submit(time.sleep, 0.2)
        with fill(pool.allocate(SIZE), 1) as buffer:
            future = workers.submit(parties.holds, buffer, 1)
        assert future.result()
        sleeping = workers.submit(time.sleep, 2)
        with pool.allocate(SIZE) as buffer:
            assert eventually(sleeping.running)
        assert eventually(lambda: pool.statistics().live_bytes == 0)
        assert not sleeping.done()


@each_kind
def test_an_empty_buffer_arrives(driver, kind):
    pool, (ours, theirs) = shareable(driver, kind), spawn.Pipe()
    ours.send(pool.allocate(0))
    theirs.send(theirs.recv())
    arrived = ours.recv()
    assert (arrived.size, arrived.is_host_accessible) == (0, kind is PinnedMemoryPool)


def test_a_producer_may_end_right_after_its_last_put(driver):
    parties.use(driver)
    queue = spawn.Queue()
    with running(parties.produce, queue, [1, 2], 1.5) as producer:
        assert eventually(lambda: not queue.empty(), PATIENCE)
        time.sleep(0.5)
        buffers = [queue.get(timeout=PATIENCE) for _ in range(2)]
        producer.join(PATIENCE)
        assert producer.exitcode == 0
    for value, buffer in enumerate(buffers, 1):
        buffer.synchronize()
        assert holds(buffer, value)


def test_a_producer_stays_while_the_items_ahead_of_its_buffer_are_read(driver):
    parties.use(driver)
    queue = spawn.Queue()
    with running(parties.produce_behind, queue, 10):
        for _ in range(10):
            queue.get(timeout=PATIENCE), time.sleep(0.2)
        assert holds(queue.get(timeout=PATIENCE), 1)


@each_start
def test_an_end_of_a_channel_can_be_a_process_argument(driver, start):
    pool, (ours, theirs) = shareable(driver), cupool.ipc.channel_pair()
    with running(parties.check_channel, theirs, 2, context=multiprocessing.get_context(start)) as process:
        theirs.close()
        ours.send(fill(pool.allocate(SIZE), 2))
        process.join(PATIENCE)
        assert process.exitcode == 0


# Buffers that go astray.


@pytest.mark.parametrize("duplex", [True, False])
def test_a_buffer_in_a_pipe_stays_while_it_can_be_read_and_then_comes_back(driver, duplex):
    pool, (reader, writer) = shareable(driver), spawn.Pipe(duplex)
    _carriers.CLAIM_TIME = 0.2
    writer.send(fill(pool.allocate(SIZE), 1)), writer.send(pool.allocate(SIZE))
    writer.close()
    time.sleep(1)
    assert holds(reader.recv(), 1)
    _carriers.CLAIM_TIME = PATIENCE
    assert is_out(pool)
    reader.close()
    assert comes_back(pool)


def test_the_reader_of_a_closed_pipe_sees_its_end(driver):
    pool, (reader, writer) = shareable(driver), spawn.Pipe(duplex=False)
    with writer:
        writer.send(pool.allocate(SIZE))
    reader.recv()
    with pytest.raises(EOFError):
        reader.recv()


@pytest.mark.parametrize("make_queue", ["Queue", "SimpleQueue"])
def test_a_buffer_in_a_queue_comes_back_when_no_process_has_that_open(driver, make_queue):
    pool, queue = shareable(driver), getattr(spawn, make_queue)()
    with running(parties.idle, queue):
        queue.put(pool.allocate(SIZE))
        queue.close()
        time.sleep(1)
        assert is_out(pool)
    assert comes_back(pool)


@each_start
def test_the_argument_of_a_process_that_dies_as_it_starts_comes_back(driver, start):
    pool, context = shareable(driver), multiprocessing.get_context(start)
    with pool.allocate(SIZE) as buffer, running(parties.idle, parties.Fatal(), buffer, context=context):
        buffer.close()
        assert comes_back(pool)


@pytest.mark.parametrize("through_pipe", [True, False])
def test_a_pickle_that_is_never_opened_expires_and_then_gives_an_error(driver, through_pipe):
    pool, (reader, writer) = shareable(driver), spawn.Pipe()
    _carriers.CLAIM_TIME = 0.5
    if through_pipe:
        writer.send(pool.allocate(SIZE))
    pickled = reader.recv_bytes() if through_pipe else ForkingPickler.dumps(pool.allocate(SIZE))
    assert comes_back(pool)
    with pytest.raises(cupool.SharingError, match="taken back"):
        pickle.loads(pickled)


def test_a_buffer_that_was_sent_on_and_never_received_comes_back(driver):
    pool, (reader, writer) = shareable(driver), spawn.Pipe()
    with executor() as workers:
        workers.submit(type(writer).send, writer, pool.allocate(SIZE)).result()
        assert is_out(pool)
        reader.close()
        assert comes_back(pool)


def test_a_buffer_that_was_sent_on_comes_back_when_the_middle_process_is_killed(driver):
    pool, (reader, writer) = shareable(driver), spawn.Pipe()
    with pool.allocate(SIZE) as buffer, running(parties.send_on_and_idle, buffer, writer):
        buffer.close()
        assert reader.poll(PATIENCE)
    assert comes_back(pool)


def test_a_lost_pickle_expires_although_its_pipe_stays_busy(driver):
    pool, (reader, writer) = shareable(driver), spawn.Pipe()
    other, _carriers.CLAIM_TIME = DeviceMemoryPool(shareable=True), 1
    writer.send(pool.allocate(SIZE)), reader.recv_bytes()
    assert eventually(lambda: (writer.send(other.allocate(1)), reader.recv(), not is_out(pool))[-1])


def test_writing_to_a_closed_end_that_has_sent_a_buffer_does_not_hang(driver):
    pool, (ours, theirs) = shareable(driver), spawn.Pipe()
    with ours:
        ours.send(fill(pool.allocate(SIZE), 1))
    with pytest.raises(ConnectionError):
        theirs.send(bytes(SIZE))


def test_a_buffer_that_cannot_be_received_does_not_hang_a_process_pool(driver):
    pickled = bytes(ForkingPickler.dumps(shareable(driver).allocate(SIZE)))
    pickle.loads(pickled)
    with spawn.Pool(1, parties.ready) as workers:
        lost = workers.apply_async(parties.Opener, [pickled]).get(PATIENCE)
        for use in (
            lambda: lost.ptr,
            lambda: workers.apply_async(parties.holds, [parties.Opener(pickled), 1]).get(PATIENCE),
            lambda: workers.apply_async(parties.open_pickle, [pickled]).get(PATIENCE),
        ):
            with pytest.raises(cupool.SharingError, match="received already"):
                use()


def test_a_pickle_opens_only_once(driver):
    pickled = ForkingPickler.dumps(fill(shareable(driver).allocate(SIZE), 1))
    first = pickle.loads(pickled)
    with pytest.raises(cupool.SharingError, match="received already"):
        pickle.loads(pickled)
    assert holds(first, 1)


@each_kind
def test_a_killed_receivers_buffer_comes_back(driver, kind):
    pool, (ours, theirs) = shareable(driver, kind), spawn.Pipe()
    with running(parties.hold_for_ever, theirs):
        ours.send(pool.allocate(SIZE))
        assert ours.recv() == SIZE
        assert is_out(pool)
    assert comes_back(pool)


@pytest.mark.parametrize("received_before", [0, 1])
def test_a_dead_sender_gives_an_error_and_what_had_arrived_stays_valid(driver, received_before):
    parties.use(driver)
    ours, theirs = spawn.Pipe()
    with running(parties.send_and_idle, theirs, received_before + 1):
        earlier = [ours.recv() for _ in range(received_before)]
        for buffer in earlier:
            buffer.synchronize()
        assert ours.poll(PATIENCE)
    with pytest.raises(cupool.SharingError, match="has ended") as caught:
        ours.recv()
    assert caught.value.code == "peer_lost"
    assert all(holds(buffer, 1) for buffer in earlier)


def test_a_wait_for_a_stopped_sender_ends_with_a_signal_or_with_its_death(driver):
    parties.use(driver)
    ours, theirs = spawn.Pipe()
    with running(parties.send_and_idle, theirs, 4) as sender:
        pickles = [ours.recv_bytes() for _ in range(4)]
        pickle.loads(pickles[0])
        os.kill(sender.pid, signal.SIGSTOP), os.waitpid(sender.pid, os.WUNTRACED)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            pickle.loads(pickles[1])
        os.kill(sender.pid, signal.SIGCONT)
        assert holds(pickle.loads(pickles[2]), 1, SIZE + 2)
        os.kill(sender.pid, signal.SIGSTOP), os.waitpid(sender.pid, os.WUNTRACED)
        threading.Timer(0.3, sender.kill).start()
        with pytest.raises(cupool.SharingError, match="has ended"):
            pickle.loads(pickles[3])


def test_a_dead_senders_threads_and_descriptors_go(driver):
    parties.use(driver)

    def receive_from_a_new_sender():
        ours, theirs = spawn.Pipe()
        with ours, theirs, running(parties.send_and_idle, theirs, 1) as sender:
            ours.recv().synchronize()
        sender.close()

    def count():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    receive_from_a_new_sender()
    time.sleep(1)
    before = count()
    receive_from_a_new_sender()
    assert eventually(lambda: count() <= before)


def test_a_pool_that_is_not_shareable_is_refused_with_the_reason_on_every_path(driver):
    parties.use(driver)
    buffer, queue, (_, writer) = DeviceMemoryPool().allocate(1), spawn.Queue(), spawn.Pipe()
    with executor() as workers:
        for attempt in (
            lambda: writer.send(buffer),
            lambda: (queue.put(buffer), queue.get(timeout=PATIENCE)),
            spawn.Process(target=print, args=[buffer]).start,
            lambda: workers.submit(print, buffer).result(),
            lambda: workers.submit(parties.send_unshareable).result(),
        ):
            with pytest.raises(ValueError, match="shareable=True"):
                attempt()
        assert workers.submit(abs, -1).result() == 1
    with pytest.raises(ValueError, match="managed memory"):
        writer.send(cupool.ManagedMemoryPool().allocate(1))
