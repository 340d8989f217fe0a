// A failing driver, in simulation.
#include <core/simulated.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a driver failure is thrown with the call's name, and the pool goes on") {
  checked_machine machine;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = machine.create_stream();
  const std::string call = pool.has_driver_pool()         ? "cuMemAllocFromPoolAsync"
                           : pool.has_pages()             ? "cuMemCreate"
                           : which.memory == kind::device ? "cuMemAlloc_v2"
                                                          : "cuMemHostRegister_v2";
  machine.fail(call, CUDA_ERROR_UNKNOWN);
  CHECK_THROWS_SAYING(pool.allocate(stream, MiB), cuda_error, call.substr(0, call.find("_v2")) + " failed");
  pool.free(stream, pool.allocate(stream, MiB));
  CHECK(pool.drains());
}

TEST_CASE("a pool whose creation fails halfway leaves nothing behind") {
  checked_machine machine;
  const char* const call = GENERATE("cuMemPoolCreate", "cuMemPoolSetAttribute", "cuMemPoolSetAccess",
                                    "cuStreamCreate", "cuMemAllocFromPoolAsync", "cuStreamSynchronize");
  memory_pool_properties properties;
  properties.initial_pool_size = MiB;
  machine.fail(call, CUDA_ERROR_UNKNOWN);
  CHECK_THROWS_SAYING((pinned_memory_pool{numa_node{0}, properties}), cuda_error, call);
  CHECK(machine.count().pools + machine.count().streams == 0);
}

TEST_CASE("a free whose fence cannot be recorded is neither reused early nor lost") {
  checked_machine machine;
  FOR_EVERY_POOL();
  const char* const call = GENERATE("cuEventRecord", "cuEventCreate", "cuStreamGetId", "cuMemFreeAsync");
  const subject pool{which};
  CUstream a = machine.create_stream();
  CUstream b = machine.create_stream();
  void* const p = pool.allocate(cpu, 4 * MiB);
  machine.keep_busy(b, 100);
  machine.write(b, p, 4 * MiB, 1);
  machine.fail(call, CUDA_ERROR_UNKNOWN, 100);
  pool.free(b, p);
  machine.fail(call, CUDA_SUCCESS, 0);
  void* const q = pool.allocate(a, 4 * MiB);
  machine.expect_unused(a, q, 4 * MiB);
  pool.free(a, q);
  CHECK(pool.drains());
}

TEST_CASE("a block that cannot be tied to its graph is never reused") {
  simulator::machine machine;
  const subject pool{{kind::device, true}};
  CUstream stream = machine.create_stream();
  void* const p = pool.allocate(stream, 4 * MiB);
  machine.begin_capture(stream);
  machine.write(stream, p, 4 * MiB, 1);
  machine.fail("cuGraphRetainUserObject", CUDA_ERROR_NOT_SUPPORTED, 100);
  CHECK_THROWS_SAYING(pool.allocate(stream, MiB), cuda_error, "cuGraphRetainUserObject");
  pool.free(stream, p);
  CHECK(machine.end_capture(stream) != nullptr);
  CHECK(!pool.drains());
  CHECK(machine.take_violations().empty());
}

TEST_CASE("a full device takes back what an ended pool left behind") {
  simulator::machine_description description;
  description.gpus[0].memory = 64 * MiB;
  checked_machine machine{description};
  CUstream stream = machine.create_stream();
  subject{{kind::device, true}}.earn_allowance(stream);
  const subject pool{{kind::device, true}};
  CHECK(machine.count().pools == 2);
  pool.free(stream, pool.allocate(stream, 64 * MiB));
}
