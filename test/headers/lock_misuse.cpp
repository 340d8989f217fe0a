// Mistakes that the lock annotations must catch. ci/lint fails unless exactly the marked lines are refused.
#include <src/engine/core/wait.hpp>

using namespace cupool::detail;

std::size_t field_without_the_mutex(cache_core& cache) {
  return cache.store.bytes();  // refused
}

void heap_without_its_lock(stream_heap& locked, stream_heap& other) CUPOOL_LOCKED {
  const heap_lock lock{locked};
  other.blocks().settle();  // refused
}

void heap_lock_without_the_mutex(stream_heap& item) { const heap_lock lock{item}; }  // refused

void blocking_calls_under_the_mutex(cache_core& cache, CUevent event, CUstream stream) {
  const pool_guard guard{cache};
  record_event(event, stream);         // refused
  cache.source->acquire(256, stream);  // refused
  wait_for_device(cache);              // refused
}

void state_while_the_mutex_is_released(pool_lock& lock, block& item) CUPOOL_LOCKED {
  lock.unlocked([&] { drop_hold(item); });  // refused
}
