// A pool's two checkers: one over its cache, and one over its dedicated blocks.
#pragma once

#include "../backing/pool_source.hpp"
#include "../checks/checker.hpp"
#include "dedicated.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class cache_keeper final : public block_keeper {
 public:
  std::atomic<bool> is_open_to_device;

  cache_keeper(block_cache& cache, stream_caches& hits, bool is_open) noexcept
      : is_open_to_device{is_open}, cache_{cache}, hits_{hits} {}

  [[nodiscard]] bool is_reachable() const override { return is_open_to_device; }
  [[nodiscard]] bool has_room_for(std::size_t bytes) const override {
    return fits_limit(bytes) || can_overflow();
  }
  [[nodiscard]] bool fits_limit(std::size_t bytes) const {
    return cache_.could_ever_fit(round_up(bytes, granule));
  }

  /// The cache must count each request while it has more than its limit, and what has overflowed is slow.
  [[nodiscard]] bool allows_reuse() const noexcept override {
    return !cache_.is_metered() && !can_overflow();
  }

  void release(CUstream stream, void* base) noexcept override {
    const bool is_hit =
        stream != nullptr ? hits_.try_deallocate_if_eager(stream, base) : hits_.try_deallocate_sync(base);
    if (!is_hit) cache_.deallocate_on_miss(stream, /*known_eager=*/false, base, 0);
  }
  void release_loosely(unsigned long long stream_id, void* base) noexcept override {
    cache_.deallocate_loosely(stream_id, base);
  }

  void hold_behind(CUstream stream, void* base) override { cache_.record_use(base, stream); }
  void hold_for_recorded_streams(void* base) noexcept override { cache_.hold_for_recorded_streams(base); }
  [[nodiscard]] bool is_held(void* base, unsigned long long stream_id) override {
    return cache_.has_other_users(base, stream_id);
  }

  std::function<bool()> can_overflow;

 private:
  block_cache& cache_;
  stream_caches& hits_;
};

class dedicated_keeper final : public block_keeper {
 public:
  dedicated_keeper(dedicated_blocks& blocks, const cache_keeper& cache, service_context& service) noexcept
      : blocks_{blocks}, cache_{cache}, service_{service} {}

  [[nodiscard]] dedicated_blocks& blocks() const noexcept { return blocks_; }

  /// A block belongs to the context that is current.
  [[nodiscard]] bool is_reachable() const override {
    CUcontext current = current_context().handle;
    return cache_.is_reachable() && (current == nullptr || current == service_.context());
  }

  [[nodiscard]] bool has_room_for(std::size_t bytes) const override {
    const std::size_t idle =
        blocks_.inspect([](const dedicated_table& table) { return table.figures().cached_bytes; });
    return cache_.fits_limit(saturating_minus(bytes, idle));
  }

  void release(CUstream stream, void* base) noexcept override try {
    blocks_.free(base, stream);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the driver has the block even so.
  }

 private:
  dedicated_blocks& blocks_;
  const cache_keeper& cache_;
  service_context& service_;
};

/// Thread-safe.
class pool_checks final : public reclaimer {
  cache_keeper cache_keeper_;
  dedicated_keeper dedicated_keeper_;

 public:
  checker of_cache, of_dedicated;
  /// Held for the whole of a sleep or a wake, so that no block is armed while it sleeps.
  std::mutex sleeping;

  pool_checks(block_cache& cache, stream_caches& hits, dedicated_blocks& dedicated,
              const check_settings& settings, bool is_open_to_device, std::function<bool()> can_overflow)
      : cache_keeper_{cache, hits, is_open_to_device},
        dedicated_keeper_{dedicated, cache_keeper_, cache.source().service},
        of_cache{cache_keeper_, cache.source().service, settings},
        of_dedicated{dedicated_keeper_,
                     cache.source().service,
                     {settings.of_large_blocks, settings.quarantine_size, /*guards_fronts=*/false,
                      /*ends_with_context=*/true, /*sees_all_blocks=*/false}} {
    cache_keeper_.can_overflow = std::move(can_overflow);
  }

  bool reclaim(occasion why) noexcept override {
    if (why != occasion::exhaustion_or_trim) return false;
    of_cache.give_way(give_way_depth::all_with_waits);
    of_dedicated.give_way(give_way_depth::all_with_waits);
    return false;
  }

  /// A block that no kernel may touch goes past the checker, which could not tell when its context ends.
  void* allocate_dedicated(std::size_t bytes) {
    dedicated_blocks& blocks = dedicated_keeper_.blocks();
    if (!dedicated_keeper_.is_reachable()) return blocks.allocate(bytes);
    return of_dedicated.allocate({nullptr, bytes}, [&](std::size_t size, checker::attempt which) {
      return which == checker::attempt::last || dedicated_keeper_.has_room_for(size) ? blocks.allocate(size)
                                                                                     : nullptr;
    });
  }

  std::vector<memory_fault> examine() {
    std::vector<memory_fault> faults = of_cache.examine();
    for (memory_fault& more : of_dedicated.examine()) faults.push_back(std::move(more));
    return faults;
  }

  /// Comes before the pool's own GPU loses its access, and after it has got it.
  void set_open_to_device(bool is_open) {
    if (cache_keeper_.is_open_to_device.exchange(is_open) == is_open) return;
    is_open ? of_cache.resume() : of_cache.suspend();
  }

  void end() noexcept {
    of_cache.end();
    of_dedicated.end();
  }

  bool has_ended(waiting for_launches) noexcept {
    return of_cache.has_ended(for_launches) && of_dedicated.has_ended(for_launches);
  }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
