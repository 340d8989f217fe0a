// All that sharing, the Python package and the tools may ask of a pool, beyond its public methods.
#pragma once

#include <cupool/detail/hit/null_stream.hpp>
#include <cupool/pools.hpp>
#include <memory>
#include <optional>

#include "../base/observer.hpp"
#include "../driver/service_context.hpp"
#include "pool_state.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class overflow_pages;
class page_map;

/// A handle like any other: it keeps its pool alive, and is thread-safe. No method needs a lock of the
/// caller's.
class pool_access : public memory_pool_base {
 public:
  class stream_on_device;

  /// Throws `std::invalid_argument` for an unlike build's pool.
  explicit pool_access(const memory_pool_base& pool) : memory_pool_base(pool), pool_{&state_of(pool)} {}

  /// A new device pool on `device`, or pinned pool near it, whichever device is current. Unless the
  /// properties or the environment name a backing, it has the `usual` one if it can.
  static pool_access create(memory_kind kind, int device, const memory_pool_properties& properties,
                            cupool::backing usual);

  /// The current device. Empty if cupool has not started the driver, or may no longer call it.
  static std::optional<int> device_in_use();

  /// Never repeats within a process.
  [[nodiscard]] std::uint64_t id() const noexcept { return state().id; }
  [[nodiscard]] const pool_settings& settings() const noexcept { return state().settings; }
  [[nodiscard]] location place() const noexcept;
  [[nodiscard]] bool is_wrapped() const noexcept;
  [[nodiscard]] service_context& service() const noexcept;
  /// Null unless the pool is on pages.
  [[nodiscard]] page_map* pages() const noexcept;
  /// See `pool_source`.
  void share_with_children() const noexcept;
  /// Expires with the pool.
  [[nodiscard]] std::weak_ptr<const void> lifetime() const noexcept { return state().lifetime; }

  // As a resource's, but a null stream means the synchronous call.
  [[nodiscard]] void* allocate(CUstream stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return state().allocate(stream, bytes, alignment);
  }
  void deallocate(CUstream stream, void* pointer, std::size_t bytes) const noexcept {
    state().deallocate(stream, pointer, bytes);
  }

  /// Null where `allocate` would wait or throw `out_of_memory`. It can still block in the driver.
  [[nodiscard]] void* try_allocate(CUstream stream, std::size_t bytes) const {
    return try_allocate_in_pool(ref_of(*this), block_tag::none, stream, bytes, default_alignment);
  }

  /// Throws `out_of_memory` where `allocate` would overflow, for a caller that has more to try first.
  [[nodiscard]] void* allocate_on_device(CUstream stream, std::size_t bytes) const;

  // Only the hits, which never block.
  [[nodiscard]] void* try_hit(CUstream stream, std::size_t bytes) const {
    return may_hit(bytes) ? state().hits.try_allocate(stream, bytes, default_alignment) : nullptr;
  }
  [[nodiscard]] bool try_deallocate(CUstream stream, void* pointer) const noexcept {
    return takes_hits() && state().hits.try_deallocate_if_eager(stream, pointer);
  }

  /// The same for an eager stream whose id the caller knows. It makes no driver call.
  [[nodiscard]] void* try_hit(CUstream stream, unsigned long long id, std::size_t bytes) const {
    return may_hit(bytes) ? state().hits.try_allocate_known(stream, id, bytes, default_alignment) : nullptr;
  }

  /// In place of a stream's id, where there is none.
  static constexpr unsigned long long no_stream_id = locked_heap::no_stream;
  // The hit of a loose free, which `stream_caches` describes, and the whole of one.
  [[nodiscard]] bool try_deallocate_loosely(CUstream stream, unsigned long long id,
                                            void* pointer) const noexcept {
    return state().is_undisturbed() && state().hits.try_deallocate_loosely(stream, id, pointer);
  }
  void deallocate_loosely(CUstream stream, unsigned long long id, void* pointer,
                          std::size_t bytes) const noexcept;
  void fence_loose_memory() const {
    state().give_way();
    state().cache.fence_loose_memory();
  }

  /// Of its cache. Null unless the pool has checks.
  [[nodiscard]] checker* checks() const noexcept;
  /// Whether a tool looks at the end of each request.
  [[nodiscard]] bool takes_exact_sizes() const noexcept { return !settings().caching || state().checks; }
  /// With checks, this takes the stack of a free that will reach the pool later, or under a lock.
  void note_free(const void* pointer) const noexcept {
    if (state().checks) checks()->note_free(pointer);
  }
  /// With that of its dedicated blocks.
  [[nodiscard]] std::vector<checker*> checkers() const;
  /// As `check`, but it gives the first faults.
  [[nodiscard]] std::vector<memory_fault> examine() const { return state().check(); }

