// What all handles and resources of one pool share: its settings and its cache.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/pools.hpp>

#include "../base/mutex.hpp"
#include "../checks/checker.hpp"
#include "../engine/block_cache.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class dedicated_blocks;
class host_side;
class pool_checks;
class pool_neighbours;
class pool_source;
struct sleepers;

struct pool_settings {
  memory_kind kind;
  int device;  ///< The GPU that the pool is for.
  cudaMemAllocationHandleType handle_types;
  bool caching;  ///< In effect, which the environment has a say in.
};

/// Whether a request may get host memory. A caller that has more to try first says no.
enum class overflow_use { forbidden, allowed };

class pool_state : public pool_front {
 public:
  const std::uint64_t id = process().pools++;
  const pool_settings settings;
  const std::unique_ptr<pool_neighbours> others;
  /// With checks, the cache has these in place of the front's. So a program's own code finds no heap, and
  /// asks.
  const std::unique_ptr<stream_caches> checked_hits;
  block_cache cache;
  const std::shared_ptr<dedicated_blocks> dedicated;
  const std::unique_ptr<host_side> host;      ///< Null unless the pool is on pages.
  const std::shared_ptr<pool_checks> checks;  ///< Null unless it has them.
  /// The drop-in functions give its dedicated blocks, unless the program has made the pool itself.
  bool is_own_default = false;

  /// Expires with the pool.
  const std::shared_ptr<const void> lifetime = std::make_shared<char>();

  pool_state(memory_kind kind, std::unique_ptr<pool_source> source, const memory_pool_properties& properties,
             void (*after_last_handle)(pool_state*) noexcept);
  ~pool_state();

  [[nodiscard]] pool_source& source() const noexcept;

  /// Whether a device reset has destroyed its memory.
  [[nodiscard]] bool is_lost() const noexcept;
  /// Throws if it is lost, or if CUDA may no longer be called.
  void require_usable() const;

  void require_awake() const {
    if (is_asleep) refuse("allocate", "the pool is asleep: wake it first");
  }

  /// Throws unless the pool is on pages, and usable.
  [[nodiscard]] host_side& require_pages(const char* action) const;

  /// What follows a miss. Null if it may not wait, and has no room. If it gives a block, that has the tag.
  void* serve(const checked_request& wanted, overflow_use to_host = overflow_use::allowed);
  /// As `block_cache::resize`, but the block keeps its tag.
  bool resize(CUstream stream, void*& pointer, std::size_t bytes, block_tag tag);
  void deallocate_loosely(unsigned long long stream_id, void* pointer, std::size_t bytes) noexcept;
  /// The cache, for a call that lets another stream or process use these bytes.
  block_cache& cache_for_loan(const void* pointer, std::size_t bytes = 1);
  [[nodiscard]] bool can_overflow() const noexcept;

  void sleep(const sleepers& who, contents what);
  void wake(const sleepers& who, backups afterwards);

  /// The quarantine, if it has one, gives up what needs no wait for any work.
  void give_way() const noexcept;
  /// See `checker::examine`.
  [[nodiscard]] std::vector<memory_fault> check() const;
  void reset_live_peak();

  // The cache's, with what checks and a sleep change.
  [[nodiscard]] pool_statistics cache_statistics() const;
  [[nodiscard]] pool_snapshot cache_snapshot() const;

  [[nodiscard]] bool owns(const void* pointer) const;
  /// Whether a live block of the cache starts there.
  [[nodiscard]] bool has_block_at(const void* pointer) const;
  [[nodiscard]] bool is_accessible_from(int device) const;

  /// As `trim_to`, but it keeps the free host pages.
  void trim_on_device(std::size_t bytes);

  /// Zero is none.
  [[nodiscard]] std::size_t max_pool_size() const;
  void set_max_pool_size(std::size_t bytes);

  /// Usable at once. Null for zero bytes.
  void* allocate_dedicated(std::size_t bytes);
  // See `dedicated_blocks::free` and `free_later`.
  bool free_dedicated(void* pointer, CUstream stream);
  bool free_dedicated_later(void* pointer);
  [[nodiscard]] pool_statistics dedicated_statistics() const;
  /// Whether `pointer` lies in a dedicated block, be it live or not.
  [[nodiscard]] bool has_dedicated_around(const void* pointer) const;

 private:
  friend pool_front;

  stream_caches& cache_hits() noexcept { return checked_hits ? *checked_hits : hits; }
  std::shared_ptr<pool_checks> make_checks(const memory_pool_properties& properties);
  void* take_on_miss(const checked_request& wanted, overflow_use to_host);
  void observe_dedicated_free(void* pointer, CUstream stream);
  [[nodiscard]] bool is_checked_dedicated(const void* pointer) const;
  bool free_checked_dedicated(void* pointer, CUstream stream);

  void (*const after_last_handle_)(pool_state*) noexcept;
  /// Held for the whole of a change of the limit.
  mutex setting_limit_;
};

// These throw `std::invalid_argument` for an unlike build's pool.
inline pool_state& state_of(const pool_ref& pool) { return static_cast<pool_state&>(*pool); }
inline pool_state& state_of(const memory_pool_base& pool) { return state_of(ref_of(pool)); }

}  // namespace detail
CUPOOL_END_NAMESPACE
