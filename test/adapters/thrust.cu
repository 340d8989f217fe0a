#include <thrust/scan.h>
#include <src/base/surroundings.hpp>

#include <catch2/catch_template_test_macros.hpp>
#include <cstdint>
#include <new>
#include <numeric>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include <cupool/thrust.hpp>

#include "gpu.cuh"

namespace cupool::test::adapters {
namespace {

constexpr std::size_t size = 1024;

using device = device_vector<int>;
using universal = universal_vector<int>;
using pinned = pinned_vector<int>;

static_assert(std::is_same_v<device::pointer, thrust::device_ptr<int>>);
static_assert(std::is_same_v<universal::pointer, thrust::universal_ptr<int>>);
static_assert(std::is_same_v<pinned::pointer, int*>);

template <class Vector>
int* raw(Vector& vector) {
  return thrust::raw_pointer_cast(vector.data());
}

/// Two allocators, each with its own pool and its own non-blocking stream.
template <class Vector>
struct vectors {
  using allocator_type = typename Vector::allocator_type;
  using resource_type = std::decay_t<decltype(std::declval<allocator_type>().resource())>;

  vectors() {
    // Loads Thrust's kernels, as `stream` does for ours.
    const Vector warm(size, 0);
    Vector copy = warm;
    copy = warm;
    copy.resize(size / 2);
    copy.resize(4 * size);
  }

  static std::size_t live_bytes(const allocator_type& of) {
    return of.resource().pool().statistics().live_bytes;
  }

