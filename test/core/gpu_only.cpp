// What the simulated driver has no counterpart for: the runtime, textures, and races inside the driver.
#include <cuda_runtime_api.h>
#include <src/base/surroundings.hpp>

#include <atomic>
#include <core/steps.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("running out of memory leaves no last error") {
  checked_rig gpu;
  const variant which = GENERATE(variant{kind::device, true}, variant{kind::device, false}, on_pages);
  CUstream stream = gpu.stream();
  CHECK_THROWS_AS(subject{which}.allocate(stream, std::size_t{1} << 42), out_of_memory);
  CHECK(cudaPeekAtLastError() == cudaSuccess);

  const subject capped{which, capped_at(32 * MiB)};
  void* p = capped.allocate(stream, 32 * MiB);
  CHECK_THROWS_AS(capped.allocate(stream, MiB), out_of_memory);
  CHECK(cudaPeekAtLastError() == cudaSuccess);

  capped.pool().set_out_of_memory_handler([&](const out_of_memory&) { return capped.free(stream, p), true; });
  p = capped.allocate(stream, MiB);
  CHECK(cudaPeekAtLastError() == cudaSuccess);
  capped.free(stream, p);
}

TEST_CASE("copies and fills span pages, and the calls that share memory refuse them") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  constexpr std::size_t bytes = 33 * MiB;
  CUstream stream = gpu.stream();
  void* const from = pool.allocate(stream, bytes);
  void* const to = pool.allocate(stream, bytes);
  std::vector<char> host(bytes);
  CHECK(cudaMemsetAsync(from, 7, bytes, stream) == cudaSuccess);
  CHECK(cudaMemcpy2DAsync(to, MiB, from, MiB, MiB, bytes / MiB, cudaMemcpyDefault, stream) == cudaSuccess);
  CHECK(cudaMemcpyAsync(host.data(), to, bytes, cudaMemcpyDefault, stream) == cudaSuccess);
  gpu.synchronize(stream);
  CHECK((host == std::vector<char>(bytes, 7)));

  cudaIpcMemHandle_t handle{};
  cudaMemPoolPtrExportData exported{};
  CHECK(cudaIpcGetMemHandle(&handle, from) != cudaSuccess);
  CHECK(cudaMemPoolExportPointer(&exported, from) != cudaSuccess);
  cudaGetLastError();
  pool.free(stream, from);
  pool.free(stream, to);
}

TEST_CASE("a texture can be made over any block") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  std::vector<void*> blocks;
  for (std::size_t bytes = 100; bytes < 9000; bytes += 300) {
    cudaResourceDesc memory{};
    memory.resType = cudaResourceTypeLinear;
    memory.res.linear = {
        blocks.emplace_back(pool.allocate(cpu, bytes)), {32, 0, 0, 0, cudaChannelFormatKindFloat}, bytes};
    const cudaTextureDesc sampling{};
    cudaTextureObject_t texture = 0;
    REQUIRE(cudaCreateTextureObject(&texture, &memory, &sampling, nullptr) == cudaSuccess);
    cudaDestroyTextureObject(texture);
  }
  for (void* block : blocks) pool.free(cpu, block);
}

TEST_CASE("a recorded stream on which another thread keeps capturing is left alone") {
  checked_rig gpu;
  if (detail::under_compute_sanitizer())
    SKIP("captures are too slow under compute-sanitizer to be seen changing");
  const subject pool{{kind::device, true}};
  CUstream owner = gpu.stream();
  CUstream recorded = gpu.stream();
  std::atomic<int> captures{0};
  std::atomic<bool> done{false};
  std::thread freeing{[&] {
    while (captures < 100) std::this_thread::yield();
    for (int i = 0; i < 20'000; ++i) {
      void* const p = pool.allocate(owner, 256);
      pool.record_stream(p, recorded);
      pool.free(owner, p);
    }
    done = true;
  }};
  int broken = 0;
  for (; !done; ++captures) {
    gpu.begin_capture(recorded, false);
    gpu.busy(recorded, 0);
    const rig::graph captured = gpu.end_capture(recorded);
    captured.handle != nullptr ? gpu.destroy(captured) : void(++broken);
  }
  freeing.join();
  CHECK(broken == 0);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
}
