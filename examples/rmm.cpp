// RMM's containers on cupool, with a callback that spills when the pool is full.

#include <cstdio>
#include <deque>

#include <cupool/rmm.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    cupool::memory_pool_properties properties;
    properties.max_pool_size = 64 << 20;
    const cupool::rmm_resource adapter{cupool::device_memory_pool{properties}};
    const example::stream stream;

    using cache = std::deque<rmm::device_buffer>;
    cache buffers;
    const auto drop_oldest = [](std::size_t, void* argument) {
      cache& all = *static_cast<cache*>(argument);
      if (all.empty()) return false;
      all.pop_front();
      return true;
    };
    rmm::mr::set_current_device_resource(
        rmm::mr::failure_callback_resource_adaptor<>{adapter, drop_oldest, &buffers});
    for (int i = 0; i < 10; ++i) {
      rmm::device_buffer next{16 << 20, cuda::stream_ref{stream.get()}};
      buffers.push_back(std::move(next));
    }
    std::printf("%zu of 10 buffers are left\n", buffers.size());
    const bool spilled = buffers.size() == 4;
    buffers.clear();
    rmm::mr::reset_current_device_resource();
    return spilled;
  });
}
