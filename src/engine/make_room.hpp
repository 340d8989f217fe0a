// Memory from elsewhere that takes every step of exhaustion, as a block of the cache would.
#pragma once

#include <functional>

#include "allocate.hpp"
#include "limit.hpp"
#include "trim.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The source can have more than the cache has taken from it, and that must fit the limit too.
inline void trim_source_beside_charges(cache_core& cache) CUPOOL_UNLOCKED {
  const auto [capacity, charged] = read_limit(cache);
  const std::size_t most = saturating_minus(capacity, charged);
  const auto reserved = capacity != SIZE_MAX ? cache.source->usage() : std::nullopt;
  if (reserved && reserved->bytes > round_up(most, driver_chunk)) cache.source->trim_to(most);
}

inline bool try_charge_for(engine& cache, std::size_t bytes,
                           const std::function<bool()>& acquire) CUPOOL_UNLOCKED {
  if (!charge(cache, bytes)) return false;
  try {
    trim_source_beside_charges(cache);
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
      if (has_room_for(cache, bytes) && cache.others.make_way(bytes, waiting::allowed) &&
          try_charge_for(cache, bytes, acquire))
        return;
    }
    const out_of_memory error = describe_shortage(cache, bytes);
    if (!cache.handler.ask_for_room(error)) throw out_of_memory{error};
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
