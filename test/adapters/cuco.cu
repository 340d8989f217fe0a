// cuCollections on `device_allocator`.

#include <thrust/iterator/counting_iterator.h>
#include <cuco/static_set.cuh>

#include "gpu.cuh"

namespace cupool::test::adapters {

TEST_CASE("a set of cuCollections lives in a scope, in the order of its stream") {
  constexpr int keys = 100'000;
  const stream own;
  const scoped_resource query{fresh_resource(), "query", std::size_t{1} << 20};
  const auto make_set = [&](std::size_t capacity) {
    return cuco::static_set{capacity,
                            cuco::empty_key{-1},
                            cuda::std::equal_to<int>{},
                            cuco::linear_probing<1, cuco::default_hash_function<int>>{},
                            cuco::cuda_thread_scope<cuda::thread_scope_device>{},
                            cuco::storage<1>{},
                            device_allocator<int>{query, own.get()},
                            own.get()};
  };
  {
    auto set = make_set(2 * keys);
    CHECK(query.live_bytes() >= 2 * keys * sizeof(int));
    const thrust::counting_iterator<int> first{0};
    CHECK(set.insert(first, first + keys / 2, own.get()) == keys / 2);
    CHECK(set.insert(first, first + keys, own.get()) == keys / 2);
    CHECK(set.size(own.get()) == keys);
    CHECK_THROWS_AS(make_set(2 * keys), out_of_memory);
    own.hold();
  }
  CHECK((own.is_busy() && query.live_bytes() == 0));
}

}  // namespace cupool::test::adapters
