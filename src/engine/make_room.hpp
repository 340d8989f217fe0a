// Memory from elsewhere that takes every step of exhaustion, as a block of the cache would.
#pragma once

#include <functional>

#include "allocate.hpp"
#include "limit.hpp"
#include "trim.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline bool try_charge_for(engine& cache, std::size_t bytes,
                           const std::function<bool()>& acquire) CUPOOL_UNLOCKED {
  if (!charge(cache, bytes)) return false;
  try {
    trim_source_to_limit(cache, 0);
    if (acquire()) return true;
  } catch (...) {
    discharge(cache, bytes);
    throw;
  }
  discharge(cache, bytes);
  return false;
}

/// See `block_cache::charge_for`.
inline void charge_for(engine& cache, std::size_t bytes,
                       const std::function<bool()>& acquire) CUPOOL_UNLOCKED {
  const driver_scope scope{cache.source->service};
  while (!try_charge_for(cache, bytes, acquire)) {
    cache.reclaimers.run(reclaimer::occasion::exhaustion_or_trim);
    if (try_charge_for(cache, bytes, acquire)) return;
    if (bytes <= largest_request && could_ever_fit(cache, bytes) && cache.others.could_make_room(bytes)) {
      trim(cache, 0);
      if (try_charge_for(cache, bytes, acquire)) return;
      if (has_room_for(cache, bytes) && cache.others.make_way(bytes, trim_depth::everything) &&
          try_charge_for(cache, bytes, acquire))
        return;
    }
    const out_of_memory error = describe_shortage(cache, nullptr, bytes);
    if (!cache.handler.ask_for_room(error)) throw out_of_memory{error};
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
