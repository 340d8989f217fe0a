// What all handles and resources of one pool share: its settings and its cache.
#pragma once

#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/pools.hpp>

#include "../base/mutex.hpp"
#include "../engine/block_cache.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class dedicated_blocks;
class host_side;
class pool_neighbours;
class pool_source;

struct pool_settings {
  memory_kind kind;
  int device;  ///< The GPU that the pool is for.
  cudaMemAllocationHandleType handle_types;
  bool caching;  ///< In effect, which the environment has a say in.
};

class pool_state : public pool_front {
 public:
  const std::uint64_t id = process().pools++;
  const pool_settings settings;
  const std::unique_ptr<pool_neighbours> others;
  block_cache cache;
  const std::shared_ptr<dedicated_blocks> dedicated;
  const std::unique_ptr<host_side> host;  ///< Null unless the pool is on pages.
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

  /// A miss, and overflow if that fails.
  void* allocate_or_overflow(CUstream stream, std::size_t bytes, std::size_t alignment);
  [[nodiscard]] bool can_overflow() const noexcept;

  // The cache's, with what a sleep changes.
  [[nodiscard]] pool_statistics cache_statistics() const;
  [[nodiscard]] pool_snapshot cache_snapshot() const;

  [[nodiscard]] bool owns(const void* pointer) const;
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

  void observe_dedicated_free(void* pointer, CUstream stream);

  void (*const after_last_handle_)(pool_state*) noexcept;
  mutex setting_limit_;
};

// These throw `std::invalid_argument` for an unlike build's pool.
inline pool_state& state_of(const pool_ref& pool) { return static_cast<pool_state&>(*pool); }
inline pool_state& state_of(const memory_pool_base& pool) { return state_of(ref_of(pool)); }

}  // namespace detail
CUPOOL_END_NAMESPACE
