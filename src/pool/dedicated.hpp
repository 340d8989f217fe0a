// Dedicated blocks: each is one whole `cudaMalloc`, `cudaMallocHost` or `cudaMallocManaged`, charged to a
// pool.
//
// A part of a larger allocation would not do for a program that was written for those calls. An IPC handle,
// for one, would open at the start of the allocation.
#pragma once

#include <memory>
#include <set>

#include "../driver/free_wait.hpp"
#include "../driver/native_pool.hpp"
#include "../driver/service_context.hpp"
#include "../driver/virtual_memory.hpp"
#include "../engine/block_cache.hpp"
#include "dedicated_table.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. A block belongs to the context that was current, and ends with it.
class dedicated_blocks final : public reclaimer, public std::enable_shared_from_this<dedicated_blocks> {
 public:
  /// The most that stays for reuse.
  std::atomic<std::size_t> threshold;

  dedicated_blocks(memory_kind kind, bool caching, std::size_t release_threshold, block_cache& cache,
                   service_context& service) noexcept
      : threshold{release_threshold},
        kind_{kind},
        // Advice and a stream's attachment would stay on managed memory, which is quick to get anyway.
        caching_{caching && kind != memory_kind::managed},
        cache_{cache},
        service_{service} {}

  [[nodiscard]] bool was_used() const noexcept { return was_used_; }

  /// Takes any size but zero, and throws `out_of_memory`.
  void* allocate(std::size_t bytes) CUPOOL_UNLOCKED {
    const driver_scope scope{service_};
    const context_ref context = current_context();
    const std::size_t size = bytes <= largest_request ? round_up(bytes, granule) : bytes;
    // Under a limit, padding could refuse a later block that fits.
    const bool pads = caching_ && size <= largest_request && cache_.capacity() == SIZE_MAX;
    {
      const mutex_lock lock{mutex_};
      if (!was_used_) start();
      // Idle blocks are charged already, but to a limit that may have been lowered since.
      const std::uintptr_t idle =
          cache_.is_metered() ? 0 : table_.reuse(context, size, pads ? size + size / waste_divisor : size);
      if (idle != 0) return reinterpret_cast<void*>(idle);
    }
    forget_lost();
    dedicated_allocation made{{0, pads ? padded(size) : size}, context, size};
    cache_.charge_for(made.span.size, [&] { return acquire(made, caching_ ? made.span.size : bytes); });
    return reinterpret_cast<void*>(made.span.base);
  }

  // These two say false unless a live block starts there.

  /// Waits as `cudaFree` does, or with a stream frees in its order.
  bool free(const void* pointer, CUstream stream) CUPOOL_UNLOCKED {
    const driver_scope scope{service_};
    if (stream != nullptr && is_capturing(stream) != false) return false;
    const std::optional<dedicated_allocation> item = withdraw(pointer);
    if (item) finish_free(*item, stream);
    return item.has_value();
  }

  /// Puts the wait off until several frees can share it, as Numba does.
  bool free_later(const void* pointer) CUPOOL_UNLOCKED {
    forget_lost();
    const std::optional<dedicated_allocation> item = withdraw(pointer);
    if (!item) return false;
    mutex_lock lock{mutex_};
    postponed_.push_back(*item);
    std::size_t bytes = 0;
    for (const dedicated_allocation& freed : postponed_) bytes += freed.span.size;
    const bool is_due = postponed_.size() > most_postponed || bytes > most_idle_ || !caching_;
    lock.unlock();
    if (is_due) finish_postponed();
    return true;
  }

