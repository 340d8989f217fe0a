// What growing buffers copy, and what they and graph groups leave behind when the driver fails.
#include <core/simulated.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("doubling a buffer to 4 GiB on pages copies next to nothing, and reserves about 4 GiB") {
  checked_machine machine;
  const subject pool{on_pages};
  CUstream stream = machine.create_stream();
  unique_buffer<char> first{stream, pool.resource(), 0}, second{stream, pool.resource(), 0};
  const bool two = GENERATE(false, true);
  for (std::size_t bytes = KiB; bytes <= 4096 * MiB; bytes *= 2) {
    first.resize(bytes);
    if (two) second.resize(bytes + 512);
  }
  CHECK(pool.statistics().peak_reserved_bytes <= (two ? 2 : 1) * 4180 * MiB);
  CHECK(machine.count().copied_bytes <= (two ? 128 : 4) * MiB);
}

TEST_CASE("a buffer whose growth fails at any call keeps its elements, and can grow later") {
  checked_machine machine;
  const subject pool{{kind::device, true, GENERATE(backing::driver_pool, backing::pages)}};
  CUstream stream = machine.create_stream();
  const unique_buffer<char> below{stream, pool.resource(), 3 * MiB};
  unique_buffer<char> buffer{stream, pool.resource(), 40 * MiB};
  const unique_buffer<char> above{stream, pool.resource(), 3 * MiB};
  machine.keep_busy(stream, 100);
  machine.write(stream, buffer.data(), 40 * MiB, 1);
  const char* const call = GENERATE("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyAsync");
  machine.fail(call, CUDA_ERROR_UNKNOWN, 1, GENERATE(0, 1, 2));
  try {
    buffer.resize(80 * MiB);
  } catch (const cuda_error&) {
    CHECK(buffer.capacity() == 40 * MiB);
  }
  machine.fail(call, CUDA_ERROR_UNKNOWN, 0);
  machine.expect(stream, buffer.data(), 40 * MiB, 1);
  buffer.resize(80 * MiB);
  machine.expect(stream, buffer.data(), 40 * MiB, 1);
  pool.access().validate();
  CHECK(pool.statistics().live_bytes == 86 * MiB);
}

TEST_CASE("a block that the driver will not remap for a group stays its graph's own") {
  checked_machine machine;
  const recorded_invalid_frees complaints;
  const subject pool{{kind::device, true}};
  CUstream stream = machine.create_stream();
  machine.begin_capture(stream);
  graph_group{pool.pool()}.join(stream);
  void* const block = pool.allocate(stream, 8 * MiB);
  machine.write(stream, block, 8 * MiB, 1);
  bool launchable = true;
  SECTION("once") {
    machine.fail(GENERATE("cuMemCreate", "cuMemUnmap", "cuMemMap", "cuMemSetAccess"), CUDA_ERROR_UNKNOWN);
  }
  SECTION("halfway") { machine.fail("cuMemMap", CUDA_ERROR_OUT_OF_MEMORY, 2, 2); }
  SECTION("and if it will not map the old page either, the handler hears") {
    machine.fail("cuMemMap", CUDA_ERROR_UNKNOWN, 3);
    launchable = false;
  }
  pool.free(stream, block);
  CUgraph graph = machine.end_capture(stream);
  CHECK(recorded_invalid_frees::pointers.empty() == launchable);
  if (launchable) machine.launch(graph, stream);
  machine.destroy_graph(graph);
  machine.synchronize(stream);
  CHECK(pool.drains());
}

TEST_CASE("the pages of a group's ended pool stay until the work on its surviving blocks has ended") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream stream = machine.create_stream();
  machine.begin_capture(stream);
  graph_group{pool.pool()}.join(stream);
  void* const block = pool.allocate(stream, 64 * MiB);
  machine.destroy_graph(machine.end_capture(stream));
  CHECK(pool.statistics().live_bytes == 64 * MiB);
  machine.keep_busy(stream, 100);
  machine.write(stream, block, 64 * MiB, 1);
  pool.free(stream, block);
  CHECK(machine.count().page_bytes == 64 * MiB);
}

TEST_CASE("a size that the device could never hold does not move a buffer") {
  checked_machine machine;
  const subject pool{on_pages};
  unique_buffer<char> buffer{machine.create_stream(), pool.resource(), 256 * MiB};
  const char* const before = buffer.data();
  CHECK_THROWS_AS(buffer.resize(std::size_t{4} << 40), out_of_memory);
  CHECK((buffer.data() == before && machine.count().ranges == 1));
}

TEST_CASE("a capture outside a group does not get the page of a group's block, whenever that becomes free") {
  checked_machine machine;
  const subject pool{{kind::device, true}, capped_at(12 * MiB)};
  CUstream stream = machine.create_stream(), capturing = machine.create_stream();
  machine.begin_capture(capturing);
  graph_group{pool.pool()}.join(capturing);
  void* const survivor = pool.allocate(capturing, 8 * MiB);
  machine.destroy_graph(machine.end_capture(capturing));
  CHECK(pool.statistics().live_bytes == 8 * MiB);
  machine.keep_busy(stream, 10);
  pool.free(stream, pool.allocate(stream, KiB));
  pool.free(stream, survivor);
  machine.advance(1000);
  machine.fail("cuEventQuery", CUDA_ERROR_NOT_READY, GENERATE(range(0, 24)));
  machine.begin_capture(capturing);
  pool.free(capturing, pool.allocate(capturing, 8 * MiB));
  machine.destroy_graph(machine.end_capture(capturing));
  CHECK(pool.drains());
}
