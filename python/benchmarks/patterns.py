"""PyTorch programs that lean on one thing that an allocator does, for compare.py.

Each sets itself up and returns its round: a function that gives seconds and bytes for each of its rows.
"""

import random
import statistics
import threading
import time
from multiprocessing.reduction import ForkingPickler

KIB, MIB, GIB = 2**10, 2**20, 2**30


def load_torch():
    global torch
    import torch
    import torch.multiprocessing


def raw(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def timed(work, times=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def open_tensors(connection):
    """Answers each list of pickles with the time that it took to load them, one after the other."""
    torch.ones(1, dtype=torch.uint8, device="cuda").item()
    connection.send(0)
    while pickles := connection.recv():
        seconds = 0
        for message in pickles:
            start = time.perf_counter()
            tensors = ForkingPickler.loads(message)
            seconds += time.perf_counter() - start
            if not all(tensor[-1].item() == 7 for tensor in tensors):
                raise RuntimeError("a shared tensor has the wrong content")
            del tensors
        connection.send(seconds)


def sharing():
    """Another process opens tensors. Each time they are new, but for the second send of the weights."""
    context = torch.multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def receive():
        ours.close()
        try:
            open_tensors(theirs)
        except EOFError:
            return

    context.Process(target=receive, daemon=True).start()
    theirs.close()
    raw(1).fill_(7)
    ours.recv()

    def send(groups):
        torch.cuda.synchronize()
        ours.send([bytes(ForkingPickler.dumps(tensors)) for tensors in groups])
        return ours.recv(), torch.cuda.memory_reserved()

    def run():
        kept = []

        def fresh(sizes):
            kept.append([raw(size).fill_(7) for size in sizes])
            return kept[-1]

        rows = {"open a tensor of 512 MiB": send([fresh([512 * MIB])])}
        rows["open 2,000 tensors of 256 KiB"] = send([fresh([256 * KIB] * 2000)])
        rows["open 500 of those, one at a time"] = send([[one] for one in fresh([256 * KIB] * 500)])
        rows["open 500 tensors of 6 MiB"] = send([fresh([6 * MIB] * 500)])
        rows["open 12 GiB of weights"] = send([fresh(([32 * MIB] * 4 + [86 * MIB] * 3 + [8 * KIB] * 2) * 32)])
        rows["open them again"] = send([kept[-1]])
        kept.clear()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        time.sleep(1)  # cupool gives larger pages to a pool that keeps being emptied, which would flatter it.
        return rows

    return run


def large_graphs():
    """Graphs that are captured, dropped and released."""
    raw(1).zero_()

    def capture_and_release(name, size, count):
        graphs = [torch.cuda.CUDAGraph()]

        def capture():
            with torch.cuda.graph(graphs[0]):
                [raw(size).zero_() for _ in range(count)]

        captured = timed(capture), torch.cuda.memory_reserved()
        graphs.clear()
        released = timed(torch.cuda.empty_cache), torch.cuda.memory_reserved()
        return {f"capture {name}": captured, f"release {name}": released}

    return lambda: (
        capture_and_release("80 of 256 MiB", 256 * MIB, 80)
        | capture_and_release("1,000 of 3 MiB", 3 * MIB, 1000)
        | capture_and_release("20 of 12 MiB", 12 * MIB, 20)
    )


def fork_and_join():
    """A graph hands a tensor of 64 MiB to a side stream 32 times, under graph_capture_record_stream_reuse."""
    torch._C._accelerator_setAllocatorSettings("graph_capture_record_stream_reuse:True")
    side, total = torch.cuda.Stream(), torch.zeros(16 * MIB, device="cuda")

    def capture(graph):
        with torch.cuda.graph(graph):
            main = torch.cuda.current_stream()
            for _ in range(32):
                part = torch.ones_like(total)
                side.wait_stream(main)
                with torch.cuda.stream(side):
                    total.add_(part)
                part.record_stream(side)
                del part
                main.wait_stream(side)
                total.add_(0)

    def run():
        graph = torch.cuda.CUDAGraph()
        torch.cuda.empty_cache()
        return {"capture 32 forks and joins": (timed(lambda: capture(graph)), torch.cuda.memory_reserved())}

    return run


def many_tensors():
    """`memory_allocated()` beside 50,000 images, of which one is replaced before each call."""
    kept, slots = [raw(224 * 224 * 3) for _ in range(50000)], random.Random(0)

    def log():
        kept[slots.randrange(len(kept))] = raw(224 * 224 * 3)
        torch.cuda.memory_allocated()

    return lambda: {"memory_allocated() with 50,000 tensors": (timed(log, 200), torch.cuda.memory_reserved())}


def offload():
    """Each step copies 32 activations of its own length, from 22 to 44 MiB, to pinned memory."""
    source, lengths = raw(44 * MIB), random.Random(0)

    def step():
        size = lengths.randrange(512, 1025, 8) * 45056
        on_host = [pinned(size).copy_(source[:size], non_blocking=True) for _ in range(32)]
        torch.cuda.synchronize()
        del on_host

    return lambda: {
        "offload activations": (timed(step, 8), torch.cuda.host_memory_stats()["allocated_bytes.peak"])
    }


def backup():
    """A pinned backup of 2 GiB is freed, a tensor of 4 MiB is pinned, and the cache is emptied."""
    raw(1)

    def run():
        kept = []
        seconds = timed(
            lambda: (pinned(2 * GIB).numel(), kept.append(pinned(4 * MIB)), torch._C._host_emptyCache())
        )
        return {
            "pin 4 MiB after a backup": (seconds, torch.cuda.host_memory_stats()["allocated_bytes.current"])
        }

    return run


def server():
    """Six threads, each with a stream and a graph, answer requests that also need tensors of any size."""
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024))
    model = model.cuda().bfloat16().requires_grad_(False)

    def make_worker(seed):
        stream, graph, sizes = torch.cuda.Stream(), torch.cuda.CUDAGraph(), random.Random(seed)
        inputs = torch.zeros(256, 1024, dtype=torch.bfloat16, device="cuda")
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            model(inputs)
        with torch.cuda.graph(graph, stream=stream):
            outputs = model(inputs)

        def answer(latencies):
            with torch.cuda.stream(stream):
                for _ in range(300):
                    start = time.perf_counter()
                    request = (
                        torch.randn(int(2 ** sizes.uniform(8, 15)), 1024, device="cuda").relu().bfloat16()
                    )
                    inputs.copy_(request[:256])
                    graph.replay()
                    (request @ outputs.T).float().softmax(1).max().item()
                    latencies.append(time.perf_counter() - start)

        return answer

    workers = [make_worker(seed) for seed in range(6)]

    def run():
        latencies = []
        threads = [threading.Thread(target=answer, args=(latencies,)) for answer in workers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        peak = torch.cuda.max_memory_reserved()
        return {
            "six threads with graphs, median": (statistics.median(latencies), peak),
            "six threads with graphs, 99th percentile": (statistics.quantiles(latencies, n=100)[-1], peak),
        }

    return run


def empty_cache():
    """A training loop that empties the cache after every step."""
    nn = torch.nn
    layers = [part for _ in range(6) for part in (nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))]
    model = nn.Sequential(*layers).cuda().bfloat16()
    batch = torch.randn(16384, 768, device="cuda").bfloat16()

    def step():
        model(batch).sum().backward()
        model.zero_grad()
        torch.cuda.empty_cache()

    return lambda: {"a step and empty_cache()": (timed(step, 10), torch.cuda.max_memory_reserved())}


def kv_cache():
    """Decoding with 64 caches that `torch.cat` extends by a token, as Transformers' default cache does."""
    new = torch.ones(48, 8, 1, 128, dtype=torch.bfloat16, device="cuda")
    caches = [new.expand(-1, -1, 512, -1).contiguous() for _ in range(64)]

    def token():
        for index, cache in enumerate(caches):
            caches[index] = torch.cat([cache, new], 2)
        torch.cuda.synchronize()

    return lambda: {"a token of a growing KV cache": (timed(token, 30), torch.cuda.max_memory_reserved())}


ALL = {
    pattern.__name__: pattern
    for pattern in (
        sharing,
        large_graphs,
        fork_and_join,
        many_tensors,
        offload,
        backup,
        server,
        empty_cache,
        kv_cache,
    )
}
