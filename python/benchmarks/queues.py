"""Prints how many buffers a second go through a multiprocessing queue: cupool's, cuda.core's, PyTorch's.

The producer allocates each buffer, queues a fill and puts it on a bounded queue. The consumer queues a copy
of its last word and drops it. All words are checked at the end. Each library does what makes that safe.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import statistics
import time
from typing import Any

from cuda.bindings import driver

DEPTH = 32
LEGACY = 1


def check(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result[0])
    return result[-1]


class Cupool:
    def __init__(self) -> None:
        import cupool

        self.pool = cupool.DeviceMemoryPool(shareable=True)

    def allocate(self, size: int) -> Any:
        return self.pool.allocate(size)

    def address(self, buffer: Any) -> int:
        return buffer.ptr

    def send(self, queue: Any, buffer: Any) -> None:
        queue.put(buffer)

    def receive(self, queue: Any) -> Any:
        return queue.get()

    def release(self, buffer: Any) -> None:
        buffer.close()


class Torch(Cupool):
    """On its own allocator. It orders the streams and counts references itself."""

    def __init__(self) -> None:
        import torch.multiprocessing

        self.model = torch.empty(0, dtype=torch.uint8, device="cuda")

    def allocate(self, size: int) -> Any:
        return self.model.new_empty(size)

    def address(self, buffer: Any) -> int:
        return buffer.data_ptr()

    def release(self, buffer: Any) -> None:
        pass


class CudaCore(Cupool):
    """It does neither. So each side waits for its stream, and the producer keeps what may still be in use."""

    def __init__(self) -> None:
        from cuda import core

        self.device = core.Device()
        self.device.set_current()
        self.stream = self.device.default_stream
        options = core.DeviceMemoryResourceOptions(max_size=2**30, ipc_enabled=True)
        self.resource = core.DeviceMemoryResource(self.device, options=options)
        self.kept: collections.deque[Any] = collections.deque(maxlen=DEPTH + 2)

    def allocate(self, size: int) -> Any:
        return self.resource.allocate(size, stream=self.stream)

    def address(self, buffer: Any) -> int:
        return int(buffer.handle)

    def send(self, queue: Any, buffer: Any) -> None:
        self.stream.sync()
        queue.put(buffer)
        self.kept.append(buffer)

    def release(self, buffer: Any) -> None:
        buffer.close(self.stream)
        self.stream.sync()


class CudaCoreDescriptors(CudaCore):
    """Its quickest way: the resource travels once, and then only each buffer's descriptor."""

    sent_resource = False
    imported = None

    def send(self, queue: Any, buffer: Any) -> None:
        self.stream.sync()
        queue.put((None if self.sent_resource else self.resource, buffer.ipc_descriptor))
        self.sent_resource = True
        self.kept.append(buffer)

    def receive(self, queue: Any) -> Any:
        from cuda import core

        resource, descriptor = queue.get()
        self.imported = self.imported or resource
        return core.Buffer.from_ipc_descriptor(self.imported, descriptor, stream=self.stream)


LIBRARIES = {
    "cupool": Cupool,
    "cuda.core, buffers": CudaCore,
    "cuda.core, descriptors": CudaCoreDescriptors,
    "torch.multiprocessing": Torch,
}


def start(name: str) -> Cupool:
    check(driver.cuInit(0))
    check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(0))))
    return LIBRARIES[name]()


def produce(name: str, queue: Any, orders: Any) -> None:
    library = start(name)
    for size, count in iter(orders.recv, None):
        for number in range(count):
            buffer = library.allocate(size)
            check(driver.cuMemsetD32Async(library.address(buffer), number, size // 4, LEGACY))
            library.send(queue, buffer)
            del buffer


def consume(name: str, queue: Any, orders: Any) -> None:
    library = start(name)
    for size, count in iter(orders.recv, None):
        words, found = int(check(driver.cuMemAlloc(4 * count))), bytearray(4 * count)
        orders.send("ready")
        began = time.perf_counter()
        for number in range(count):
            buffer = library.receive(queue)
            check(driver.cuMemcpyDtoDAsync(words + 4 * number, library.address(buffer) + size - 4, 4, LEGACY))
            library.release(buffer)
            del buffer
        check(driver.cuMemcpyDtoH(found, words, len(found)))
        seconds = time.perf_counter() - began
        check(driver.cuMemFree(words))
        orders.send(count / seconds if list(memoryview(found).cast("I")) == list(range(count)) else None)


class Pair:
    def __init__(self, name: str, stack: contextlib.ExitStack) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.queue, self.ends = name, context.Queue(DEPTH), []
        for body in (produce, consume):
            ours, theirs = context.Pipe()
            process = context.Process(target=body, args=[name, self.queue, theirs])
            process.start()
            theirs.close()
            stack.callback(process.kill)
            self.ends.append(ours)

    def rate(self, size: int, count: int) -> float:
        producer, consumer = self.ends
        consumer.send((size, count)), consumer.recv(), producer.send((size, count))
        if not consumer.poll(60) or (rate := consumer.recv()) is None:
            raise RuntimeError(f"{self.name} delivered wrong data, or none")
        return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of about 0.3 s for each library and size")
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        pairs = list(map(functools.partial(Pair, stack=stack), LIBRARIES))
        print("| Buffers a second: median (range) | " + " | ".join(LIBRARIES) + " |")
        print("|---" + "|--:" * len(pairs) + "|")
        for label, size in (("4 KiB", 2**12), ("1 MiB", 2**20), ("16 MiB", 2**24)):
            for pair in pairs:
                pair.rate(size, 2 * DEPTH)
            counts = [max(int(0.3 * pair.rate(size, 4 * DEPTH)), 4 * DEPTH) for pair in pairs]
            turns = [
                [p.rate(size, count) for p, count in zip(pairs, counts, strict=True)] for _ in range(rounds)
            ]
            cells = [
                f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
                for rates in zip(*turns, strict=True)
            ]
            print(f"| {label} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
