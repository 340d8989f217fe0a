// The program's own contexts. A regular one's work ends with it, and a green one's does not.
#include <core/steps.hpp>
#include <src/base/surroundings.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

#define EVERY_CONTEXT() GENERATE(rig::context_kind::green, rig::context_kind::regular)

struct context_rig : checked_rig {
  context_rig() {
    if (detail::under_compute_sanitizer()) SKIP("under compute-sanitizer, destroying a context waits for it");
  }

  void end(CUcontext context, CUstream its_stream) {
    if (its_stream != CU_STREAM_LEGACY) destroy(its_stream);
    adopt_thread();
    destroy(context);
  }
};

}  // namespace

TEST_CASE("a block freed in a context that is then destroyed waits for that context's work") {
  context_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream next = gpu.stream();
  void* p = GENERATE(true, false) ? pool.allocate(cpu, size) : nullptr;
  CUcontext context = gpu.enter_new_context(rig::context_kind::green);
  CUstream stream = GENERATE(true, false) ? gpu.stream() : CU_STREAM_LEGACY;
  if (p == nullptr) p = pool.allocate(stream, size);
  write_late(gpu, stream, p);
  pool.free(stream, p);
  gpu.end(context, stream);
  check_new_owner(gpu, pool, next);
}

TEST_CASE("a trim waits for the unfenced frees of a destroyed context") {
  context_rig gpu;
  const subject pool = cached_device_pool();
  CUcontext context = gpu.enter_new_context(EVERY_CONTEXT());
  CUstream stream = gpu.stream();
  pool.earn_allowance(stream);
  void* const p = pool.allocate(stream, size);
  write_late(gpu, stream, p);
  pool.free(stream, p);
  gpu.end(context, stream);
  CHECK(pool.drains());
  check_new_owner(gpu, pool, gpu.stream());
}

TEST_CASE("a block that a destroyed context's default stream has used waits for that work") {
  context_rig gpu;
  const subject pool{{kind::device, GENERATE(true, false)}};
  CUstream stream = gpu.stream();
  void* const p = pool.allocate(stream, size);
  gpu.synchronize(stream);
  CUcontext context = gpu.enter_new_context(EVERY_CONTEXT());
  write_late(gpu, CU_STREAM_LEGACY, p);
  GENERATE(true, false) ? pool.record_stream(p, CU_STREAM_LEGACY) : pool.record_use(p, CU_STREAM_LEGACY);
  gpu.end(context, CU_STREAM_LEGACY);
  pool.free(stream, p);
  check_new_owner(gpu, pool, stream);
}

TEST_CASE(
    "a free on the default stream of a green context that is current but destroyed waits for its work") {
  context_rig gpu;
  const subject pool{{kind::device, GENERATE(true, false)}};
  void* const p = pool.allocate(cpu, size);
  CUcontext context = gpu.enter_new_context(rig::context_kind::green);
  write_late(gpu, CU_STREAM_LEGACY, p);
  gpu.destroy(context);
  pool.free(CU_STREAM_LEGACY, p);
  gpu.adopt_thread();
  gpu.synchronize(CU_STREAM_LEGACY);
  check_new_owner(gpu, pool, nullptr);
}

TEST_CASE("a buffer moves between the streams of a green context and of the primary one") {
  context_rig gpu;
  CUstream next = gpu.stream();
  const device_memory_resource resource{device_memory_pool{}};
  CUcontext context = gpu.enter_new_context(rig::context_kind::green);
  CUstream stream = GENERATE(true, false) ? gpu.stream() : CU_STREAM_LEGACY;
  unique_buffer<char> buffer{stream, resource, size};
  write_late(gpu, stream, buffer.data());
  buffer.set_stream(next);
  gpu.end(context, stream);
  gpu.expect(next, buffer.data(), size, 0xee);
}

TEST_CASE("driver: a green context's work outlives it, and a regular context's does not") {
  context_rig gpu;
  detail::load_driver();
  const detail::context_ref primary = detail::current_context();
  CUstream follower = gpu.stream();
  const rig::context_kind which = EVERY_CONTEXT();
  CUcontext context = gpu.enter_new_context(which);
  CUstream stream = gpu.stream();
  CHECK((detail::regular_context_of(stream).id == primary.id) == (which == rig::context_kind::green));
  gpu.busy(stream, 1000);
  gpu.wait(follower, stream);
  gpu.end(context, stream);
  CHECK(gpu.is_busy(follower) == (which == rig::context_kind::green));
}

TEST_CASE(
    "driver: a destroyed context is known by its handle, even after the host's memory has been reused") {
  context_rig gpu;
  detail::load_driver();
  const rig::context_kind which = EVERY_CONTEXT();
  std::vector<detail::context_ref> ended;
  for (int round = 0; round < 2; ++round) {
    CUcontext context = gpu.enter_new_context(which);
    for (const detail::context_ref& earlier : ended) CHECK(earlier.destroyed());
    CHECK(!ended.emplace_back(detail::current_context()).destroyed());
    gpu.end(context, CU_STREAM_LEGACY);
  }
  for (const std::uint32_t word : {0U, 1U, 2U, 0x5a5a5a5aU}) {
    std::vector<std::vector<std::uint32_t>> litter;
    for (std::size_t words = 4; words < 16 * KiB; words += 4 + words / 32)
      litter.insert(litter.end(), 4, std::vector(words, word));
    for (const detail::context_ref& earlier : ended) CHECK(earlier.destroyed());
  }
}

TEST_CASE("a trim waits for a free on an inherited handle in a context that the pool has never seen") {
  context_rig gpu;
  const subject pool = cached_device_pool();
  CUcontext context = gpu.enter_new_context(rig::context_kind::regular);
  gpu.adopt_thread();
  CUstream old = gpu.stream();
  pool.earn_allowance(old);
  void* const block = pool.allocate(old, 256);  // So small that its free needs no fence.
  gpu.synchronize(old);
  gpu.destroy(old);

  gpu.enter(context);
  std::vector<CUstream> tried{
      gpu.stream()};  // The simulator hands the handle on at once, and the driver often.
  while (tried.back() != old && tried.size() < 16) tried.push_back(gpu.stream());
  CUstream heir = tried.back();
  tried.pop_back();
  for (CUstream other : tried) gpu.destroy(other);
  gpu.busy(heir, 1000);
  gpu.write(heir, block, 256, 1);
  pool.free(heir, block);
  gpu.adopt_thread();
  CHECK(pool.drains());
  CHECK(!gpu.is_busy(heir));
  gpu.end(context, heir);
}

TEST_CASE("a trim waits for a free in a capture in a context that the pool has never seen") {
  context_rig gpu;
  const subject pool = cached_device_pool();
  void* const block = pool.allocate(nullptr, size);
  CUcontext context = gpu.enter_new_context(rig::context_kind::regular);
  CUstream stream = gpu.stream();
  gpu.write(stream, block, size, 1);
  gpu.busy(stream, 1000);
  gpu.begin_capture(stream);
  pool.free(stream, block);
  gpu.destroy(gpu.end_capture(stream));
  gpu.adopt_thread();
  CHECK(gpu.eventually([&] { return pool.drains(); }));
  CHECK(!gpu.is_busy(stream));
  gpu.end(context, stream);
}
