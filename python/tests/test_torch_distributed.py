"""Distributed training on NCCL, in a world of one, and the memory that NCCL registers."""

import contextlib
import ctypes
import datetime
import os
import re

import pytest

from both import (
    MIB,
    UserAllocator,
    block,
    captured,
    on_both,
    on_cupool,
    own_path,
    same_on_both,
    segment_of,
    value_of,
)

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

HOOK = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
DEVICE = torch.device("cuda", 0)


@contextlib.contextmanager
def process_group(folder):
    """Yields a function that returns the addresses and sizes that NCCL says it has registered so far."""
    log = own_path(folder).with_suffix(".log")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,REG", NCCL_DEBUG_FILE=str(log))

    def registered():
        found = re.findall(r"\bregister comm \S+ buffer (\S+) size (\d+)", log.read_text())
        return {(int(address, 16), int(size)) for address, size in found}

    store = torch.distributed.FileStore(str(own_path(folder)), 1)
    timeout = datetime.timedelta(seconds=30)
    torch.distributed.init_process_group(
        "nccl", store=store, rank=0, world_size=1, device_id=DEVICE, timeout=timeout
    )
    yield registered
    torch.distributed.destroy_process_group()


def extents(segments):
    return {(segment["address"], segment["total_size"]) for segment in segments}


def gathered(tensor):
    """The value of `tensor`, after NCCL has reduced it and copied it."""
    copy = torch.zeros_like(tensor)
    torch.distributed.all_reduce(tensor)
    torch.distributed.all_gather_into_tensor(copy, tensor)
    return value_of(copy)


def train(wrap):
    torch.manual_seed(0)
    layers = torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 8)
    model, batch = wrap(torch.nn.Sequential(*layers).cuda()), torch.randn(64, 512, device="cuda")
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(4):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        torch.cuda.empty_cache()
    return losses


@pytest.mark.parametrize("hook", [False, True], ids=["plain", "hook"])
def test_ddp_and_fsdp_train_like_a_plain_model(hook, tmp_path):
    def scenario():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        def shard_by_layer(model):
            mesh = init_device_mesh("cuda", (1,))
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
            return model

        with process_group(tmp_path) as registered:
            expected = train(lambda model: model)
            assert expected[-1] < expected[0]
            for wrap in (torch.nn.parallel.DistributedDataParallel, FullyShardedDataParallel, shard_by_layer):
                assert train(wrap) == pytest.approx(expected, rel=1e-4), wrap
            tensor = block(8, 3)
            assert gathered(tensor) == 3
            assert segment_of(tensor)["is_expandable"] == (on_cupool() and not hook)
            if hook:
                assert extents(torch.cuda.memory_snapshot()) <= registered()
            else:
                assert registered() == set()
        return expected

    os.environ[HOOK] = str(int(hook))
    stock, ours = on_both(scenario)
    assert ours == pytest.approx(stock, rel=1e-5)


def test_memory_that_the_hook_registered_stays_in_place_until_empty_cache(tmp_path):
    def scenario():
        early = block(32, 1)
        with process_group(tmp_path) as registered:
            seen = set()
            for size in range(40, 120, 16):
                with torch.cuda.stream(torch.cuda.Stream()):
                    assert gathered(block(size, 2)) == 2
                now = extents(torch.cuda.memory_snapshot())
                assert seen < now <= registered()
                seen = now
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            assert extents(torch.cuda.memory_snapshot()) == {(early.data_ptr(), 32 * MIB)}
            assert gathered(early) == 1
        return sorted(size for _, size in seen if size > 2 * MIB)

    os.environ[HOOK] = "1"
    stock, ours = on_both(scenario)
    assert ours == stock


@same_on_both
def test_a_captured_collective_works_and_registers_no_pages(tmp_path):
    with process_group(tmp_path):
        tensor, copy = block(8, 1), block(8)
        assert gathered(tensor) == 1
        graph, _ = captured(lambda: torch.distributed.all_gather_into_tensor(copy, tensor + 1))
        graph.replay()
        assert value_of(copy) == 2
        assert (os.environ.get("NCCL_GRAPH_REGISTER") == "0") == on_cupool()
        del graph


@same_on_both
def test_a_hook_that_is_set_late_never_registers_memory_that_can_move(tmp_path):
    early = block(32, 1)
    os.environ[HOOK] = "1"
    with process_group(tmp_path) as registered:
        late = block(32, 2)
        assert (late.data_ptr(), 32 * MIB) in registered()
        assert not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        is_registered = any(0 <= early.data_ptr() - address < size for address, size in registered())
        assert is_registered != on_cupool()
        assert (gathered(early), gathered(late)) == (1, 2)
        del early, late
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0


@same_on_both
def test_a_registered_pool_has_its_present_and_future_segments_registered(tmp_path):
    with process_group(tmp_path) as registered:
        backend = torch.distributed.group.WORLD._get_backend(DEVICE)
        if backend.supports_tensor_alloc(DEVICE):
            pool = torch.cuda.MemPool(backend.mem_allocator)
        else:  # PyTorch offers NCCL's allocator only on a GPU with multicast, but it works on any.
            nccl = ctypes.CDLL("libnccl.so.2")
            pool = UserAllocator(nccl.ncclMemAlloc, nccl.ncclMemFree).new_pool()
        with torch.cuda.use_mem_pool(pool):
            present = block(32, 1)
        backend.register_mem_pool(pool)
        with torch.cuda.use_mem_pool(pool):
            future = block(48, 2)
        assert (gathered(present), gathered(future), gathered(block(64, 3))) == (1, 2, 3)
        torch.cuda.empty_cache()
        expected = {(tensor.data_ptr(), tensor.nbytes) for tensor in (present, future)}
        assert registered() == extents(pool.snapshot()) == expected

        backend.deregister_mem_pool(pool)
        identity = pool.id
        del present, future, pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_snapshot(identity) == []
