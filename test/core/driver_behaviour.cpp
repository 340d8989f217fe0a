// What cupool relies on the driver to do. These run on the GPU and in simulation, so that the two stay alike.
#include <core/fixture.hpp>
#include <src/base/surroundings.hpp>
#include <thread>

using namespace cupool;
using namespace cupool::test;
using detail::driver;

namespace {

struct driver_rig : checked_rig {
  driver_rig() { detail::load_driver(); }
};

unsigned long long id_of(CUstream stream) { return detail::identify_eager(stream).id; }

CUevent event_after(CUstream stream) {
  CUevent event = nullptr;
  driver().event_create.or_throw(&event, CU_EVENT_DISABLE_TIMING);
  driver().event_record.or_throw(event, stream);
  return event;
}

}  // namespace

TEST_CASE("driver: a new stream can get a destroyed one's handle, but not its id") {
  driver_rig gpu;
  int recycled = 0;
  for (int i = 0; i < 20; ++i) {
    CUstream old = gpu.stream();
    const unsigned long long old_id = id_of(old);
    gpu.destroy(old);
    CUstream next = gpu.stream();
    recycled += next == old ? 1 : 0;
    CHECK(id_of(next) != old_id);
    gpu.destroy(next);
  }
  CHECK(recycled > 0);
}

TEST_CASE("driver: default streams have an id for each thread, and none without a context") {
  driver_rig gpu;
  CUstream created = gpu.stream();
  unsigned long long created_id = 0, legacy_id = 0, per_thread_id = 0;
  CUresult without_context = CUDA_SUCCESS;
  std::thread{[&] {
    driver().stream_id(created, &created_id);
    without_context = driver().stream_id(CU_STREAM_LEGACY, &legacy_id);
    gpu.adopt_thread();
    legacy_id = id_of(CU_STREAM_LEGACY);
    per_thread_id = id_of(CU_STREAM_PER_THREAD);
  }}.join();
  CHECK(created_id == id_of(created));
  CHECK(without_context == CUDA_ERROR_INVALID_CONTEXT);
  CHECK(legacy_id == id_of(CU_STREAM_LEGACY));
  CHECK(per_thread_id != id_of(CU_STREAM_PER_THREAD));
}

TEST_CASE("driver: an event and a context synchronise both cover a destroyed stream") {
  driver_rig gpu;
  if (detail::under_compute_sanitizer()) SKIP("under compute-sanitizer, destroying a stream waits for it");
  CUstream stream = gpu.stream();
  gpu.busy(stream, 500);
  CUevent event = event_after(stream);
  gpu.destroy(stream);
  CHECK(driver().event_query(event) == CUDA_ERROR_NOT_READY);
  driver().context_synchronize.or_throw();
  CHECK(driver().event_query(event) == CUDA_SUCCESS);
  driver().event_destroy(event);
}

TEST_CASE("driver: which calls invalidate a global-mode capture") {
  driver_rig gpu;
  CUstream stream = gpu.stream();
  CUevent event = event_after(stream);
  const auto survives = [&](auto call) {
    gpu.begin_capture(stream);
    call();
    const rig::graph captured = gpu.end_capture(stream);
    if (captured.handle != nullptr) gpu.destroy(captured);
    return captured.handle != nullptr;
  };
  unsigned long long id = 0;
  CHECK(survives([&] { detail::identify(stream); }));
  CHECK(!survives([&] { driver().stream_id(stream, &id); }));
  CHECK(!survives([&] { driver().event_query(event); }));
  CHECK(survives([&] {
    const detail::relaxed_capture relaxed;
    driver().event_query(event);
  }));
  CHECK(!survives([&] {
    const detail::relaxed_capture relaxed;
    driver().context_synchronize();
  }));
  driver().event_destroy(event);
}

TEST_CASE("driver: the legacy stream cannot be touched while a blocking stream captures") {
  driver_rig gpu;
  CUstream stream = gpu.stream(true);
  gpu.begin_capture(stream);
  CHECK(detail::identify(CU_STREAM_LEGACY).state == detail::stream_identity::kind::untouchable);
  const rig::graph captured = gpu.end_capture(stream);
  REQUIRE(captured.handle != nullptr);
  gpu.destroy(captured);

  gpu.begin_capture(stream);
  CHECK_THROWS_AS(detail::regular_context_of(CU_STREAM_LEGACY), cuda_error);
  CHECK(gpu.end_capture(stream).handle == nullptr);
}

TEST_CASE("driver: a trim releases a free after a synchronise, but not after an event query") {
  driver_rig gpu;
  const device_memory_pool pool;
  CUstream stream = gpu.stream();
  CUdeviceptr block = 0;
  driver().pool_allocate.or_throw(&block, MiB, pool.get(), stream);
  driver().pool_free.or_throw(block, stream);
  CUevent event = event_after(stream);
  while (driver().event_query(event) == CUDA_ERROR_NOT_READY) driver().pause();
  driver().pool_trim.or_throw(pool.get(), 0);
  CHECK(pool.attribute(attributes::reserved_mem_current) == 32 * MiB);
  driver().event_synchronize.or_throw(event);
  driver().pool_trim.or_throw(pool.get(), 0);
  CHECK(pool.attribute(attributes::reserved_mem_current) == 0);
  driver().event_destroy(event);
}

TEST_CASE("driver: a pool reserves 32 MiB at a time and rounds its limit up to that") {
  driver_rig gpu;
  const device_memory_pool pool{capped_at(40 * MiB)};
  CUstream stream = gpu.stream();
  CUdeviceptr small = 0, large = 0, excess = 0;
  driver().pool_allocate.or_throw(&small, 100, pool.get(), stream);
  CHECK(pool.attribute(attributes::reserved_mem_current) == 32 * MiB);
  driver().pool_allocate.or_throw(&large, 60 * MiB, pool.get(), stream);
  CHECK(driver().pool_allocate(&excess, 8 * MiB, pool.get(), stream) == CUDA_ERROR_OUT_OF_MEMORY);
  driver().pool_free.or_throw(small, stream);
  driver().pool_free.or_throw(large, stream);
}