  /// As `cudaDeviceEnablePeerAccess` does, from the first block on.
  void open_to(int peer) CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    if (kind_ == memory_kind::device && peers_.insert(peer).second && was_used_) let_in(peer);
  }

  /// Frees the idle blocks. If there are any, that waits for the whole device.
  bool reclaim(occasion why) noexcept override {
    if (why != occasion::exhaustion_or_trim) return false;
    forget_lost();
    finish_postponed();
    release_beyond(0);
    return false;
  }

  /// Runs `read` on the table, without the blocks that have ended with their context.
  template <class Read>
  auto inspect(Read read) CUPOOL_UNLOCKED {
    forget_lost();
    const mutex_lock lock{mutex_};
    return read(table_);
  }

 private:
  /// A block is reused for a request that is smaller by up to this part.
  static constexpr std::size_t waste_divisor = 4;
  /// Idle blocks may fill the room below the live peak, and this much more.
  static constexpr std::size_t spare_bytes = 64 * mebibyte;
  /// The rest of the process cannot have them, so they are at most this part of a GPU's memory.
  static constexpr std::size_t device_divisor = 32;
  /// Numba's own number.
  static constexpr std::size_t most_postponed = 10;

  /// To one of eight sizes between two powers of two, but no further than the driver would.
  static std::size_t padded(std::size_t size) noexcept {
    std::size_t step = granule;
    while (step < zone && 16 * step <= size) step *= 2;
    return round_up(size, step);
  }

  void start() CUPOOL_REQUIRES(mutex_) {
    if (kind_ == memory_kind::device) most_idle_ = read_device_memory().total / device_divisor;
    for (const int peer : peers_) let_in(peer);
    cache_.add_reclaimer(weak_from_this());
    was_used_ = true;
  }

  void let_in(int peer) CUPOOL_UNLOCKED {
    CUcontext owner = service_.context();
    const device_scope scope{peer};
    enable_peer_access(owner);
  }

  /// False if there is no room.
  bool acquire(dedicated_allocation& made, std::size_t bytes) CUPOOL_UNLOCKED {
    if (bytes > largest_request) return false;
    made.span.base = kind_ == memory_kind::device   ? allocate_on_device(bytes)
                     : kind_ == memory_kind::pinned ? allocate_on_host(bytes)
                                                    : allocate_managed(bytes, location::none());
    if (made.span.base == 0) return false;
    try {
      const mutex_lock lock{mutex_};
      if (std::none_of(contexts_.begin(), contexts_.end(),
                       [&](auto known) { return known.id == made.context.id; }))
        contexts_.push_back(made.context);
      table_.add(made);
      return true;
    } catch (...) {
      try_free(made);
      throw;
    }
  }

  std::optional<dedicated_allocation> withdraw(const void* pointer) noexcept {
    const auto base = reinterpret_cast<std::uintptr_t>(pointer);
    const mutex_lock lock{mutex_};
    const dedicated_allocation* const found = table_.around(base);
    if (found == nullptr || found->span.base != base || found->live_size == 0) return std::nullopt;
    table_.withdraw(base);
    return *found;
  }

  /// If a wait fails, the driver gets the block, and does its own waiting.
  void finish_free(const dedicated_allocation& item, CUstream stream) CUPOOL_UNLOCKED try {
    stream != nullptr ? free_in_order(item, stream) : free_after_all_work(item);
  } catch (...) {
    release(remove(item.span.base));
    throw;
  }

  void finish_postponed() noexcept CUPOOL_UNLOCKED {
    mutex_lock lock{mutex_};
    const std::vector<dedicated_allocation> due = std::exchange(postponed_, {});
    lock.unlock();
    for (const dedicated_allocation& item : due) {
      try {
        const context_scope scope{item.context.handle};
        finish_free(item, nullptr);
      } catch (...) {  // NOLINT(bugprone-empty-catch): the program's own calls will show a failing GPU.
      }
    }
  }

  void free_after_all_work(const dedicated_allocation& item) CUPOOL_UNLOCKED {
    CUcontext current = current_context().handle;
    bool may_have_unknown_users = false;
    for (CUcontext other : other_contexts(item.context.handle, may_have_unknown_users)) {
      if (other != current) wait_as_a_free_does(other);
    }
    if (current != item.context.handle) wait_as_a_free_does(current);
    const std::size_t most = caching_ && !may_have_unknown_users ? most_idle_bytes() : 0;
    if (item.span.size > most) return release(remove(item.span.base));
    wait_as_a_free_does(item.context.handle);
    {
      const mutex_lock lock{mutex_};
      table_.offer(item.span.base);
    }
    release_beyond(most);
  }

  /// Only the driver can free in a stream's order, and only device memory.
  void free_in_order(const dedicated_allocation& item, CUstream stream) CUPOOL_UNLOCKED {
    if (kind_ != memory_kind::device) {
      detail::synchronize(stream);
      return release(remove(item.span.base));
    }
    // The driver can hand the address to another thread at once.
    const dedicated_table::map::node_type record = remove(item.span.base);
    cache_.discharge(item.span.size);
    free_to_pool(item.span.base, stream);
  }

  /// The primary contexts besides `own` that are known to reach the blocks. Whether the program has enabled
  /// peer access for any other, only the driver knows, so only its own free waits for the right ones.
  std::vector<CUcontext> other_contexts(CUcontext own, bool& may_have_unknown_users) CUPOOL_UNLOCKED {
    if (own == service_.context() && device_count() == 1) return {};
    std::vector<CUcontext> found = active_primary_contexts([&](int device) {
      if (kind_ != memory_kind::device || device == service_.device()) return true;
      const mutex_lock lock{mutex_};
      if (peers_.count(device) != 0) return true;
      may_have_unknown_users = may_have_unknown_users || can_access_peer(device, service_.device());
      return false;
    });
    found.erase(std::remove(found.begin(), found.end(), own), found.end());
    return found;
  }

  std::size_t most_idle_bytes() {
    const mutex_lock lock{mutex_};
    const pool_statistics& now = table_.figures();
    return std::min({threshold.load(), most_idle_, now.peak_live_bytes - now.live_bytes + spare_bytes});
  }

  dedicated_table::map::node_type remove(std::uintptr_t base) noexcept {
    const mutex_lock lock{mutex_};
    return table_.remove(base);
  }

  void release_beyond(std::size_t most_bytes) noexcept CUPOOL_UNLOCKED {
    for (;;) {
      mutex_lock lock{mutex_};
      dedicated_table::map::node_type oldest = table_.remove_beyond(most_bytes);
      lock.unlock();
      if (oldest.empty()) return;
      release(std::move(oldest));
    }
  }

  void release(dedicated_table::map::node_type record) noexcept CUPOOL_UNLOCKED {
    if (record.empty()) return;
    if (!try_free(record.mapped())) try_free(record.mapped());
    cache_.discharge(record.mapped().span.size);
  }

  bool try_free(const dedicated_allocation& item) const noexcept CUPOOL_UNLOCKED try {
    if (item.context.destroyed()) return true;  // The address may be someone else's by now.
    const context_scope scope{item.context.handle};
    return kind_ == memory_kind::pinned ? try_free_on_host(item.span.base)
                                        : try_free_on_device(item.span.base);
  } catch (...) {
    return false;
  }

  void forget_lost() noexcept CUPOOL_UNLOCKED {
    if (!was_used_) return;
    const mutex_lock lock{mutex_};
    for (auto context = contexts_.begin(); context != contexts_.end();) {
      if (context->status() != CUDA_ERROR_CONTEXT_IS_DESTROYED) {
        ++context;
        continue;
      }
      for (auto next = table_.all().begin(); next != table_.all().end();) {
        const dedicated_allocation item = (next++)->second;
        if (item.context.id != context->id) continue;
        table_.remove(item.span.base);
        cache_.discharge(item.span.size);
      }
      const auto is_lost = [&](const dedicated_allocation& item) { return item.context.id == context->id; };
      postponed_.erase(std::remove_if(postponed_.begin(), postponed_.end(), is_lost), postponed_.end());
      context = contexts_.erase(context);
    }
  }

  const memory_kind kind_;
  const bool caching_;
  block_cache& cache_;
  service_context& service_;
  std::atomic<bool> was_used_{false};

  /// It comes before the pool's mutex. It is held during a call that can block only at the first use, and to
  /// let a peer in.
  mutex mutex_;
  dedicated_table table_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<context_ref> contexts_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<dedicated_allocation> postponed_ CUPOOL_GUARDED_BY(mutex_);
  std::set<int> peers_ CUPOOL_GUARDED_BY(mutex_);
  std::size_t most_idle_ CUPOOL_GUARDED_BY(mutex_) = SIZE_MAX;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
