// The adapters that a host compiler can build, on the simulated driver.

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdint>
#include <cupool/cub.hpp>
#include <cupool/cupool.hpp>
#include <list>
#include <optional>
#include <simulator/machine.hpp>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace cupool {
namespace {

using Catch::Matchers::ContainsSubstring;

struct simulated {
  explicit simulated(const simulator::machine_description& description = {}) : machine{description} {}
  simulated(const simulated&) = delete;
  simulated& operator=(const simulated&) = delete;
  ~simulated() {
    for (const std::string& violation : machine.take_violations()) FAIL_CHECK(violation);
  }

  /// Queues a write that stays pending until the host waits for it.
  void write_late(cudaStream_t on, unique_buffer<int>& buffer) {
    machine.keep_busy(on, 1000);
    machine.write(on, buffer.data(), buffer.size_bytes(), 1);
  }

  simulator::machine machine;
  cudaStream_t stream = machine.create_stream();
  cudaStream_t other = machine.create_stream();
  device_memory_resource device{device_memory_pool{}};
  pinned_memory_resource pinned{pinned_memory_pool{}};
};

template <class Resource>
std::size_t live_bytes(const Resource& resource) {
  return resource.pool().statistics().live_bytes;
}

struct alignas(4096) page {
  char first;
};

bool starts_a_page(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignof(page) == 0;
}

static_assert(std::is_convertible_v<unique_buffer<int>&, cuda::std::span<int>>);
static_assert(std::is_convertible_v<const unique_buffer<int>&, cuda::std::span<const int>>);
static_assert(!std::is_convertible_v<const unique_buffer<int>&, cuda::std::span<int>>);
static_assert(!std::is_convertible_v<unique_buffer<int>, cuda::std::span<int>>);
static_assert(!std::is_copy_constructible_v<unique_buffer<int>>);
static_assert(std::is_nothrow_move_constructible_v<unique_buffer<int>>);

TEMPLATE_TEST_CASE("a buffer owns its elements until it is destroyed", "", device_memory_resource,
                   pinned_memory_resource, managed_memory_resource) {
  const simulated f;
  const TestType resource;
  {
    unique_buffer<int> buffer{f.stream, resource, 256};
    const cuda::std::span<int> span = buffer;
    CHECK(span.data() == buffer.data());
    CHECK(span.size() == 256);
    CHECK(live_bytes(resource) == 1024);
  }
  CHECK(live_bytes(resource) == 0);
}

TEST_CASE_METHOD(simulated, "an empty buffer holds no memory, and every member works on it") {
  for (bool with_pool : {false, true}) {
    auto buffer = with_pool ? unique_buffer<int>{stream, device, 0} : unique_buffer<int>{};
    buffer.set_stream(other);
    buffer.record_stream(stream);
    CHECK(buffer.data() == nullptr);
    CHECK(buffer.span().empty());
    CHECK(buffer.stream().get() == other);
  }
  CHECK(device.pool().statistics().allocations == 0);
}

TEST_CASE_METHOD(simulated,
                 "moving a buffer hands over its memory, pool and stream, and frees the target's") {
  unique_buffer<int> source{stream, device, 256};
  const int* const data = source.data();
  unique_buffer<int> moved{std::move(source)};
  unique_buffer<int> target{other, pinned, 256};
  target = std::move(moved);
  CHECK(source.empty());  // NOLINT(bugprone-use-after-move)
  CHECK(live_bytes(pinned) == 0);

  unique_buffer<int>& same = target;
  target = std::move(same);
  CHECK(target.data() == data);
  CHECK(target.stream().get() == stream);
  target.reset();
  CHECK(live_bytes(device) == 0);
}

TEST_CASE_METHOD(simulated, "a buffer is freed in the order of its stream") {
  unique_buffer<int> buffer{stream, pinned, 256};
  write_late(stream, buffer);
  buffer.reset();
  CHECK(machine.is_busy(stream));

  void* const next = pinned.allocate_sync(1024);
  machine.expect_unused(nullptr, next, 1024);
  pinned.deallocate_sync(next, 1024);
}

TEST_CASE_METHOD(simulated, "a buffer's memory is not reused under a recorded stream's work") {
  unique_buffer<int> buffer{stream, device, 256};
  machine.wait(other, stream);
  write_late(other, buffer);
  buffer.record_stream(other);
  buffer.reset();
  buffer = {stream, device, 256};
  machine.expect_unused(stream, buffer.data(), 1024);
}

TEST_CASE_METHOD(simulated,
                 "a buffer's memory is not reused under a recorded use, whose stream may be gone") {
  unique_buffer<int> buffer{stream, device, 256};
  machine.wait(other, stream);
  write_late(other, buffer);
  buffer.record_use(other);
  machine.destroy_stream(other);
  buffer.reset();
  buffer = {stream, device, 256};
  machine.expect_unused(stream, buffer.data(), 1024);
}

TEST_CASE_METHOD(simulated, "a buffer outlives its stream once it is bound to another") {
  unique_buffer<int> buffer{stream, device, 256};
  write_late(stream, buffer);
  SECTION("before the stream is destroyed, without a wait") {
    buffer.set_stream(other);
    CHECK(machine.is_busy(stream));
    machine.destroy_stream(stream);
  }
  SECTION("afterwards") {
    machine.synchronize(stream);
    machine.destroy_stream(stream);
    buffer.set_stream_unordered(other);
  }
  machine.write(other, buffer.data(), 1024, 2);
  buffer.reset();
  CHECK(live_bytes(device) == 0);
}

TEST_CASE("set_stream orders streams of two devices, from a thread with no context") {
  simulator::machine_description two;
  two.gpus.resize(2);
  simulated f{two};
  f.machine.set_device(1);
  cudaStream_t far = f.machine.create_stream();
  unique_buffer<int> buffer{far, f.pinned, 256};
  f.write_late(far, buffer);

  f.machine.set_device(-1);
  buffer.set_stream(f.stream);
  CHECK(f.machine.device() == -1);
  f.machine.write(f.stream, buffer.data(), 1024, 2);
}

TEST_CASE_METHOD(simulated, "a failed set_stream leaves the buffer on its stream and leaks no event") {
  unique_buffer<int> buffer{stream, device, 256};
  const std::size_t events = machine.count().events;
  const std::string call = GENERATE("cuEventCreate", "cuEventRecord", "cuStreamWaitEvent");
  machine.fail(call, CUDA_ERROR_UNKNOWN);
  CHECK_THROWS_WITH(buffer.set_stream(other), ContainsSubstring(call));
  CHECK(buffer.stream().get() == stream);
  CHECK(machine.count().events == events);
}

TEST_CASE_METHOD(simulated, "set_stream refuses to break a capture") {
  unique_buffer<int> buffer{stream, device, 256};
  machine.begin_capture(other);
  CHECK_THROWS_AS(buffer.set_stream(other), std::invalid_argument);
  CUgraph graph = machine.end_capture(other);
  REQUIRE(graph != nullptr);
  machine.destroy_graph(graph);
}

TEST_CASE_METHOD(simulated, "an mdspan of a buffer is row-major and never reaches past its end") {
  unique_buffer<int> buffer{stream, pinned, 24};
  CHECK(&buffer.mdspan(2, 3U, 4L)(1, 2, 3) == buffer.data() + 23);
  CHECK(std::as_const(buffer).mdspan(5, 0).empty());
  CHECK_THROWS_WITH(buffer.mdspan(5, 5), "cupool: cannot view 24 elements as 5 x 5");
  CHECK_THROWS_AS(buffer.mdspan(-1, 0), std::invalid_argument);
  CHECK_THROWS_AS(buffer.mdspan(std::size_t{1} << 32, std::size_t{1} << 32), std::invalid_argument);
}

TEST_CASE_METHOD(simulated, "a count whose size overflows is refused before anything is allocated") {
  constexpr std::size_t count = SIZE_MAX / sizeof(int) + 2;
  const auto names_it = ContainsSubstring(std::to_string(count));
  CHECK_THROWS_WITH((unique_buffer<int>{stream, pinned, count}), names_it);
  CHECK_THROWS_WITH(host_allocator<int>{pinned}.allocate(count), names_it);
  CHECK_THROWS_AS((unique_buffer<int>{stream, pinned, count - 2}), out_of_memory);
  CHECK(pinned.pool().statistics().allocations == 0);
}

TEST_CASE_METHOD(simulated, "every adapter honours the alignment of its elements") {
  const unique_buffer<char> stream_offset{stream, pinned, 1};
  const std::vector<char, host_allocator<char>> host_offset(1, pinned);
  pmr_resource upstream{pinned};
  CHECK(starts_a_page(unique_buffer<page>{stream, pinned, 1}.data()));
  CHECK(starts_a_page(std::vector<page, host_allocator<page>>(1, pinned).data()));
  CHECK(starts_a_page(std::pmr::vector<page>(1, &upstream).data()));
}

TEMPLATE_TEST_CASE("standard containers allocate from the default pool", "", pinned_memory_resource,
                   managed_memory_resource) {
  const simulated f;
  {
    std::vector<int, host_allocator<int, TestType>> vector(256, 7);
    CHECK(live_bytes(TestType{}) == 1024);
    const std::list<int, host_allocator<int, TestType>> list(vector.begin(), vector.end());
    CHECK(TestType{}.pool().statistics().allocations == 257);
    CHECK(list.back() == 7);
  }
  CHECK(live_bytes(TestType{}) == 0);
}

TEST_CASE_METHOD(simulated, "storage returns to its own pool after assignments and swaps between pools") {
  using vector = std::vector<int, host_allocator<int>>;
  const pinned_memory_resource second{pinned_memory_pool{}};
  {
    vector a(256, 1, pinned);
    vector b(512, 2, second);
    CHECK(a.get_allocator() != b.get_allocator());
    SECTION("copy") { a = b; }
    SECTION("move") { a = std::move(b); }
    SECTION("swap") { a.swap(b); }
    CHECK(a == vector(512, 2));
    CHECK(a.get_allocator() == host_allocator<char>{second});
  }
  CHECK(live_bytes(pinned) == 0);
  CHECK(live_bytes(second) == 0);
}

TEST_CASE_METHOD(simulated, "a standard container never gets memory that the GPU still uses") {
  pmr_resource upstream{pinned};
  unique_buffer<int> buffer{stream, pinned, 256};
  write_late(stream, buffer);
  buffer.reset();
  machine.expect_unused(nullptr, std::vector<int, host_allocator<int>>(256, pinned).data(), 1024);
  machine.expect_unused(nullptr, std::pmr::vector<int>(256, &upstream).data(), 1024);
}

static_assert(detail::is_resource_with<scoped_resource<pinned_memory_resource>, cuda::mr::host_accessible,
                                       cuda::mr::device_accessible>);
static_assert(!cuda::has_property<scoped_resource<>, cuda::mr::host_accessible>);

TEMPLATE_TEST_CASE("a scope can be made over a pool, a resource or a scope, and its copies are one scope", "",
                   device_memory_resource, pinned_memory_resource, managed_memory_resource) {
  const simulated f;
  const TestType resource;
  const scoped_resource over_pool{resource.pool(), "pool"};
  const scoped_resource tenant{resource, "tenant", 2048};
  const scoped_resource query{tenant, "query"};
  static_assert(std::is_same_v<decltype(over_pool), const scoped_resource<TestType>> &&
                std::is_same_v<decltype(query), const scoped_resource<TestType>>);
  TestType copy;
  copy = query;
  CHECK((copy == query && query != tenant && over_pool != resource && query.pool() == resource.pool()));
  void* const block = copy.try_allocate(f.stream, 2048);
  CHECK((query.live_bytes() == 2048 && tenant.live_bytes() == 2048 && over_pool.live_bytes() == 0));
  CHECK(query.try_allocate(f.stream, 1) == nullptr);
  resource.deallocate(f.stream, block, 2048);
}

TEST_CASE_METHOD(simulated, "buffers and containers count in their scope, and outlive its handles") {
  const scoped_resource tenant{pinned, "tenant", 4096};
  const auto query = [&] { return scoped_resource{tenant, "query"}; };
  {
    unique_buffer<int> first{stream, query(), 128};
    unique_buffer<int> buffer{std::move(first)};
    buffer.resize(256);
    std::vector<int, host_allocator<int>> vector(256, query());
    pmr_resource upstream{query()};
    const std::pmr::vector<int> other(256, &upstream);
    CHECK(tenant.live_bytes() == 3072);
    CHECK_THROWS_AS(buffer.resize(1024), out_of_memory);
    CHECK_THROWS_AS(vector.resize(1024), out_of_memory);
    CHECK((buffer.size() == 256 && tenant.live_bytes() == 3072));
  }
  CHECK(tenant.live_bytes() == 0);
}

TEST_CASE_METHOD(simulated, "device_allocator gives raw pointers in the order of a stream, and never waits") {
  const scoped_resource query{device, "query"};
  const device_allocator<char> own{query, stream};
  using traits = std::allocator_traits<device_allocator<char>>::rebind_traits<page>;
  static_assert(std::is_same_v<traits::pointer, page*>);
  traits::allocator_type pages{own};
  CHECK((pages == own && pages != device_allocator<int>{stream, device}));
  machine.keep_busy(stream, 1000);
  machine.keep_busy(other, 1000);

  page* const first = traits::allocate(pages, 3);
  page* const second = pages.allocate(3, other);
  CHECK((starts_a_page(first) && starts_a_page(second) && query.live_bytes() == 6 * sizeof(page)));
  machine.write(stream, first, sizeof(page), 1);
  machine.write(other, second, sizeof(page), 1);
  traits::deallocate(pages, first, 3);
  pages.deallocate(second, 3, other);
  for (cudaStream_t on : {stream, stream, other, other}) {
    page* const next = pages.allocate(3, on);
    machine.expect_unused(on, next, sizeof(page));
    pages.deallocate(next, 3, on);
  }
  CHECK((machine.is_busy(stream) && machine.is_busy(other) && query.live_bytes() == 0));
  CHECK_THROWS_AS(pages.allocate(SIZE_MAX / 2), std::invalid_argument);
}

TEST_CASE_METHOD(simulated, "pmr resources are equal when they share a pool, and never give null") {
  pmr_resource first{pinned};
  pmr_resource second{pinned};
  CHECK(first == second);
  CHECK(first != pmr_resource{});
  CHECK(first != pmr_resource{managed_memory_resource{}});
  CHECK(first != *std::pmr::new_delete_resource());

  void* const block = first.allocate(0);
  CHECK(live_bytes(pinned) > 0);
  second.deallocate(block, 0);
  CHECK(live_bytes(pinned) == 0);
}

TEST_CASE_METHOD(simulated,
                 "containers outlive their pool and every other resource, and then the pool ends") {
  const std::size_t pools = machine.count().pools;
  {
    std::optional<pinned_memory_pool> pool{std::in_place};
    unique_buffer<int> buffer{stream, pinned_memory_resource{*pool}, 256};
    std::vector<int, host_allocator<int>> vector(1, 7, pinned_memory_resource{*pool});
    pmr_resource upstream{pinned_memory_resource{*pool}};
    pool.reset();

    machine.write(stream, buffer.data(), 1024, 1);
    vector.resize(10'000, 7);
    const std::pmr::vector<int> copy(vector.begin(), vector.end(), &upstream);
    CHECK(copy.front() + copy.back() == 14);
  }
  machine.end_pools();
  CHECK(machine.count().pools == pools);
}

TEST_CASE_METHOD(simulated, "with_temp_storage gives real storage to a call that asks for none") {
  std::vector<void*> given;
  with_temp_storage(stream, device, [&](void* temp, std::size_t& bytes) {
    given.push_back(temp);
    bytes = 0;
    return cudaSuccess;
  });
  REQUIRE(given.size() == 2);
  CHECK(given[0] == nullptr);
  CHECK(given[1] != nullptr);
}

TEST_CASE_METHOD(simulated, "with_temp_storage throws the error of either phase, and frees its storage") {
  const int failing = GENERATE(1, 2);
  int calls = 0;
  const auto call = [&](void*, std::size_t& bytes) {
    bytes = 1024;
    return ++calls == failing ? cudaErrorInvalidValue : cudaSuccess;
  };
  CHECK_THROWS_WITH(with_temp_storage(stream, device, call), ContainsSubstring("cudaErrorInvalidValue"));
  CHECK(calls == failing);
  CHECK(live_bytes(device) == 0);
}

}  // namespace
}  // namespace cupool
