"""Small PyTorch programs, each with one memory bug that `planted` switches on. None calls `cupool.check`.

    bugs.py                     lists them, with the kind of each bug
    bugs.py NAME planted|fixed  prints whether the result is right, wrong or NaN

Each returns its result less the right one. CuPy only compiles their custom kernels.
"""

import math
import sys

import cupool

KERNELS = r"""
extern "C" {
__global__ void relu(const float* from, float* to, long count) {
  const long i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i] < 0 ? 0 : from[i];
}
__global__ void put_rows(const float* from, const long* rows, float* to, long width) {
  to[rows[blockIdx.x] * width + threadIdx.x] = from[blockIdx.x * width + threadIdx.x];
}
}
"""
ALL = {}


def bug(kind):
    def enter(program):
        ALL[program.__name__] = kind, program
        return program

    return enter


def launch(name, grid, block, *arguments):
    """On the default stream."""
    kernels.get_function(name)((grid,), (block,), tuple(map(as_argument, arguments)))


def as_argument(value):
    return numpy.int64(value.data_ptr() if isinstance(value, torch.Tensor) else value)


def relu(source, target, count):
    launch("relu", math.ceil(count / 256), 256, source, target, count)


def work_for_a_while():
    torch.cuda._sleep(400_000_000)


def ones(*shape):
    return torch.ones(shape, device="cuda")


def empty(*shape):
    return torch.empty(shape, device="cuda")


@bug("overrun")
def activation_kernel_with_no_mask(planted):
    hidden, output = torch.nn.functional.linear(ones(32, 64), ones(32, 64)), empty(1000)
    relu(hidden, output, 1024 if planted else 1000)
    return output.sum() - 64_000


@bug("overrun")
def token_appended_to_a_full_kv_cache(planted):
    cache = torch.zeros(512, 128, device="cuda")
    for position in range(509, 513):
        slot = torch.tensor([position if planted else position % 512], device="cuda")
        launch("put_rows", 1, 128, ones(1, 128), slot, cache, 128)
    return cache[509:].sum() - 3 * 128


@bug("overrun")
def embedding_gradient_for_padding_index_minus_one(planted):
    gradient, tokens = torch.zeros(1000, 64, device="cuda"), torch.tensor([5, 17, -1], device="cuda")
    launch("put_rows", 3 if planted else 2, 64, ones(3, 64), tokens, gradient, 64)
    return gradient.sum() - 128


@bug("unwritten")
def index_add_into_an_empty_tensor(planted):
    totals = empty(16, 8) if planted else torch.zeros(16, 8, device="cuda")
    return totals.index_add_(0, torch.arange(64, device="cuda") % 16, ones(64, 8)).sum() - 512


@bug("unwritten")
def attention_that_masks_an_unwritten_cache(planted):
    values = empty(8192, 128) if planted else torch.zeros(8192, 128, device="cuda")
    values[:100] = 1
    weights = (torch.arange(8192, device="cuda") < 100).float()
    return (weights[:, None] * values).sum() - 12_800


@bug("freed")
def pointer_of_a_temporary_contiguous_copy(planted):
    matrix, output = ones(64, 64).T, empty(4096)
    kept = None if planted else matrix.contiguous()
    relu(matrix.contiguous().data_ptr() if planted else kept, output, 4096)
    return output.sum() - 4096


@bug("freed")
def workspace_pointer_that_outlives_its_tensor(planted):
    workspace = empty(4096)
    address = workspace.data_ptr()
    if planted:
        workspace = empty(8192)
    activations = ones(4096)
    relu(activations * 3, address, 4096)
    return activations.sum() - 4096


@bug("race")
def prefetched_batch_with_no_record_stream(planted):
    uploads, total = torch.cuda.Stream(), torch.zeros((), device="cuda")
    batches = [torch.full((1 << 16,), float(number)).pin_memory() for number in (1, 2, 3)]
    for batch in batches:
        with torch.cuda.stream(uploads):
            data = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(uploads)
        if not planted:
            data.record_stream(torch.cuda.current_stream())
        work_for_a_while()
        total += data.mean()
    return total - 6


@bug("race")
def gradient_bucket_reduced_with_no_record_stream(planted):
    reducing, bucket = torch.cuda.Stream(), ones(1 << 18)
    reducing.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(reducing):
        work_for_a_while()
        bucket.zero_()
    if not planted:
        bucket.record_stream(reducing)
    del bucket
    activations = ones(1 << 18)
    reducing.synchronize()
    return activations.sum() - (1 << 18)


@bug("race")
def pinned_tensor_dropped_while_a_kernel_fills_it(planted):
    mailbox, logits = torch.empty(1024, pin_memory=True), ones(1024)
    work_for_a_while()
    relu(logits, mailbox, 1024)
    if not planted:
        torch.cuda.synchronize()
    del mailbox
    return logits.sum() - 1024


@bug("leak")
def raw_workspace_that_is_never_deleted(planted):
    for _ in range(5):
        workspace = torch.cuda.caching_allocator_alloc(1 << 20)
        relu(ones(256), workspace, 256)
        if not planted:
            torch.cuda.caching_allocator_delete(workspace)
    return torch.zeros(())


def load_kernels():
    """Loading one can wait for the device, and so hide a race."""
    torch.cuda._sleep(1)
    relu(ones(1), empty(1), 1)
    total = ones(1 << 16).mean()
    total += ones(1).zero_().sum()
    total.item()


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ALL:
        print("\n".join(f"{name} {kind}" for name, (kind, _) in ALL.items()))
        sys.exit(0 if len(sys.argv) == 1 else 2)
    import cupy
    import numpy
    import torch

    cupool.torch.install()
    kernels = cupy.RawModule(code=KERNELS)
    load_kernels()
    error = ALL[sys.argv[1]][1](sys.argv[2] == "planted").item()
    torch.cuda.synchronize()
    print("result:", "NaN" if math.isnan(error) else "wrong" if error else "right")
