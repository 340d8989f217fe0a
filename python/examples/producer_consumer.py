"""Renders frames on the GPU in one process and checks them in another, without a copy. Needs CuPy."""

import multiprocessing
from multiprocessing.queues import Queue

import cupy

import cupool

FRAMES, PIXELS = 500, 1024 * 256


def pixels_of(number: int) -> cupy.ndarray:
    return cupy.arange(number, number + PIXELS, dtype=cupy.float32)


def produce(queue: Queue) -> None:
    pool = cupool.DeviceMemoryPool(shareable=True)
    for number in range(FRAMES):
        with pool.allocate(4 * PIXELS) as frame:
            cupy.from_dlpack(frame).view(cupy.float32)[:] = pixels_of(number)
            queue.put((number, frame))  # No wait for the GPU, and the frame may be closed at once.
    queue.put(None)
    print(f"producer: sent {FRAMES} frames of 1 MiB from {pool.statistics().peak_reserved_bytes >> 20} MiB")


def consume(queue: Queue) -> bool:
    frames, wrong = 0, cupy.zeros((), cupy.int64)
    for number, frame in iter(queue.get, None):
        with frame:  # It goes back to the producer behind these kernels.
            wrong += (cupy.from_dlpack(frame).view(cupy.float32) != pixels_of(number)).sum()
        frames += 1
    print(f"consumer: checked {frames} frames, {wrong} wrong pixels")
    return frames == FRAMES and wrong.item() == 0


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")  # Or "forkserver". CUDA does not survive "fork".
    frames_under_way = context.Queue(maxsize=16)  # The producer stays only this far ahead.
    producer = context.Process(target=produce, args=[frames_under_way])
    producer.start()
    passed = consume(frames_under_way)
    producer.join()
    raise SystemExit(0 if passed else 1)
