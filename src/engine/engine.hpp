// The parts of one pool's engine. Only the steps beside this file, which need several of them, see it whole.
#pragma once

#include <cupool/detail/hit/stream_caches.hpp>
#include <memory>

#include "free/deallocate.hpp"
#include "handler.hpp"
#include "meter.hpp"
#include "pages/page_supplier.hpp"
#include "reclaimers.hpp"
#include "supply/joining_supplier.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::unique_ptr<supplier> make_supplier(cache_core& cache) {
  if (!cache.cuts_runs) return std::make_unique<chunk_supplier>();
  if (cache.can.remapper != nullptr) return std::make_unique<page_supplier>(cache);
  if (cache.can.joiner != nullptr) return std::make_unique<joining_supplier>(cache);
  return std::make_unique<plain_supplier>(cache);
}

struct engine : cache_core {
  engine(std::unique_ptr<memory_source> from, const cache_settings& wanted, stream_caches& hits,
         neighbours& around)
      : cache_core{std::move(from), wanted, hits.directory, hits.gauge}, others{around} {}

  const std::unique_ptr<supplier> supplies = make_supplier(*this);
  recorded_streams recorded;
  shedder shedding;
  const free_parts frees{*this, *supplies, recorded, shedding};
  live_meter meter{*this};
  reclaimer_set reclaimers;
  handler_slot handler;
  neighbours& others;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
