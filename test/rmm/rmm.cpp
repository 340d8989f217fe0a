// cupool inside RMM's published package. The cases tagged [runtime] reach the CUDA runtime through RMM.
#include <cupool/rmm.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <core/rig.hpp>
#include <cuda/buffer>
#include <cuda/devices>
#include <cupool/scoped_resource.hpp>
#include <cupool/unique_buffer.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <vector>

using namespace cupool;
using test::rig;

namespace {

constexpr std::size_t MiB = 1 << 20;

static_assert(cuda::mr::resource_with<rmm_resource<pinned_memory_resource>, cuda::mr::host_accessible>);
static_assert(!cuda::has_property<rmm_resource<>, cuda::mr::host_accessible>);

struct needs_machine {
  needs_machine() {
    if (!rig::available()) SKIP("no GPU");
  }
};

struct capped : needs_machine {
  rig gpu;
  cuda::stream_ref stream{gpu.stream()};
  device_memory_pool pool{memory_pool_properties{0, SIZE_MAX, cudaMemHandleTypeNone, 64 * MiB}};
  rmm_resource<> adapter{pool};
};

template <class Item>
bool spill_one(std::size_t /*bytes*/, void* held) {
  auto& items = *static_cast<std::vector<Item>*>(held);
  if (items.empty()) return false;
  items.pop_back();
  return true;
}

}  // namespace

TEST_CASE_METHOD(capped, "the adapter throws RMM's exceptions, with cupool's messages") {
  CHECK_THROWS_MATCHES(
      adapter.allocate(stream, 65 * MiB), rmm::out_of_memory,
      Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring("max_pool_size is 64")));
  CHECK_THROWS_AS(adapter.allocate_sync(65 * MiB), rmm::out_of_memory);
  CHECK_THROWS_AS(adapter.allocate(stream, 1, 3), rmm::logic_error);
  CHECK((adapter == rmm_resource{pool} && adapter != rmm_resource{device_memory_resource{}}));
}

TEST_CASE_METHOD(capped, "RMM's failure callback spills until a request fits") {
  using buffer = unique_buffer<char>;
  std::vector<buffer> held;
  rmm::mr::failure_callback_resource_adaptor<> spilling{adapter, spill_one<buffer>, &held};
  for (int i = 0; i < 4; ++i) held.emplace_back(stream, spilling, 16 * MiB);
  buffer large{stream, spilling, 32 * MiB};
  CHECK(held.size() == 2);
  gpu.write(stream.get(), large.data(), 32 * MiB, 1);
  CHECK_THROWS_AS((buffer{stream, spilling, 48 * MiB}), rmm::out_of_memory);
  CHECK(held.empty());
  CHECK(gpu.faults().empty());
}

TEST_CASE_METHOD(capped, "RMM's adaptors spill at a scope's limit") {
  const scoped_resource query{pool, "query", 8 * MiB};
  using buffer = unique_buffer<char>;
  std::vector<buffer> held;
  rmm::mr::failure_callback_resource_adaptor<> spilling{rmm_resource{query}, spill_one<buffer>, &held};
  for (int i = 0; i < 2; ++i) held.emplace_back(stream, spilling, 4 * MiB);
  const buffer another{stream, spilling, 4 * MiB};
  CHECK((held.size() == 1 && query.live_bytes() == 8 * MiB));
  CHECK_THROWS_MATCHES(
      (buffer{stream, spilling, 5 * MiB}), rmm::out_of_memory,
      Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring("scope \"query\"")));
}

TEST_CASE_METHOD(capped, "RMM's buffers count in a scope", "[runtime]") {
  scoped_resource query{pool, "query"};
  const rmm::device_buffer buffer{MiB, stream, query};
  CHECK(query.live_bytes() == MiB);
}

TEST_CASE_METHOD(capped, "the adapter's synchronous free follows the default stream") {
  void* const first = adapter.allocate_sync(MiB);
  gpu.busy(CU_STREAM_LEGACY);
  gpu.write(CU_STREAM_LEGACY, first, MiB, 0xee);
  adapter.deallocate_sync(first, MiB);
  void* const second = adapter.allocate_sync(MiB);
  gpu.write(stream.get(), second, MiB, 7);
  CHECK(gpu.faults().empty());
  gpu.expect(stream.get(), second, MiB, 7);
  adapter.deallocate(stream, second, MiB);
  CHECK(gpu.faults().empty());
}

TEST_CASE_METHOD(capped, "RMM's buffers spill on cupool as its current resource", "[runtime]") {
  std::vector<rmm::device_buffer> held;
  rmm::mr::set_current_device_resource(
      rmm::mr::failure_callback_resource_adaptor<>{adapter, spill_one<rmm::device_buffer>, &held});
  for (int i = 0; i < 3; ++i) held.emplace_back(16 * MiB, stream);
  {
    rmm::device_buffer growing{16 * MiB, stream};
    gpu.write(stream.get(), growing.data(), 16 * MiB, 5);
    growing.resize(32 * MiB, stream);
    gpu.expect(stream.get(), growing.data(), 16 * MiB, 5);
    CHECK(pool.owns(growing.data()));
  }
  CHECK(held.size() == 1);
  held.clear();
  rmm::mr::reset_current_device_resource();
  CHECK(pool.statistics().live_bytes == 0);
  CHECK(gpu.faults().empty());
}

TEST_CASE_METHOD(capped, "RMM's pool runs out of memory over cupool in RMM's way", "[runtime]") {
  rmm::mr::pool_memory_resource stacked{adapter, 16 * MiB};
  const rmm::device_buffer fits{32 * MiB, stream, stacked};
  CHECK(pool.owns(fits.data()));
  CHECK_THROWS_AS((rmm::device_buffer{48 * MiB, stream, stacked}), rmm::out_of_memory);
}

TEST_CASE_METHOD(capped, "a buffer grows on RMM's own resource", "[runtime]") {
  unique_buffer<char> buffer{stream, rmm::mr::get_current_device_resource_ref(), MiB};
  gpu.write(stream.get(), buffer.data(), MiB, 5);
  buffer.resize(2 * MiB);
  gpu.expect(stream.get(), buffer.data(), MiB, 5);
  CHECK(gpu.faults().empty());
}

TEST_CASE_METHOD(capped, "a pool takes the devices of RMM's CCCL, and serves its containers", "[runtime]") {
  const cuda::device_ref first = cuda::devices[0];
  device_memory_pool own{first};
  own.enable_access_from({first});
  CHECK((own.is_accessible_from(first) && default_device_pool(first).device() == 0));
  pinned_memory_pool{}.enable_access_from(cuda::devices);
  const auto buffer = cuda::make_buffer<int>(stream, own, 16, cuda::no_init);
  CHECK(own.owns(buffer.data()));
}
