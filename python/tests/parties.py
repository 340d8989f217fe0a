"""What the processes of the sharing tests do, on a GPU or each on a simulated driver of its own.

A simulated process cannot see another's memory, so there only sizes and lifetimes are checked.
"""

import os
import pickle
import signal
import time

import pytest

import cupool
import simulated_gpu
from children import eventually

MIB = 2**20
SIZE = 4 * MIB
PATIENCE = 60

SLOW_KERNELS = """
__device__ void dawdle(long long cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) {}
}
extern "C" __global__ void slow_fill(unsigned char* to, long long size, int value, long long cycles) {
  dawdle(cycles);
  for (long long i = threadIdx.x; i < size; i += blockDim.x) to[i] = value;
}
extern "C" __global__ void slow_copy(const unsigned char* from, unsigned char* to, long long cycles) {
  dawdle(cycles);
  *to = *from;
}
"""
CYCLES_PER_SECOND = 2 * 10**9

everywhere = pytest.mark.parametrize(
    "driver",
    [
        pytest.param("simulated", marks=simulated_gpu.simulated),
        pytest.param("real", marks=pytest.mark.gpu("cupy")),
    ],
)


def is_simulated():
    return "CUPOOL_TEST_SIMULATE" in os.environ


def use(driver):
    """For this process and those that it starts."""
    global simulator
    if driver == "simulated":
        os.environ["CUPOOL_TEST_SIMULATE"] = "1"
        simulator = simulated_gpu.start()
        simulated_gpu.let_time_pass(simulator)


def kernel(name):
    import cupy

    return cupy.RawKernel(SLOW_KERNELS, name)


def fill(buffer, value, seconds=0.0):
    """Queues a kernel on the buffer's stream."""
    if is_simulated():
        for _ in range(int(200 * seconds)):
            simulator.keep_busy(buffer.stream)
    else:
        import cupy

        arguments = buffer.ptr, buffer.size, cupy.int32(value), int(seconds * CYCLES_PER_SECOND)
        with cupy.cuda.Stream.from_external(Handle(buffer.stream)):
            kernel("slow_fill")((1,), (1024,), arguments)
    return buffer


class Handle(int):
    def __cuda_stream__(self):
        return 0, int(self)


def holds(buffer, value, size=SIZE):
    if is_simulated():
        return buffer.size == size
    if buffer.is_host_accessible:
        return bytes(buffer) == bytes([value]) * size
    import cupy

    return cupy.from_dlpack(buffer).get().tobytes() == bytes([value]) * size


def comes_back(pool):
    return eventually(lambda: (pool.trim(), pool.statistics().reserved_bytes == 0)[1])


def is_out(pool):
    pool.trim()
    return pool.statistics().reserved_bytes != 0


# The bodies of other processes.


def ready():
    """Unpickling this imports the module."""


def echo(buffer):
    return buffer


def check_argument(buffer, value):
    assert holds(buffer, value)


def check_queue(queue, values, verdicts):
    verdicts.put([holds(queue.get(timeout=PATIENCE), value) for value in values])


def check_pipe(pipe, value):
    pipe.send("ready")
    pipe.send(holds(pipe.recv(), value))


def hold_for_ever(pipe):
    buffer = pipe.recv()
    pipe.send(buffer.size)
    time.sleep(PATIENCE)


def close_and_idle(queue, replies):
    buffer = queue.get(timeout=PATIENCE)
    replies.put(Slow())
    buffer.close()
    idle()


def idle(*_):
    time.sleep(PATIENCE)


def refill(buffer, old, new):
    assert holds(buffer, old)
    return fill(buffer, new, seconds=0.2)


def make(value, seconds=0.0, size=SIZE):
    return fill(cupool.DeviceMemoryPool(shareable=True).allocate(size), value, seconds)


def produce(queue, values, seconds):
    for value in values:
        queue.put(make(value, seconds))


def send_and_idle(pipe, count, seconds=0.0):
    for number in range(count):
        pipe.send(make(1, seconds, SIZE + number))
    idle()


def send_on_and_idle(buffer, pipe):
    pipe.send(buffer)
    buffer.close()
    idle()


def produce_behind(queue, count):
    cupool._sending.EXIT_PATIENCE = 1
    for item in (*range(count), make(1)):
        queue.put(item)


def check_channel(channel, value):
    assert holds(channel.receive(timeout=PATIENCE), value)


def open_pickle(pickled):
    pickle.loads(pickled)


class Opener:
    """Arrives as what its pickle holds."""

    def __init__(self, pickled):
        self.pickled = pickled

    def __reduce__(self):
        return pickle.loads, (self.pickled,)


def send_unshareable():
    return cupool.DeviceMemoryPool().allocate(1)


class Fatal:
    """Kills whoever unpickles it."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


class Slow:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()


if is_simulated():
    use("simulated")
