"""cuDNN's search for the fastest convolution, which asks the allocator how much workspace it may take."""

import pytest

from both import MIB, block, limit_to, same_on_both, statistic, value_of

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def convolve(images, weights):
    images, weights = images.detach().requires_grad_(), weights.detach().requires_grad_()
    output = torch.nn.functional.conv2d(images, weights, padding=1)
    output.backward(output.detach())
    return [tensor.cpu() for tensor in (output.detach(), images.grad, weights.grad)]


@pytest.mark.parametrize("limit", [None, 160])
@same_on_both
def test_cudnn_benchmark_finds_a_convolution_that_fits(limit):
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if limit:
        limit_to(limit)
    images, weights = torch.randn(4, 128, 16, 16), torch.randn(128, 128, 3, 3)
    bystander = block(64, 7)
    block(64)

    results = convolve(images.cuda(), weights.cuda())

    assert statistic("reserved_bytes.all.freed") > 0, "a search ends by emptying the cache"
    for result, expected in zip(results, convolve(images, weights), strict=True):
        assert (result - expected).norm() < 0.01 * expected.norm()
    assert value_of(bystander) == 7
    if limit:
        assert torch.cuda.max_memory_reserved() <= limit * MIB
    return statistic("allocation.all.current")
