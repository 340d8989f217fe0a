#pragma once

#include <future>

#include "load.hpp"

namespace cupool::loads {

/// Calls `body(number)` on each of `count` new threads. Rethrows a failure once they have all ended.
template <class Body>
void run_threads(std::size_t count, const Body& body) {
  std::vector<std::future<void>> threads(count);
  for (std::size_t number = 0; number < count; ++number) {
    threads[number] = std::async(std::launch::async, [&body, number] {
      check(cudaSetDevice(0));
      body(number);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace cupool::loads