  using memory_pool_base::sleep;
  using memory_pool_base::wake;
  // These two throw unless the pool is on pages, and leave its dedicated blocks as they are.
  void sleep(const sleepers& who, contents what) const { state().sleep(who, what); }
  void wake(const sleepers& who, backups afterwards) const { state().wake(who, afterwards); }
  /// Null unless the pool is on pages.
  [[nodiscard]] overflow_pages* overflow() const noexcept;
  /// What has overflowed stays.
  void set_overflow_size(std::size_t bytes) const noexcept;
  [[nodiscard]] std::size_t overflow_size() const noexcept;
  /// `listener` runs whenever host pages are mapped. It must neither throw nor call the pool.
  void on_overflow(void (*listener)()) const noexcept;

  // These are described in `pool_state`.
  void trim_on_device(std::size_t bytes) const { state().trim_on_device(bytes); }
  void require_awake() const { state().require_awake(); }
  [[nodiscard]] void* allocate_dedicated(std::size_t bytes) const {
    return state().allocate_dedicated(bytes);
  }
  bool free_dedicated_later(void* pointer) const { return state().free_dedicated_later(pointer); }
  [[nodiscard]] pool_statistics dedicated_statistics() const { return state().dedicated_statistics(); }

  void record_stream(const void* pointer, CUstream stream) const {
    record_stream_in_pool(ref_of(*this), pointer, stream);
  }
  void record_use(const void* pointer, CUstream stream) const {
    record_use_in_pool(ref_of(*this), pointer, stream);
  }

  /// For a device pool. False if `peer` cannot reach its device, or the driver refuses.
  bool try_enable_access_from(int peer) const;

  // These are described in `block_cache`.
  [[nodiscard]] loan lend(const void* pointer, std::size_t bytes) const {
    return state().cache_for_loan(pointer, bytes).lend(pointer, bytes);
  }
  void lend_again(const loan& running) const noexcept { state().cache.lend_again(running); }
  void end_loan(const loan& ended) const noexcept { state().cache.end_loan(ended); }
  void begin_export(const loan& running) const noexcept { state().cache.begin_export(running); }
  void end_export(const loan& earlier) const noexcept { state().cache.end_export(earlier); }
  void add_reclaimer(std::weak_ptr<reclaimer> added) const { state().cache.add_reclaimer(std::move(added)); }
  [[nodiscard]] bool spans(const void* pointer) const { return state().cache.spans(pointer); }
  [[nodiscard]] bool is_taken(const void* pointer) const { return state().cache.is_taken(pointer); }
  void set_observer(segment_observer* observer) const { state().cache.set_observer(observer); }
  void set_capacity(std::size_t bytes) const { state().cache.set_capacity(bytes); }
  [[nodiscard]] std::size_t capacity() const { return state().cache.capacity(); }
  [[nodiscard]] bool charge(std::size_t bytes) const {
    return is_asleep() ? state().cache.charge_in_place_of_cache(bytes) : state().cache.charge(bytes);
  }
  /// Of the cache, once it is awake.
  [[nodiscard]] std::size_t live_bytes_on_device() const {
    const pool_statistics now = state().cache.statistics();
    return now.live_bytes - now.host_bytes;
  }
  /// What the limit leaves. A cache that sleeps takes none of it.
  [[nodiscard]] std::size_t room() const {
    const limit_reading now = state().cache.read_limit();
    return saturating_minus(now.capacity, now.charged + (is_asleep() ? 0 : now.in_cache));
  }
  void discharge(std::size_t bytes) const noexcept { state().cache.discharge(bytes); }
  void wait_for_device() const { state().cache.wait_for_device(); }
  void validate() const { state().cache.validate(); }

  // Unlike `statistics` and `snapshot`, these take nothing back first, so that looking changes nothing.
  [[nodiscard]] pool_statistics peek_statistics() const { return state().cache_statistics(); }
  [[nodiscard]] pool_snapshot peek_snapshot() const { return state().cache_snapshot(); }

 private:
  pool_access(memory_kind kind, int device, const memory_pool_properties& properties, cupool::backing usual)
      : memory_pool_base{kind, location::device(device), properties, usual}, pool_{&state_of(*this)} {}

  [[nodiscard]] bool takes_hits() const noexcept { return state().is_undisturbed() && !state().can_be_lost; }
  [[nodiscard]] bool may_hit(std::size_t bytes) const noexcept {
    return state().is_usual(bytes, default_alignment);
  }
  [[nodiscard]] pool_state& state() const noexcept { return *pool_; }

  pool_state* pool_;
};

/// For callers that may have any device current, or none. While this lives, a default stream means that of
/// the pool's device, and the null stream is the legacy one.
class pool_access::stream_on_device {
 public:
  stream_on_device(const pool_access& pool, CUstream stream)
      : stream_{legacy_null_stream.resolve(stream)},
        guard_{is_default_stream(stream) && !is_current_device(pool.settings().device)
                   ? pool.service().context()
                   : nullptr} {}

  [[nodiscard]] CUstream get() const noexcept { return stream_; }

 private:
  CUstream stream_;
  context_guard guard_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
