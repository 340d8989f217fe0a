// What the real runtime makes of cupool's memory, and cupool of the runtime's.
#include <core/steps.hpp>
#include <cupool/runtime.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

bool accepted(cudaError_t status) {
  cudaGetLastError();
  return status == cudaSuccess;
}

bool is_allocated(const void* pointer) {
  cudaPointerAttributes attributes{};
  return accepted(cudaPointerGetAttributes(&attributes, pointer)) &&
         attributes.type != cudaMemoryTypeUnregistered;
}

cudaError_t advise(const void* pointer, std::size_t bytes) {
#if CUDART_VERSION >= 13000
  return cudaMemAdvise(pointer, bytes, cudaMemAdviseSetReadMostly,
                       cudaMemLocation{cudaMemLocationTypeDevice, 0});
#else
  return cudaMemAdvise(pointer, bytes, cudaMemAdviseSetReadMostly, 0);
#endif
}

}  // namespace

TEST_CASE("the calls that refuse a pool's memory accept plain allocations") {
  checked_rig gpu;
  const backing source = GENERATE(backing::plain, backing::driver_pool);
  const bool plain = source == backing::plain;
  const std::size_t bytes = GENERATE(4 * KiB, 3 * MiB);
  CUstream stream = gpu.stream();
  const auto second_block = [&](kind memory) {
    const subject pool{if_supported({memory, true, source})};
    const unique_buffer<char> first{stream, pool.resource(), bytes};
    unique_buffer<char> second{stream, pool.resource(), bytes};
    gpu.synchronize(stream);
    return second;
  };

  cudaIpcMemHandle_t handle{};
  CHECK(accepted(cudaIpcGetMemHandle(&handle, second_block(kind::device).data())) == plain);
  unique_buffer<char> host = second_block(kind::pinned);
  void* on_device = nullptr;
  unsigned flags = 0;
  CHECK(accepted(cudaHostGetDevicePointer(&on_device, host.data(), 0)) == plain);
  CHECK((!plain || on_device == host.data()));
  CHECK(accepted(cudaHostGetFlags(&flags, host.data())) == plain);
  CHECK(accepted(advise(second_block(kind::managed).data(), bytes)) == plain);
}

TEST_CASE("the drop-in functions pass on the runtime's own pointers and flags") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  void* block = nullptr;
  CHECK(cupool::free(nullptr) == cudaSuccess);
  SECTION("cudaMalloc") {
    REQUIRE(cudaMalloc(&block, 4 * MiB) == cudaSuccess);
    CHECK(cupool::free(block) == cudaSuccess);
  }
  SECTION("cudaMallocHost") {
    REQUIRE(cudaMallocHost(&block, 4 * MiB) == cudaSuccess);
    CHECK(free_host(block) == cudaSuccess);
  }
  SECTION("cudaMallocAsync") {
    REQUIRE(cudaMallocAsync(&block, 4 * MiB, stream) == cudaSuccess);
    CHECK(free_async(block, stream) == cudaSuccess);
    gpu.synchronize(stream);
  }
  SECTION("cudaMemAttachHost") {
    REQUIRE(malloc_managed(&block, 4 * MiB, cudaMemAttachHost) == cudaSuccess);
    CHECK(cudaStreamAttachMemAsync(stream, block) == cudaSuccess);
    CHECK(cupool::free(block) == cudaSuccess);
  }
  CHECK(!is_allocated(block));
}

TEST_CASE("a graph in a group copies and sets the pages that it has at its launch") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  unique_buffer<char> result{stream, pool.resource(), 6 * MiB};
  gpu.begin_capture(stream);
  graph_group{pool.pool()}.join(stream);
  {
    unique_buffer<char> scratch{stream, pool.resource(), 6 * MiB};
    REQUIRE(cudaMemsetAsync(scratch.data(), 5, 6 * MiB, stream) == cudaSuccess);
    gpu.copy(stream, result.data(), scratch.data(), 6 * MiB, 5);
  }
  const rig::graph graph = finish(gpu, stream);
  gpu.launch(graph, stream);
  gpu.expect(stream, result.data(), 6 * MiB, 5);
  gpu.destroy(graph);
}
