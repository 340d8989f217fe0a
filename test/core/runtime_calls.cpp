// What the real runtime makes of cupool's memory, and cupool of the runtime's.
#include <core/steps.hpp>
#include <cupool/runtime.hpp>
#include <src/driver/free_wait.hpp>
#include <src/driver/page_sharing.hpp>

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

TEST_CASE("the drop-in functions' memory does what the runtime's does") {
  checked_rig gpu;
  const std::size_t bytes = GENERATE(std::size_t{1000}, 3 * MiB + 1);
  // The second of each would lie inside the first one's allocation, if they shared one.
  std::array<void*, 2> device{}, host{}, managed{};
  for (const int i : {0, 1}) {
    REQUIRE(cupool::malloc(&device[i], bytes) == cudaSuccess);
    REQUIRE(malloc_host(&host[i], bytes) == cudaSuccess);
    REQUIRE(malloc_managed(&managed[i], bytes) == cudaSuccess);
  }
  cudaIpcMemHandle_t handle{};
  CHECK(accepted(cudaIpcGetMemHandle(&handle, device[1])));
  const auto address = reinterpret_cast<std::uintptr_t>(device[1]);
  CHECK(detail::allocation_around(address).base == address);
  void* on_device = nullptr;
  unsigned flags = 0;
  CHECK(accepted(cudaHostGetDevicePointer(&on_device, host[1], 0)));
  CHECK(accepted(cudaHostGetFlags(&flags, host[1])));
  CHECK(accepted(advise(managed[1], bytes)));
  CHECK(accepted(cudaStreamAttachMemAsync(gpu.stream(), managed[1], bytes)));
  for (const int i : {0, 1})
    CHECK((accepted(cupool::free(device[i])) && accepted(free_host(host[i])) &&
           accepted(cupool::free(managed[i]))));
}

TEST_CASE("cudaGetLastError shows a drop-in function's failure") {
  checked_rig gpu;
  char* block = nullptr;
  CHECK(cupool::malloc(&block, std::size_t{1} << 46) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  REQUIRE(cupool::malloc(&block, MiB) == cudaSuccess);
  CHECK(cupool::free(block + 1) == cudaErrorInvalidValue);
  CHECK(cudaGetLastError() == cudaErrorInvalidValue);
  CHECK((cupool::free(block) == cudaSuccess && cudaGetLastError() == cudaSuccess));
}

TEST_CASE("what malloc_async gives in a capture is freed once for each launch, and outlasts its graph") {
  checked_rig gpu;
  CUstream stream = gpu.stream();
  void* block = nullptr;
  gpu.begin_capture(stream);
  REQUIRE(malloc_async(&block, MiB, stream) == cudaSuccess);
  gpu.write(stream, block, MiB, 3);
  const rig::graph graph = finish(gpu, stream);
  for (int launch = 0; launch < 3; ++launch) {
    gpu.launch(graph, stream);
    CHECK(free_async(block, stream) == cudaSuccess);
  }
  gpu.launch(graph, stream);
  gpu.destroy(graph);
  check_new_owner(gpu, subject{detail::sliced_resource{device_memory_resource{}}}, stream, MiB);
  gpu.expect(stream, block, MiB, 3);
  CHECK(free_async(block, stream) == cudaSuccess);
}

TEST_CASE("the driver's smallest free waits for a green context's work") {
  checked_rig gpu;
  detail::load_driver();
  CUcontext primary = detail::current_context().handle,
            green = gpu.enter_new_context(rig::context_kind::green);
  CUstream stream = gpu.stream();
  gpu.adopt_thread();
  detail::wait_as_a_free_does(primary);
  gpu.busy(stream);
  detail::wait_as_a_free_does(primary);
  CHECK(!gpu.is_busy(stream));
  gpu.destroy(stream);
  gpu.destroy(green);
}
