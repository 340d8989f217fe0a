// CUB and libcu++ on cupool. Both can ignore a resource in silence, so each test asks the pool.

#include <catch2/catch_template_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cub/device/device_reduce.cuh>
#include <cuda/memory_resource>
#include <cuda/version>
#include <optional>
#include <stdexcept>

#if CCCL_VERSION >= 3002000
#include <cuda/buffer>
#endif
#if CCCL_VERSION >= 3004000
#include <cuda/std/execution>
#include <cuda/std/numeric>
#endif

#include <cupool/cub.hpp>

#include "gpu.cuh"

namespace cupool::test::adapters {
namespace {

// Large enough for a reduction to need scratch space.
constexpr int length = 1 << 20;

#define RESOURCE_TEST(name) \
  TEMPLATE_TEST_CASE(name, "", device_memory_resource, pinned_memory_resource, managed_memory_resource)

/// `length` ones, a place for their sum, and an unused pool for the algorithm.
struct reduction {
  reduction() { fill<<<1, 256, 0, own.get()>>>(ones.data(), length, 1); }

  void check_pool_was_used() const {
    CHECK(resource.pool().statistics().allocations > 0);
    CHECK(resource.pool().statistics().live_bytes == 0);
  }

  stream own;
  unique_buffer<int> ones{own.get(), device_memory_resource{}, length};
  unique_buffer<int> sum{own.get(), device_memory_resource{}, 1};
  device_memory_resource resource = fresh_resource();
};

TEST_CASE_METHOD(reduction, "with_temp_storage runs a two-phase call on the pool, without waiting") {
  const auto add = [&](void* temp, std::size_t& bytes) {
    return cub::DeviceReduce::Sum(temp, bytes, ones.data(), sum.data(), length, own.get());
  };
  with_temp_storage(own.get(), device_memory_resource{}, add);
  own.hold();
  fill<<<1, 256, 0, own.get()>>>(ones.data(), length, 2);
  with_temp_storage(own.get(), resource, add);
  CHECK(own.is_busy());
  own.release();
  CHECK(read(sum.data(), 1)[0] == 2 * length);
  check_pool_was_used();
}

TEST_CASE_METHOD(reduction, "CUB's scratch space counts in a scope, and meets its limit") {
  const scoped_resource query{resource, "query"};
  const auto add = [&](void* temp, std::size_t& bytes) {
    return cub::DeviceReduce::Sum(temp, bytes, ones.data(), sum.data(), length, own.get());
  };
  SECTION("in two phases") { with_temp_storage(own.get(), query, add); }
#if CCCL_VERSION >= 3001000
  SECTION("from the environment") {
    const cuda::std::execution::env environment{cuda::stream_ref{own.get()}, query};
    REQUIRE_CUDA(cub::DeviceReduce::Sum(ones.data(), sum.data(), length, environment));
  }
#endif
  CHECK(read(sum.data(), 1)[0] == length);
  CHECK((query.peak_live_bytes() > 0 && query.live_bytes() == 0));
  query.set_limit(0);
  CHECK_THROWS_AS(with_temp_storage(own.get(), query, add), out_of_memory);
}

#if CCCL_VERSION >= 3001000
TEST_CASE_METHOD(reduction, "CUB allocates from a resource in its execution environment") {
  namespace execution = cuda::std::execution;
  const cuda::stream_ref on{own.get()};
  SECTION("beside a stream") {
    REQUIRE_CUDA(cub::DeviceReduce::Sum(ones.data(), sum.data(), length, execution::env{on, resource}));
  }
  SECTION("as a property") {
    const execution::prop property{cuda::mr::get_memory_resource_t{}, resource};
    REQUIRE_CUDA(cub::DeviceReduce::Sum(ones.data(), sum.data(), length, execution::env{on, property}));
  }
  SECTION("as the whole environment") {
    own.synchronize();
    REQUIRE_CUDA(cub::DeviceReduce::Sum(ones.data(), sum.data(), length, resource));
  }
  CHECK(read(sum.data(), 1)[0] == length);
  check_pool_was_used();
}
#endif

#if CCCL_VERSION >= 3004000
TEST_CASE_METHOD(reduction, "a parallel algorithm of cuda::std allocates from the resource in its policy") {
  const auto policy = cuda::execution::gpu.with(own.get()).with(resource);
  CHECK(cuda::std::reduce(policy, ones.begin(), ones.end(), 0) == length);
  check_pool_was_used();
}
#endif

RESOURCE_TEST("a type-erased reference allocates from the pool") {
  const stream own;
  auto resource = fresh_resource<TestType>();
#if CCCL_VERSION >= 3001000
  cuda::mr::resource_ref<cuda::mr::device_accessible> reference{resource};
  void* block = reference.allocate(own.get(), 1024, 256);
  CHECK(resource.pool().statistics().live_bytes == 1024);
  reference.deallocate(own.get(), block, 1024, 256);
#else
  cuda::mr::async_resource_ref<cuda::mr::device_accessible> reference{resource};
  void* block = reference.allocate_async(1024, 256, own.get());
  CHECK(resource.pool().statistics().live_bytes == 1024);
  reference.deallocate_async(block, 1024, 256, own.get());
#endif
  CHECK(resource.pool().statistics().live_bytes == 0);
}

#if CCCL_VERSION >= 3002000
RESOURCE_TEST("any_resource owns a resource, and its copies free each other's blocks") {
  const stream own;
  const auto resource = fresh_resource<TestType>();
  std::optional<cuda::mr::any_resource<cuda::mr::device_accessible>> first{TestType{resource}};
  auto second = *first;
  CHECK((second == *first));
  void* block = first->allocate(own.get(), 1024, 256);
  first.reset();
  CHECK(resource.pool().statistics().live_bytes == 1024);
  second.deallocate(own.get(), block, 1024, 256);
  CHECK(resource.pool().statistics().live_bytes == 0);
}

RESOURCE_TEST("any_resource and cuda::buffer keep a scope") {
  const stream own;
  scoped_resource query{fresh_resource<TestType>(), "query", 8192};
  cuda::mr::any_resource<cuda::mr::device_accessible> erased{query};
  const auto buffer = cuda::make_buffer<int>(own.get(), query, 1024, 7);
  const unique_buffer<int> other{own.get(), erased, 1024};
  CHECK(query.live_bytes() == 8192);
  CHECK_THROWS_AS(erased.allocate(own.get(), 1, 256), out_of_memory);
}

RESOURCE_TEST("cuda::buffer and make_buffer allocate from the pool, with its accessibility") {
  const stream own;
  auto resource = fresh_resource<TestType>();
  {
    auto made = cuda::make_buffer<int>(own.get(), resource, 1024, 7);
    static_assert(cuda::has_property<decltype(made), cuda::mr::host_accessible> ==
                  cuda::has_property<TestType, cuda::mr::host_accessible>);
    cuda::buffer<int, cuda::mr::device_accessible> plain{own.get(), resource, 1024, cuda::no_init};
    decltype(made) copy{made};
    CHECK(resource.pool().statistics().live_bytes == 3 * 1024 * sizeof(int));
    CHECK(count_of(7, copy.data(), 1024) == 1024);
  }
  CHECK(resource.pool().statistics().live_bytes == 0);
}
#endif

__global__ void number_rows(cuda::std::mdspan<int, cuda::std::dextents<std::size_t, 2>> matrix) {
  for (std::size_t row = 0; row < matrix.extent(0); ++row) {
    for (std::size_t column = 0; column < matrix.extent(1); ++column) matrix(row, column) = int(row);
  }
}

__global__ void double_all(cuda::std::span<int> values) {
  for (int& value : values) value *= 2;
}

RESOURCE_TEST("kernels take a unique_buffer as an mdspan and as a span") {
  const stream own;
  unique_buffer<int> buffer{own.get(), fresh_resource<TestType>(), 6};
  number_rows<<<1, 1, 0, own.get()>>>(buffer.mdspan(3, 2));
  double_all<<<1, 1, 0, own.get()>>>(buffer);
  CHECK(read(buffer.data(), 6) == std::vector{0, 0, 2, 2, 4, 4});
}

TEST_CASE("a buffer outlives its stream after set_stream, and the old stream's work comes first") {
  const stream next;
  cudaStream_t first = nullptr;
  REQUIRE_CUDA(cudaStreamCreateWithFlags(&first, cudaStreamNonBlocking));
  const std::vector<int, host_allocator<int>> never_stop{0};
  unique_buffer<int> buffer{first, fresh_resource(), 1024};
  spin<<<1, 1, 0, first>>>(never_stop.data(), 30);
  fill<<<1, 256, 0, first>>>(buffer.data(), 1024, 1);

  buffer.set_stream(next.get());
  REQUIRE_CUDA(cudaStreamDestroy(first));
  fill<<<1, 256, 0, next.get()>>>(buffer.data(), 1024, 7);
  CHECK(count_of(7, buffer.data(), 1024) == 1024);
}

TEST_CASE("an upload from a std::vector in pinned memory does not wait for its stream") {
  const stream own;
  const std::vector<int, host_allocator<int>> values(length, 7);
  unique_buffer<int> buffer{own.get(), device_memory_resource{}, length};
  own.hold();
  REQUIRE_CUDA(
      cudaMemcpyAsync(buffer.data(), values.data(), buffer.size_bytes(), cudaMemcpyDefault, own.get()));
  CHECK(own.is_busy());
  own.release();
  CHECK(count_of(7, buffer.data(), length) == length);
}

}  // namespace
}  // namespace cupool::test::adapters
