"""The scenarios of test_torch_sharing.py, as a program, because a spawned process imports its `__main__`.

Usage: sharing.py SCENARIO SENDER RECEIVER, where the last two are "native" or "cupool".
"""

import contextlib
import ctypes
import io
import pickle
import re
import resource
import sys
import traceback
from multiprocessing.reduction import ForkingPickler

import torch
import torch.multiprocessing

import cupool

MIB = 2**20
SECONDS_TO_WAIT = 45
SPAWN = torch.multiprocessing.get_context("spawn")

held = []  # The receiver's tensors.


def use(backend):
    """A process on the stock allocator only imports cupool."""
    if backend == "cupool":
        cupool.torch.install()
    assert torch.cuda.get_allocator_backend() == backend


def give_up_privileges():
    """Leaves this process unable to trace another or to be traced, and with few descriptors."""
    capability_version_3, cap_sys_ptrace, pr_set_dumpable = 0x20080522, 19, 4
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(capability_version_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    for index in range(3):  # The low words of the effective, permitted and inheritable sets.
        sets[index] &= ~(1 << cap_sys_ptrace)
    assert libc.capset(header, sets) == 0
    assert libc.prctl(pr_set_dumpable, *[ctypes.c_ulong(0)] * 4) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def filled(size, value):
    return torch.full((size // 4,), value, dtype=torch.int32, device="cuda")


def values_of(tensors):
    """The one value that fills each tensor."""
    lowest, highest = (torch.stack([*map(extreme, tensors)]).tolist() for extreme in (torch.min, torch.max))
    assert lowest == highest, (lowest, highest)
    return lowest


def increment(tensors):
    for tensor in tensors:
        tensor.add_(1)
    torch.cuda.synchronize()


def hold(tensors):
    held.extend(tensors)


def read_held():
    return values_of(held)


def increment_held():
    increment(held)


def drop_held():
    held.clear()


def serve(backend, requests, replies):
    def answer():
        try:
            function, *arguments = requests.get(timeout=SECONDS_TO_WAIT)
            return function(*arguments), None
        except RuntimeError as error:
            traceback.print_exc()
            return None, str(error)

    use(backend)
    while True:
        replies.send(answer())


@contextlib.contextmanager
def receiver_on(backend):
    """Yields `ask(function, *arguments)`, which calls the function in another process, through a queue."""
    requests, (replies, reply_end) = SPAWN.Queue(), SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=serve, args=(backend, requests, reply_end), daemon=True)
    process.start()
    reply_end.close()

    def ask(*request):
        requests.put(request)
        assert replies.poll(SECONDS_TO_WAIT), "the queue dropped the request, or the receiver hangs"
        value, error = replies.recv()
        if error is not None:
            raise RuntimeError(error)
        return value

    try:
        yield ask
    except BaseException:
        requests.cancel_join_thread()
        raise
    requests.put((sys.exit, 0))
    process.join(SECONDS_TO_WAIT)
    assert process.exitcode == 0, process.exitcode


def exchange(ask, tensors):
    """Checks that each side sees what the other writes, and that nothing moves."""
    addresses, values = [tensor.data_ptr() for tensor in tensors], values_of(tensors)
    ask(hold, tensors)
    assert ask(read_held) == values
    ask(increment_held)
    assert values_of(tensors) == [value + 1 for value in values]
    torch.cuda.empty_cache()
    increment(tensors)
    assert ask(read_held) == [value + 2 for value in values]
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    ask(drop_held)


def small_tensors(ask):
    before, tensor, after = filled(4, 1), filled(4, 10), filled(4, 1)
    exchange(ask, [tensor])
    exchange(ask, [tensor, filled(1000, 20)])
    assert values_of([before, after]) == [1, 1]
    assert ask(len, filled(0, 0)) == 0


def views(ask):
    matrix = filled(16 * MIB, 10).view(4, -1)
    exchange(ask, [matrix[1], matrix[3, 1::2]])
    assert values_of([*matrix[:3], matrix[3, ::2], matrix[3, 1::2]]) == [10, 12, 10, 10, 12]


def many_tensors(ask):
    exchange(ask, [filled(3 * MIB if index % 4 == 0 else 1000, index) for index in range(300)])


def a_huge_tensor(ask):
    exchange(ask, [filled(6 * 1024 * MIB, 10)])


def a_tensor_in_recycled_memory(ask):
    fragments = [filled(12 * MIB, 1) for _ in range(16)]
    del fragments[::2]
    exchange(ask, [filled(80 * MIB, 10)])
    assert values_of(fragments) == [1] * 8


def a_tensor_that_is_still_being_written(ask):
    tensor = filled(8 * MIB, 1)
    torch.cuda._sleep(500_000_000)
    ask(hold, [tensor.fill_(10)])
    assert ask(read_held) == [10]
    ask(drop_held)


def a_tensor_that_the_sender_has_dropped(ask):
    ask(hold, [filled(256 * MIB, 10)])
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == 256 * MIB
    usurper = filled(256 * MIB, 99)
    assert values_of([usurper]) == [99]
    assert ask(read_held) == [10]
    ask(drop_held)


def new_pages_at_an_old_address(ask):
    exchange(ask, [filled(512 * MIB, 10)])
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    exchange(ask, [filled(512 * MIB, 20)])


def a_graphs_output(ask):
    source, graph = filled(8 * MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source * 10
    graph.replay()
    exchange(ask, [result])
    ask(hold, [result])
    source.fill_(5)
    graph.replay()
    torch.cuda.synchronize()
    assert ask(read_held) == [50]
    ask(drop_held)


def tensors_in_a_mem_pool(ask):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [filled(size, size) for size in (1000, 2000, 4 * MIB, 5 * MIB)]
    exchange(ask, tensors)


def values_behind_allow_list(message):
    class Careful(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.partition(".")[0] in ("torch", "builtins", "collections"), module
            return super().find_class(module, name)

    return values_of([Careful(io.BytesIO(message)).load()])


def a_pickle_that_names_only_pytorch(ask):
    tensor = filled(8 * MIB, 10)
    assert ask(values_behind_allow_list, bytes(ForkingPickler.dumps(tensor))) == [10]


def share(ask, cases):
    for case in cases:
        print(case.__name__, file=sys.stderr, flush=True)
        case(ask)
        torch.cuda.ipc_collect()
        assert torch.cuda.memory_allocated() == 0, torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0, torch.cuda.memory_reserved()


def share_everything(sender, receiver):
    cases = [
        small_tensors,
        views,
        many_tensors,
        a_huge_tensor,
        a_tensor_in_recycled_memory,
        a_tensor_that_is_still_being_written,
        a_tensor_that_the_sender_has_dropped,
        new_pages_at_an_old_address,
        a_graphs_output,
        tensors_in_a_mem_pool,
        a_pickle_that_names_only_pytorch,
    ]
    with receiver_on(receiver) as ask:
        use(sender)
        share(ask, cases)


def share_without_privileges(sender, receiver):
    def more_pages_than_descriptors(ask):
        exchange(ask, [filled(1024 * MIB, 10)])

    with receiver_on(receiver) as ask:
        give_up_privileges()
        use(sender)
        ask(give_up_privileges)
        share(ask, [small_tensors, many_tensors, more_pages_than_descriptors, tensors_in_a_mem_pool])


def error_of(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError as error:
        return str(error)
    raise AssertionError("no error was raised")


def share_beyond_the_card(sender, receiver):
    with receiver_on(receiver) as ask:
        use(sender)
        with cupool.region("weights"):
            weights = filled(40 * MIB, 10)
        ask(hold, [weights])
        try:
            cupool.sleep("weights")
        except ValueError as error:
            refusal = str(error)
        assert "another process has" in refusal
        ask(drop_held)
        cupool.sleep("weights"), cupool.wake("weights")
        exchange(ask, [weights])
        cupool.torch.install(max_pool_size=64 * MIB, overflow_size=128 * MIB)
        large = filled(80 * MIB, 20)
        assert cupool.statistics().host_bytes >= 56 * MIB
        exchange(ask, [large])


def fail_to_share(sender, receiver):
    with receiver_on(receiver) as ask:
        use(sender)
        tensor = filled(8 * MIB, 10)
        message = error_of(ask, hold, [tensor])
        assert "cupool" in message, message
        assert re.search("driver.pool", message), message
        assert ask(len, "the queue goes on") == 17
        assert values_of([tensor]) == [10]


def send_and_end(backend, queue):
    use(backend)
    tensor = filled(8 * MIB, 10)
    queue.put(tensor)
    queue.close()
    queue.join_thread()


def outlive_the_sender(sender, receiver):
    queue = SPAWN.Queue()
    process = SPAWN.Process(target=send_and_end, args=(sender, queue), daemon=True)
    process.start()
    use(receiver)
    process.join(SECONDS_TO_WAIT)
    assert process.exitcode == 0, process.exitcode
    error_of(lambda: queue.get(timeout=SECONDS_TO_WAIT))
    assert values_of([filled(8 * MIB, 3)]) == [3]


if __name__ == "__main__":
    scenario, *backends = sys.argv[1:]
    globals()[scenario](*backends)
    print("done")