  stream own;
  stream other;
  allocator_type allocator{fresh_resource<resource_type>(), own.get()};
  allocator_type other_allocator{fresh_resource<resource_type>(), other.get()};
};

#define VECTOR_TEST(name) TEMPLATE_TEST_CASE(name, "", device, universal, pinned)

VECTOR_TEST("a vector takes its storage from the pool and gives it back") {
  const vectors<TestType> f;
  {
    TestType vector(size, 7, f.allocator);
    CHECK(f.live_bytes(f.allocator) == size * sizeof(int));
    CHECK(vector[size - 1] == 7);
  }
  CHECK(f.live_bytes(f.allocator) == 0);
}

VECTOR_TEST("a vector and an algorithm's scratch space count in a scope, and meet its limit") {
  const vectors<TestType> f;
  const scoped_resource query{f.allocator.resource(), "query"};
  TestType vector(size, 1, typename TestType::allocator_type{query, f.own.get()});
  CHECK(query.live_bytes() == size * sizeof(int));
  const auto scan = [&] {
    thrust::inclusive_scan(exec_policy_nosync(f.own.get(), query), raw(vector), raw(vector) + size,
                           raw(vector));
  };
  scan();
  CHECK(read(raw(vector), size).back() == size);
  CHECK(query.peak_live_bytes() > query.live_bytes());
  query.set_limit(query.live_bytes());
  CHECK_THROWS_AS(scan(), std::bad_alloc);
  CHECK_THROWS_AS(vector.resize(2 * size), std::bad_alloc);
}

VECTOR_TEST("a new vector is not overwritten by the last owner of its storage") {
  const vectors<TestType> f;
  {
    TestType last(size, 0, f.allocator);
    f.own.fill_late(raw(last), size, 1);
  }
  TestType vector(size, 7, f.allocator);
  CHECK(count_of(7, raw(vector), size) == size);
}

VECTOR_TEST("reserved storage is ready for any stream") {
  const vectors<TestType> f;
  auto block = f.allocator.allocate(size);
  f.own.fill_late(thrust::raw_pointer_cast(block), size, 1);
  f.allocator.deallocate(block, size);

  block = f.allocator.allocate(size);
  fill<<<1, 256, 0, f.other.get()>>>(thrust::raw_pointer_cast(block), size, 7);
  CHECK(count_of(7, thrust::raw_pointer_cast(block), size) == size);
  f.allocator.deallocate(block, size);
}

VECTOR_TEST("a copy holds what was queued on the vector's stream") {
  const vectors<TestType> f;
  TestType source(size, 0, f.allocator);
  f.own.fill_late(raw(source), size, 7);
  TestType copy = source;
  CHECK(count_of(7, raw(copy), size) == size);
  CHECK(f.live_bytes(f.allocator) == 2 * size * sizeof(int));
}

VECTOR_TEST("a copy assignment comes after the work on both vectors' streams") {
  const vectors<TestType> f;
  TestType source(size, 7, f.allocator);
  TestType target(size, 0, typename TestType::allocator_type{f.allocator.resource(), f.other.get()});
  int expected = 7;
  SECTION("the source is being written") { f.own.fill_late(raw(source), size, expected = 8); }
  SECTION("the target is being written") { f.other.fill_late(raw(target), size, 1); }
  target = source;
  CHECK(count_of(expected, raw(target), size) == size);
}

VECTOR_TEST("a copy assignment between pools returns the old storage to its own pool") {
  const vectors<TestType> f;
  const TestType source(size, 7, f.allocator);
  TestType target(size, 0, f.other_allocator);
  target = source;
  CHECK(count_of(7, raw(target), size) == size);
  CHECK(f.live_bytes(f.other_allocator) == 0);
}

VECTOR_TEST("a resize keeps what was queued on the vector's stream, and zeroes the rest") {
  const vectors<TestType> f;
  TestType vector(size, 0, f.allocator);
  std::size_t kept = size;
  SECTION("beyond capacity") { f.own.fill_late(raw(vector), size, 7); }
  SECTION("within capacity") {
    vector.resize(2 * size);
    f.own.fill_late(raw(vector), 2 * size, 7);
    vector.pop_back();
    kept = 2 * size - 1;
  }
  vector.resize(2 * size);
  CHECK(count_of(7, raw(vector), kept) == kept);
  CHECK(count_of(0, raw(vector) + kept, 2 * size - kept) == 2 * size - kept);
}

VECTOR_TEST("move and swap carry the pool and the stream along, and wait for nothing") {
  const vectors<TestType> f;
  {
    TestType first(size, 1, f.allocator);
    TestType second(2 * size, 2, f.other_allocator);
    f.own.hold();
    f.other.hold();

    first.swap(second);
    CHECK(first.get_allocator().stream().get() == f.other.get());
    CHECK(second.get_allocator().stream().get() == f.own.get());

    TestType moved = std::move(first);
    second = std::move(moved);
    CHECK(second.get_allocator().stream().get() == f.other.get());
    CHECK(f.live_bytes(f.allocator) == 0);
    CHECK(f.live_bytes(f.other_allocator) == 2 * size * sizeof(int));
  }
  CHECK(f.live_bytes(f.other_allocator) == 0);
  CHECK(f.own.is_busy());
  CHECK(f.other.is_busy());
  f.own.release();
  f.other.release();
}

VECTOR_TEST("a vector that was moved from can be filled again") {
  const vectors<TestType> f;
  TestType vector(size, 1, f.allocator);
  const TestType moved = std::move(vector);
  vector.resize(size, 7);  // NOLINT(bugprone-use-after-move)
  CHECK(count_of(7, raw(vector), size) == size);
  CHECK(f.live_bytes(f.allocator) == 2 * size * sizeof(int));
}

VECTOR_TEST("a count that overflows throws before anything is allocated") {
  const vectors<TestType> f;
  CHECK_THROWS_AS(TestType(SIZE_MAX / sizeof(int) + 2, f.allocator), std::invalid_argument);
  CHECK(f.allocator.resource().pool().statistics().allocations == 0);
}

TEST_CASE("the CPU may write at once to a new pinned vector on the default stream") {
  const stream warm_up;
  const pinned::allocator_type allocator{fresh_resource<pinned_memory_resource>()};
  const int never = 0;
  const std::vector<int, host_allocator<int>> stop{never};
  {
    pinned last(size, 0, allocator);
    spin<<<1, 1>>>(stop.data(), 30);
    fill<<<1, 256>>>(last.data(), size, 1);
  }
  pinned vector(size, 7, allocator);
  CHECK(count_of(7, vector.data(), size) == size);
}

TEST_CASE("a vector outlives its pool and every other resource") {
  const stream own;
  device vector(size, 7, thrust_allocator<int>{fresh_resource(), own.get()});
  vector.resize(64 * size, 7);
  CHECK(count_of(7, raw(vector), 64 * size) == 64 * size);
}

// docs/containers.md warns of this. When the test fails, Thrust has mended it.
TEST_CASE("Thrust's assign(n, value) keeps the allocator only within capacity") {
  const vectors<device> f;
  device vector(size, 0, f.allocator);
  vector.assign(size, 1);
  CHECK(vector.get_allocator() == f.allocator);
  vector.assign(2 * size, 7);
  CHECK(vector.get_allocator() == thrust_allocator<int>{});
  CHECK(f.live_bytes(f.allocator) == 0);
}

struct alignas(1024) counted {
  counted() = default;
  counted(const counted&) = default;
  counted& operator=(const counted&) = default;
  __host__ __device__ ~counted() { static_cast<volatile int&>(value) = -1; }
  int value = 7;
};

TEST_CASE("elements with a destructor and a wide alignment can be assigned between pools") {
  const vectors<device> f;
  const device offset(1, 0, f.other_allocator);
  const device_vector<counted> source(3, thrust_allocator<counted>{f.allocator});
  device_vector<counted> target(2, thrust_allocator<counted>{f.other_allocator});
  target = source;
  CHECK(reinterpret_cast<std::uintptr_t>(thrust::raw_pointer_cast(target.data())) % alignof(counted) == 0);
  CHECK(read(&thrust::raw_pointer_cast(target.data())[2].value, 1)[0] == 7);
  CHECK(target.get_allocator() == f.other_allocator);
}

template <class Policy>
void scan(const Policy& policy, device& vector) {
  thrust::inclusive_scan(policy, vector.begin(), vector.end(), vector.begin());
}

bool counts_from_one(device& vector) {
  std::vector<int> expected(vector.size());
  std::iota(expected.begin(), expected.end(), 1);
  return read(raw(vector), vector.size()) == expected;
}

TEST_CASE("a policy takes an algorithm's scratch space from its resource") {
  const stream own;
  const auto resource = fresh_resource();
  device vector(size, 1);
  SECTION("exec_policy") { scan(exec_policy(own.get(), resource), vector); }
  SECTION("exec_policy_nosync") { scan(exec_policy_nosync(own.get(), resource), vector); }
  CHECK(counts_from_one(vector));
  CHECK(resource.pool().statistics().allocations > 0);
  CHECK(resource.pool().statistics().live_bytes == 0);
}

TEST_CASE("exec_policy waits for its own stream and for no other") {
  const vectors<device> f;
  if (cupool::detail::under_compute_sanitizer())
    SKIP("under compute-sanitizer, a pool's first use can wait for other streams");
  device vector(size, 0, f.allocator);
  scan(exec_policy(f.own.get()), vector);

  f.other.hold();
  f.own.fill_late(raw(vector), size, 1);
  scan(exec_policy(f.own.get(), f.other_allocator.resource()), vector);
  CHECK_FALSE(f.own.is_busy());
  CHECK(f.other.is_busy());
  f.other.release();
  CHECK(counts_from_one(vector));
}

TEST_CASE("exec_policy_nosync returns while its stream is busy") {
  const vectors<device> f;
  device vector(size, 0, f.allocator);
  scan(exec_policy_nosync(f.own.get()), vector);

  f.own.hold();
  fill<<<1, 256, 0, f.own.get()>>>(raw(vector), size, 1);
  scan(exec_policy_nosync(f.own.get(), f.allocator.resource()), vector);
  CHECK(f.own.is_busy());
  f.own.release();
  CHECK(counts_from_one(vector));
}

TEST_CASE("an algorithm under exec_policy_nosync can be captured and replayed") {
  const vectors<device> f;
  device vector(size, 0, f.allocator);
  scan(exec_policy(f.own.get()), vector);

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  REQUIRE_CUDA(cudaStreamBeginCapture(f.own.get(), cudaStreamCaptureModeGlobal));
  fill<<<1, 256, 0, f.own.get()>>>(raw(vector), size, 1);
  scan(exec_policy_nosync(f.own.get(), f.allocator.resource()), vector);
  REQUIRE_CUDA(cudaStreamEndCapture(f.own.get(), &graph));
  REQUIRE_CUDA(cudaGraphInstantiate(&executable, graph));
  for (int launch = 0; launch < 2; ++launch) {
    REQUIRE_CUDA(cudaGraphLaunch(executable, f.own.get()));
    CHECK(counts_from_one(vector));
  }
  REQUIRE_CUDA(cudaGraphExecDestroy(executable));
  REQUIRE_CUDA(cudaGraphDestroy(graph));
}

TEST_CASE("Thrust works after an allocation has failed") {
  const stream own;
  constexpr std::size_t cap = 64 << 20;
  memory_pool_properties properties;
  properties.max_pool_size = cap;
  const device_memory_resource capped{device_memory_pool{0, properties}};
  const thrust_allocator<char> bytes{capped, own.get()};
  device vector(size, 1);

  SECTION("a vector exceeds the cap") { CHECK_THROWS_AS(bytes.allocate(2 * cap), out_of_memory); }
  SECTION("the driver refuses") { CHECK_THROWS_AS(device(std::size_t{1} << 44), out_of_memory); }
  SECTION("there is no room for scratch space") {
    const unique_buffer<char> all{own.get(), capped, cap};
    CHECK_THROWS_AS(scan(exec_policy(own.get(), capped), vector), out_of_memory);
  }
  SECTION("the retry succeeds once another stream's memory is reclaimed") {
    const stream other;
    unique_buffer<int> all{other.get(), capped, cap / sizeof(int)};
    other.fill_late(all.data(), size, 0);
    all.reset();
    bytes.deallocate(bytes.allocate(cap), cap);
  }
  CHECK(cudaPeekAtLastError() == cudaSuccess);
  scan(exec_policy(own.get(), capped), vector);
  CHECK(counts_from_one(vector));
}

}  // namespace
}  // namespace cupool::test::adapters
